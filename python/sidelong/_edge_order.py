"""`Edges`: a set of edges, checked and sorted once."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from sidelong._arguments import check_tensors, outside_compiler
from sidelong._library import call, ops

FORMAT = 1  # of the pickled state, which holds the order that src/edges/order.h describes
_SUMMARY = 16  # the elements at the start of the order; the edges' two ends come next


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
        self._order, self._summary = _sort(target, source, self._counts)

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
        return self._indices(0).long()

    @property
    def source(self) -> Tensor:
        """An int64 copy, in the caller's order, with -1 at every pad."""
        return self._indices(1).long()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Edges":
        """The same edges on another device. They are not sorted again."""
        with torch.inference_mode(False):
            return self._with_order(self._order.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Edges":
        """For `DataLoader(pin_memory=True)`."""
        return self._with_order(self._order.pin_memory())

    def __repr__(self) -> str:
        return (
            f"Edges({list(self.shape)}, num_targets={self.num_targets}, num_sources={self.num_sources}, {self.device})"
        )

    def __getstate__(self) -> dict[str, Any]:
        parts = {"order": self._order, "summary": self._summary, "shape": self._shape, "counts": self._counts}
        return {"format": FORMAT, **parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != FORMAT:
            raise ValueError(f"Edges: the stored format must be {FORMAT} (upgrade sidelong), got {state['format']}")
        self._order, self._summary = state["order"], state["summary"]
        self._shape, self._counts = state["shape"], state["counts"]

    def _with_order(self, order: Tensor) -> "Edges":
        moved = object.__new__(type(self))
        moved.__setstate__(self.__getstate__() | {"order": order})
        return moved

    def _indices(self, end: int) -> Tensor:
        count = self._summary[0]
        return self._order.narrow(0, _SUMMARY + end * count, count).view(self._shape)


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


@outside_compiler
def _sort(target: Tensor, source: Tensor, counts: tuple[int | None, int | None]) -> tuple[Tensor, tuple[int, ...]]:
    needed = [0, 0]
    if None in counts and target.numel() > 0 and target.shape == source.shape and target.device == source.device:
        needed = [max(0, largest + 1) for largest in torch.stack([target.max().long(), source.max().long()]).tolist()]
    sizes = [least if count is None else count for count, least in zip(counts, needed, strict=True)]
    with torch.inference_mode(False):  # or edges that were first built for validation could not serve training
        order = call(ops._edges_sort.default, target, source, *sizes)
    summary = tuple(order[:_SUMMARY].tolist())
    call(ops._edges_check.default, summary)
    return order, summary
