"""The layers as plain modules, for programs without PyG."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sidelong.compat.pyg import _forward as fused
from sidelong.compat.pyg._forward import Features, Result, Size, check_dropout
from sidelong.compat.pyg._graph import Graph

Channels = int | tuple[int, int]  # of all nodes, or of the sources and of the targets


class _Layer(nn.Module):
    def __init__(self, in_channels: Channels, out_channels: int, aggr: str, flow: str) -> None:
        super().__init__()
        name = type(self).__name__
        if aggr not in ("add", "sum"):
            raise ValueError(f"{name}: aggr must be 'add' or 'sum', got {aggr!r}")
        if flow not in ("source_to_target", "target_to_source"):
            raise ValueError(f"{name}: flow must be 'source_to_target' or 'target_to_source', got {flow!r}")
        self.in_channels, self.out_channels, self.flow = in_channels, out_channels, flow

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if layer is not self and hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]


class TransformerConv(_Layer):
    """The graph transformer layer of Shi et al. (2021), with the arguments and the state dict of PyG's."""

    def __init__(
        self,
        in_channels: Channels,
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
        super().__init__(in_channels, out_channels, aggr, flow)
        check_dropout("TransformerConv", dropout)
        self.heads, self.edge_dim, self.dropout = heads, edge_dim, dropout
        self.concat, self.root_weight, self.beta = concat, root_weight, beta and root_weight

        of_source, of_target = _both(in_channels)
        width = heads * out_channels
        result = width if concat else out_channels
        self.lin_key = _linear(of_source, width, bias)
        self.lin_query = _linear(of_target, width, bias)
        self.lin_value = _linear(of_source, width, bias)
        self.lin_edge = None if edge_dim is None else _linear(edge_dim, width, False)
        self.lin_skip = _linear(of_target, result, bias)
        self.lin_beta = _linear(3 * result, 1, False) if self.beta else None

    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """As in PyG, True and False both ask for the weights. `edge_index` may also be a `sidelong.Edges`."""
        return fused.transformer_conv(self, x, edge_index, edge_attr, return_attention_weights)


class _Gat(_Layer):
    """What GAT and GATv2 share. Their own parameters are their attention vectors and the bias."""

    def _add_shared(self, heads: int, concat: bool, edge_dim: int | None, bias: bool, residual: bool) -> None:
        self.heads, self.concat, self.edge_dim, self.residual = heads, concat, edge_dim, residual
        result = self.out_channels * (heads if concat else 1)
        self.lin_edge = None if edge_dim is None else self._to_heads(edge_dim)
        self.res = _glorot_linear(_both(self.in_channels)[1], result, False) if residual else None
        self.bias = nn.Parameter(torch.zeros(result)) if bias else None

    def _to_heads(self, inputs: int, bias: bool = False) -> nn.Linear:
        return _glorot_linear(inputs, self.heads * self.out_channels, bias)

    def _new_vector(self) -> nn.Parameter:
        return nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.heads, self.out_channels))[None])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters(recurse=False):
            nn.init.zeros_(parameter) if name == "bias" else nn.init.xavier_uniform_(parameter.data[0])


class GATConv(_Gat):
    """The graph attention layer of Veličković et al. (2018), with the arguments and the state dict of PyG's."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow)
        check_dropout("GATConv", dropout)
        self.negative_slope, self.dropout = negative_slope, dropout
        self.add_self_loops, self.fill_value = add_self_loops, fill_value
        self._add_shared(heads, concat, edge_dim, bias, residual)
        self.lin = self._to_heads(in_channels) if isinstance(in_channels, int) else None
        self.lin_src = None if isinstance(in_channels, int) else self._to_heads(in_channels[0])
        self.lin_dst = None if isinstance(in_channels, int) else self._to_heads(in_channels[1])
        self.att_src, self.att_dst = self._new_vector(), self._new_vector()
        self.att_edge = None if edge_dim is None else self._new_vector()

    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """`edge_index` may also be a `sidelong.Edges`."""
        return fused.gat_conv(self, x, edge_index, edge_attr, size, return_attention_weights)


class GATv2Conv(_Gat):
    """The GATv2 layer of Brody et al. (2022), with the arguments and the state dict of PyG's."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: float | Tensor | str = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow)
        check_dropout("GATv2Conv", dropout)
        self.negative_slope, self.dropout, self.share_weights = negative_slope, dropout, share_weights
        self.add_self_loops, self.fill_value = add_self_loops, fill_value
        self._add_shared(heads, concat, edge_dim, bias, residual)
        of_source, of_target = _both(in_channels)
        self.lin_l = self._to_heads(of_source, bias)
        self.lin_r = self.lin_l if share_weights else self._to_heads(of_target, bias)
        self.att = self._new_vector()

    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """`edge_index` may also be a `sidelong.Edges`."""
        return fused.gatv2_conv(self, x, edge_index, edge_attr, return_attention_weights)


class PointTransformerConv(_Layer):
    """The Point Transformer layer of Zhao et al. (2021), with the arguments and the state dict of PyG's."""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        pos_nn: Callable[[Tensor], Tensor] | None = None,
        attn_nn: Callable[[Tensor], Tensor] | None = None,
        add_self_loops: bool = True,
        *,
        aggr: str = "add",
        flow: str = "source_to_target",
    ) -> None:
        super().__init__(in_channels, out_channels, aggr, flow)
        self.add_self_loops, self.attn_nn = add_self_loops, attn_nn
        self.pos_nn = nn.Linear(3, out_channels) if pos_nn is None else pos_nn
        of_source, of_target = _both(in_channels)
        self.lin, self.lin_src, self.lin_dst = (
            _linear(each, out_channels, False) for each in (of_source, of_source, of_target)
        )

    def forward(self, x: Features, pos: Features, edge_index: Graph) -> Tensor:
        """`edge_index` may also be a `sidelong.Edges`."""
        return fused.point_transformer_conv(self, x, pos, edge_index)


def _both(channels: Channels) -> tuple[int, int]:
    return channels if isinstance(channels, (tuple, list)) else (channels, channels)


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)


class _GlorotLinear(nn.Linear):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.xavier_uniform_(self.weight)


class _LazyGlorotLinear(nn.LazyLinear, _GlorotLinear):
    cls_to_become = _GlorotLinear


def _glorot_linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return _GlorotLinear(inputs, outputs, bias) if inputs > 0 else _LazyGlorotLinear(outputs, bias)


fused.plain_linears.append(_GlorotLinear)
