"""The layers as subclasses of PyG's own, so that its tools know them."""

from functools import wraps
from typing import Any

import torch_geometric.nn as pyg
from torch import Tensor

from sidelong import Edges
from sidelong.compat.pyg import _forward as fused
from sidelong.compat.pyg._forward import Features, Result, Size, check_dropout, count, split_features
from sidelong.compat.pyg._graph import Graph
from sidelong.compat.pyg._message_passing import (
    FusedMessagePassing,
    Unpadded,
    as_class,
    reason_for_pyg,
    reason_in_sizes,
)

# `install()` lends each `forward` below to PyG's own class. So they call these in place of `super()`, and use no other
# method of ours.
PYG_FORWARD = {
    each: each.forward for each in (pyg.GATConv, pyg.GATv2Conv, pyg.PointTransformerConv, pyg.TransformerConv)
}


def for_torchscript(layer: Any) -> Any:
    """TorchScript gets PyG's own layer. That would lose what a subclass adds, so a subclass is left as it is."""
    kind = next((theirs for theirs, ours in OURS.items() if type(layer) in (theirs, ours)), None)
    if kind is None:
        return layer
    if kind.forward is not PYG_FORWARD[kind]:
        # TorchScript finds a method's overloads by the name and the source lines of the class, so this one copies them.
        copied = {name: value for name, value in vars(kind).items() if name in ("__module__", "__firstlineno__")}
        kind = type(kind.__name__, (kind,), copied | {"forward": PYG_FORWARD[kind]})
    return as_class(layer, kind)


class TransformerConv(FusedMessagePassing, pyg.TransformerConv):  # type: ignore[misc]
    """PyG's graph transformer layer. It runs on sidelong's kernels wherever they can express the call."""

    # PyG reads the next comment. It caches sources by the class's name, so ours hides that of its own layer.
    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    @wraps(pyg.TransformerConv.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        check_dropout("TransformerConv", self.dropout)

    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """As in PyG, True and False both ask for the weights. `edge_index` may also be a `sidelong.Edges`."""
        sources, _ = split_features("TransformerConv", x)
        reason = reason_for_pyg(self, sources, edge_index)
        if reason is None:
            return fused.transformer_conv(self, x, edge_index, edge_attr, return_attention_weights)

        count(f"pyg:{reason}")
        forward = PYG_FORWARD[pyg.TransformerConv]
        if not isinstance(edge_index, Edges):
            return forward(self, x, edge_index, edge_attr, return_attention_weights)
        real = Unpadded(edge_index, self.flow)
        if edge_attr is not None and self.lin_edge is None:
            edge_attr = edge_attr.expand(*edge_index.shape, self.heads, self.out_channels)
        edge_attr = None if edge_attr is None else real.select(edge_attr)
        out, (_, weights) = forward(self, x, real.edge_index, edge_attr, return_attention_weights=True)
        return out if return_attention_weights is None else (out, (edge_index, real.pad(weights)))

    __prepare_scriptable__ = for_torchscript


class GATConv(FusedMessagePassing, pyg.GATConv):  # type: ignore[misc]
    """PyG's graph attention layer. It runs on sidelong's kernels wherever they can express the call."""

    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
    # propagate_type: (x: OptPairTensor, alpha: Tensor)

    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """`edge_index` may also be a `sidelong.Edges`."""
        sources, targets = split_features("GATConv", x, needs_targets=False)
        reason = reason_for_pyg(self, sources, edge_index) or reason_in_sizes(self, sources, targets, edge_index)
        if reason is None:
            return fused.gat_conv(self, x, edge_index, edge_attr, size, return_attention_weights)
        if size is None and targets is None and isinstance(edge_index, Edges) and edge_index.num_targets is not None:
            size = (sources.shape[0], edge_index.num_targets)
        return _gat_by_pyg(pyg.GATConv, reason, self, x, edge_index, edge_attr, size, return_attention_weights)

    __prepare_scriptable__ = for_torchscript


class GATv2Conv(FusedMessagePassing, pyg.GATv2Conv):  # type: ignore[misc]
    """PyG's GATv2 layer. It runs on sidelong's kernels wherever they can express the call."""

    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)
    # propagate_type: (x: PairTensor, alpha: Tensor)

    def forward(
        self,
        x: Features,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """`edge_index` may also be a `sidelong.Edges`."""
        sources, targets = split_features("GATv2Conv", x)
        reason = reason_for_pyg(self, sources, edge_index) or reason_in_sizes(self, sources, targets, edge_index)
        if reason is None:
            return fused.gatv2_conv(self, x, edge_index, edge_attr, return_attention_weights)
        return _gat_by_pyg(pyg.GATv2Conv, reason, self, x, edge_index, edge_attr, return_attention_weights)

    __prepare_scriptable__ = for_torchscript


def _gat_by_pyg(
    kind: type, reason: str, layer: Any, x: Features, graph: Graph, edge_attr: Tensor | None, *rest: Any
) -> Result:
    count(f"pyg:{reason}")
    if not isinstance(graph, Edges):
        return PYG_FORWARD[kind](layer, x, graph, edge_attr, *rest)
    real = Unpadded(graph, layer.flow)
    result = PYG_FORWARD[kind](layer, x, real.edge_index, None if edge_attr is None else real.select(edge_attr), *rest)
    if isinstance(result, Tensor) or layer.add_self_loops:
        return result
    out, (_, weights) = result
    return out, (graph, real.pad(weights))


class PointTransformerConv(FusedMessagePassing, pyg.PointTransformerConv):  # type: ignore[misc]
    """PyG's Point Transformer layer. Its softmax and its sum run on sidelong's kernels wherever they can."""

    # propagate_type: (x: PairTensor, pos: PairTensor, alpha: PairTensor)

    def forward(self, x: Features, pos: Features, edge_index: Graph) -> Tensor:
        """`edge_index` may also be a `sidelong.Edges`."""
        sources, targets = split_features("PointTransformerConv", x)
        reason = reason_for_pyg(self, sources, edge_index) or reason_in_sizes(self, sources, targets, edge_index)
        if reason is None:
            return fused.point_transformer_conv(self, x, pos, edge_index)
        count(f"pyg:{reason}")
        if isinstance(edge_index, Edges):
            edge_index = Unpadded(edge_index, self.flow).edge_index
        return PYG_FORWARD[pyg.PointTransformerConv](self, x, pos, edge_index)

    __prepare_scriptable__ = for_torchscript


OURS: dict[Any, Any] = {
    pyg.GATConv: GATConv,
    pyg.GATv2Conv: GATv2Conv,
    pyg.PointTransformerConv: PointTransformerConv,
    pyg.TransformerConv: TransformerConv,
}
