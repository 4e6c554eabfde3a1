"""What every subclass of a PyG layer shares: the choice between sidelong's kernels and PyG's own path."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch_geometric import EdgeIndex
from torch_geometric.nn import Linear, MessagePassing, SumAggregation
from torch_geometric.utils import is_sparse

from sidelong import Edges
from sidelong.compat.pyg._forward import plain_linears
from sidelong.compat.pyg._graph import REDUCTIONS, as_edge_index

plain_linears.append(Linear)

_MOST_CHANNELS = 1024  # the limit of the kernels over edges

# The kernels do all of these steps at once, so they can run neither a replacement for one nor a hook on one.
_STEPS = ("propagate", "message", "aggregate", "update", "edge_updater", "edge_update")
_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)


class FusedMessagePassing(MessagePassing):  # type: ignore[misc]
    """A layer lists this base first and PyG's layer second."""

    def __init_subclass__(cls, **options: Any) -> None:
        # PyG replaces a class's `propagate` by generated code that ignores explanation masks, and keeps the one it
        # replaced for explainers. A subclass that inherited generated code would keep that, and never be explained.
        super().__init_subclass__(**options)
        for step in ("propagate", "edge_updater"):
            if _is_pygs(getattr(cls, step)):
                setattr(cls, step, getattr(MessagePassing, step))


def reason_for_pyg(layer: Any, x: Tensor, edge_index: Any) -> str | None:
    """Why this call must take PyG's path, or None if the kernels can run it."""
    if layer.explain:
        return "explain"
    for hooks in _HOOKS:  # an eager call is bound by the host, and `any` would take twice as long
        if getattr(layer, hooks):
            return "hooks"
    for step in _STEPS:
        if not _is_pygs(getattr(layer, step)):
            return "override"
    if type(layer.aggr_module) is not SumAggregation:
        return "aggr"
    if layer.decomposed_layers != 1:
        return "decomposed_layers"
    if x.dtype == torch.float64 or x.dim() != 2 or x.device.type not in ("cpu", "cuda"):
        return "features"
    if layer.out_channels > _MOST_CHANNELS:
        return "out_channels"
    if isinstance(fill := getattr(layer, "fill_value", None), str) and fill not in REDUCTIONS:
        return "fill_value"
    if forward_ad._current_level >= 0:
        return "forward_mode"
    if isinstance(edge_index, Edges):
        return None
    if is_sparse(edge_index):
        return "sparse"
    tracing = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return "export" if tracing or _is_exporting() else None


def reason_in_sizes(layer: Any, sources: Tensor, targets: Tensor | None, edge_index: Any) -> str | None:
    """For the layers that hand PyG pairs of tensors, from which it does not always count the nodes as we do."""
    if targets is None:
        return "sizes" if layer.flow != "source_to_target" or isinstance(edge_index, EdgeIndex) else None
    return "sizes" if layer.flow != "source_to_target" and sources.shape[0] != targets.shape[0] else None


def as_class(layer: Any, layer_class: type) -> Any:
    """A layer of another class, sharing this one's parameters and hooks."""
    other: Any = object.__new__(layer_class)
    # After an explanation, PyG leaves a `propagate` that is bound to this layer among its attributes.
    other.__setstate__({name: value for name, value in vars(layer).items() if name != "propagate"})
    return other


class Unpadded:
    """An `Edges` as PyG's path takes it: a `[2, edges]` tensor without the pads."""

    def __init__(self, edges: Edges, flow: str) -> None:
        target, source = edges._ends()
        self._real = target != -1
        self.edge_index = as_edge_index(target, source, flow)[:, self._real].long()

    def select(self, per_edge: Tensor) -> Tensor:
        return per_edge[self._real]

    def pad(self, per_edge: Tensor) -> Tensor:
        return per_edge.new_zeros(*self._real.shape, *per_edge.shape[1:]).index_put((self._real,), per_edge)


def _is_pygs(step: Callable[..., Any]) -> bool:
    """Whether PyG wrote or generated this method. The compiler takes only its unbound function for a constant."""
    return _is_pygs_function(step.__func__ if isinstance(step, MethodType) else step)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_pygs_function(function: Callable[..., Any]) -> bool:
    """A generated one is in no class, and its module is named after it. PyTorch 2.11 cannot trace `__module__`."""
    module = function.__module__
    return module.startswith("torch_geometric.") or module.endswith(f"_{getattr(function, '__qualname__', None)}")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Before PyTorch 2.14, `torch.compile` takes a direct call of `is_exporting` for True."""
    return torch.compiler.is_exporting()
