"""`Edges`: a set of edges, checked and sorted once."""

from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from sidelong._arguments import check_tensors, outside_compiler
from sidelong._edge_formats import Counts, Stored, read_state, tensors_are_unread, write_state
from sidelong._library import call, ops

_SUMMARY = 16  # the elements at the start of the order (src/ops/edges/order.h); the edges' two ends come next

Summary = tuple[int, ...]


class Edges:
    """Edge `e` lets point `target[e]` attend to point `source[e]`. Build it once, and give it to every layer.

    Args:
        target: int32 or int64, in any order, with duplicates and self loops. -1 in either tensor marks a pad.
            Its shape, `[edges]` or `[targets, k]`, leads that of every per-edge tensor.
        source: Of the same shape, on the same device.
        num_targets: If None, tensors of targets may have any number of points that covers the indices.
        num_sources: Likewise.
    """

    def __init__(
        self, target: Tensor, source: Tensor, num_targets: int | None = None, num_sources: int | None = None
    ) -> None:
        _check_indices("target", target)
        _check_indices("source", source)
        self._counts = (_check_count("num_targets", num_targets), _check_count("num_sources", num_sources))
        self._shape = tuple(target.shape)
        self._sort(target, source)

    @classmethod
    def from_neighbors(cls, index: Tensor, num_sources: int | None = None) -> "Edges":
        """`index` is `[targets, k]`: each target's sources, padded with -1."""
        _check_indices("index", index)
        if index.dim() != 2:
            raise ValueError(f"Edges: index must have shape [targets, k], got {list(index.shape)}")
        target = torch.arange(len(index), device=index.device)[:, None].expand_as(index)
        return cls(target, index, len(index), num_sources)

    @classmethod
    def from_edge_index(
        cls, edge_index: Tensor, num_targets: int | None = None, num_sources: int | None = None
    ) -> "Edges":
        """`edge_index` is PyG's `[2, edges]`: row 0 has the sources, and row 1 the targets."""
        source, target = split_edge_index(edge_index)
        return cls(target, source, num_targets, num_sources)

    @property
    def num_targets(self) -> int | None:
        return self._counts[0]

    @property
    def num_sources(self) -> int | None:
        return self._counts[1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of a per-edge tensor."""
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._order.device

    @property
    def target(self) -> Tensor:
        """An int64 copy, in the caller's order, with -1 at every pad."""
        return self._indices()[0].long()

    @property
    def source(self) -> Tensor:
        """An int64 copy, in the caller's order, with -1 at every pad."""
        return self._indices()[1].long()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on another device. They are not sorted again."""
        with torch.inference_mode(False):
            return self._with_order(self._order.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Edges":
        """For `DataLoader(pin_memory=True)`."""
        with torch.inference_mode(False):
            return self._with_order(self._order.pin_memory())

    def __repr__(self) -> str:
        return (
            f"Edges({list(self.shape)}, num_targets={self.num_targets}, num_sources={self.num_sources}, {self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return write_state(Stored(self._indices(), self._counts))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if tensors_are_unread():
            self._unopened = state
        else:
            indices, counts = read_state(state)
            Edges.__init__(self, indices[0], indices[1], *counts)

    def __getattr__(self, name: str) -> Any:
        """Opens a state that `__setstate__` could not, on first use."""
        if name in ("_order", "_summary", "_shape", "_counts") and "_unopened" in vars(self):
            self.__setstate__(self._unopened)
            del self._unopened
        return object.__getattribute__(self, name)

    def __copy__(self) -> "Edges":
        return self._with_order(self._order)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Edges":
        return self._with_order(self._order.clone())

    def _with_order(self, order: Tensor) -> "Edges":
        return _assemble(type(self), order, self._summary, self._shape, self._counts)

    def _indices(self) -> Tensor:
        """A view of the targets and the sources, as int32 `[2, *shape]`."""
        return self._order.narrow(0, _SUMMARY, 2 * self._summary[0]).view(2, *self._shape)

    @outside_compiler
    def _sort(self, target: Tensor, source: Tensor) -> None:
        self._order = _new_order(target, source, _sizes(target, source, self._counts))
        self._summary = _read_summary(self._order)


class LiveEdges(Edges):
    """Edges of indices that may change on a GPU. Only `check` waits for the device, so a CUDA graph can capture them.

    Both counts must be given. An unchecked index that is out of range makes each operation's output NaN.
    """

    def _sort(self, target: Tensor, source: Tensor) -> None:
        self._order = _new_order(target, source, self._counts)
        self._summary = tuple(call(ops._edges_unread_summary.default, target, source, *self._counts))

    def check(self) -> None:
        _read_summary(self._order)

    def refresh(self, target: Tensor, source: Tensor) -> None:
        """Sorts again in place, if these indices differ from the last."""
        call(ops._edges_refresh.default, target, source, *self._counts, self._order)


def _assemble(kind: type[Edges], order: Tensor, summary: Summary, shape: tuple[int, ...], counts: Counts) -> Edges:
    edges = object.__new__(kind)
    with torch.inference_mode(False):
        edges._order = order.clone() if order.is_inference() else order
    edges._summary, edges._shape, edges._counts = summary, shape, counts
    return edges


# A data loader's worker hands over the sorted order itself, in shared memory.
ForkingPickler.register(
    Edges, lambda edges: (_assemble, (Edges, edges._order, edges._summary, edges._shape, edges._counts))
)


def split_edge_index(edge_index: Tensor) -> tuple[Tensor, Tensor]:
    _check_indices("edge_index", edge_index)
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"Edges: edge_index must have shape [2, edges], got {list(edge_index.shape)}")
    if hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex wraps its data
        edge_index = edge_index.as_tensor()
    return edge_index[0], edge_index[1]


def _check_indices(name: str, indices: Tensor) -> None:
    check_tensors("Edges", {name: indices}, {})
    if indices.dtype not in (torch.int32, torch.int64) or indices.layout != torch.strided:
        raise ValueError(f"Edges: {name} must be a dense int32 or int64 tensor, got {indices.layout} {indices.dtype}")


def _check_count(name: str, count: object) -> int | None:
    if count is None:
        return None
    if isinstance(count, Tensor) and count.dim() == 0:  # as index.max() + 1 gives it
        count = count.item()
    if not isinstance(count, (int, Integral)):
        raise TypeError(f"Edges: {name} must be an integer or None, got {type(count).__name__}")
    return int(count)


def _sizes(target: Tensor, source: Tensor, counts: Counts) -> Counts:
    """In place of a count that is None, the least that covers the indices."""
    needed = [0, 0]
    if None in counts and target.numel() > 0 and target.shape == source.shape and target.device == source.device:
        needed = [max(0, largest + 1) for largest in torch.stack([target.max().long(), source.max().long()]).tolist()]
    targets, sources = (least if count is None else count for count, least in zip(counts, needed, strict=True))
    return targets, sources


def _new_order(target: Tensor, source: Tensor, sizes: Counts) -> Tensor:
    with torch.inference_mode(False):  # or edges that were first built for validation could not serve training
        return call(ops._edges_sort.default, target, source, *sizes)


def _read_summary(order: Tensor) -> Summary:
    """Waits for the device, and raises if the sort met an index out of range."""
    summary = tuple(order[:_SUMMARY].tolist())
    call(ops._edges_check.default, summary)
    return summary
