"""PyTorch Geometric's `TransformerConv`. It does not need that package."""

import torch
from torch import Tensor, nn

from sidelong._arguments import check_tensors
from sidelong._edge_order import Edges, split_edge_index
from sidelong._edges import edge_attention, edge_dot, edge_softmax
from sidelong.compat._edge_cache import edges_for

__all__ = ["TransformerConv"]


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
        if not 0 <= dropout <= 1:
            raise ValueError(f"TransformerConv: dropout must be from 0 to 1, got {dropout}")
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
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Tensor | tuple[Tensor, tuple[Tensor | Edges, Tensor]]:
        """As in PyG, True and False both ask for the weights. `edge_index` may also be a `sidelong.Edges`."""
        sources, targets = x if isinstance(x, (tuple, list)) else (x, x)
        check_tensors("TransformerConv", {"x": sources, "x[1]": targets}, {"edge_attr": edge_attr})
        edges = edge_index if isinstance(edge_index, Edges) else self._sort(edge_index, len(targets), len(sources))
        split = (self.heads, self.out_channels)
        q = self.lin_query(targets).unflatten(-1, split)
        k, v = self.lin_key(sources).unflatten(-1, split), self.lin_value(sources).unflatten(-1, split)

        edge_key = edge_value = keep = None
        if self.lin_edge is not None:
            if edge_attr is None:
                raise ValueError("TransformerConv: edge_attr must be given to a layer with edge_dim, got None")
            edge_key = edge_value = self.lin_edge(edge_attr).unflatten(-1, split)
        elif edge_attr is not None:  # PyG adds it to the values as it is
            edge_value = edge_attr.to(v.dtype).expand(*edges.shape, *split)
        if self.training and self.dropout > 0:
            keep = nn.functional.dropout(q.new_ones((*edges.shape, self.heads), dtype=torch.float32), self.dropout)
        out = edge_attention(q, k, v, edges, edge_key=edge_key, edge_value=edge_value, keep=keep)

        out = out.flatten(1) if self.concat else out.mean(1)
        if self.lin_beta is not None:
            skip = self.lin_skip(targets)
            out = torch.lerp(out, skip, self.lin_beta(torch.cat([out, skip, out - skip], -1)).sigmoid())
        elif self.root_weight:
            out = out + self.lin_skip(targets)
        if return_attention_weights is None:
            return out
        logits = edge_dot(q, k, edges)
        if edge_key is not None:
            logits = logits + (q[edges.target] * edge_key).sum(-1)
        return out, (edge_index, edge_softmax(logits * self.out_channels**-0.5, edges))

    def _sort(self, edge_index: Tensor, targets: int, sources: int) -> Edges:
        first, second = split_edge_index(edge_index)
        target, source = (second, first) if self.flow == "source_to_target" else (first, second)
        return edges_for(target, source, targets, sources)


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)
