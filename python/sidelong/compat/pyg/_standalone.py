"""The layers as plain modules, for programs without PyG."""

from torch import Tensor, nn

from sidelong import Edges
from sidelong.compat.pyg._forward import Features, Result, check_dropout, transformer_conv


class TransformerConv(nn.Module):
    """The graph transformer layer of Shi et al. (2021), with the arguments and the state dict of PyG's."""

    def __init__(
        self,
        in_channels: int | tuple[int, int],
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__()
        if aggr not in ("add", "sum"):
            raise ValueError(f"TransformerConv: aggr must be 'add' or 'sum', got {aggr!r}")
        if flow not in ("source_to_target", "target_to_source"):
            raise ValueError(f"TransformerConv: flow must be 'source_to_target' or 'target_to_source', got {flow!r}")
        check_dropout("TransformerConv", dropout)
        self.in_channels, self.out_channels, self.heads, self.edge_dim = in_channels, out_channels, heads, edge_dim
        self.concat, self.root_weight, self.beta = concat, root_weight, beta and root_weight
        self.dropout, self.flow = dropout, flow

        of_source, of_target = in_channels if isinstance(in_channels, (tuple, list)) else (in_channels, in_channels)
        width = heads * out_channels
        result = width if concat else out_channels
        self.lin_key = _linear(of_source, width, bias)
        self.lin_query = _linear(of_target, width, bias)
        self.lin_value = _linear(of_source, width, bias)
        self.lin_edge = None if edge_dim is None else _linear(edge_dim, width, False)
        self.lin_skip = _linear(of_target, result, bias)
        self.lin_beta = _linear(3 * result, 1, False) if self.beta else None

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()

    def forward(
        self,
        x: Features,
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """As in PyG, True and False both ask for the weights. `edge_index` may also be a `sidelong.Edges`."""
        return transformer_conv(self, x, edge_index, edge_attr, return_attention_weights)


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)
