"""`Edges`: a set of edges, checked and sorted once."""

from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from sidelong import _edge_sort as sort
from sidelong._arguments import check_tensors, outside_compiler
from sidelong._edge_formats import Counts, Stored, read_state, tensors_are_unread, write_state
from sidelong._library import call, ops
from sidelong._neighbors import nearest_neighbors
from sidelong._operators import unwrapped

_refresh = unwrapped(ops._edges_refresh)


class Edges:
    """Edge `e` lets point `target[e]` attend to point `source[e]`. Build it once, and give it to every layer.

    Args:
        target: int32 or int64, in any order, with duplicates and self loops. -1 in either tensor marks a pad.
            Its shape, `[edges]` or `[targets, k]`, leads that of every per-edge tensor.
        source: Of the same shape, on the same device.
        num_targets: If None, tensors of targets may have any number of points that covers the indices.
        num_sources: Likewise.
        self_loops: Replaces the self loops, as GAT does. Those that are given become pads, and one for each point that
            is both a target and a source follows the flattened edges. It needs both counts.

    With both counts it can also be built in a CUDA graph, under `torch.compile` and in `torch.export`. Nothing waits
    for a GPU there, so an index that is out of range makes every operation's output NaN, and `check` names it.
    """

    def __init__(
        self,
        target: Tensor,
        source: Tensor,
        num_targets: int | None = None,
        num_sources: int | None = None,
        *,
        self_loops: bool = False,
    ) -> None:
        _check_indices("target", target)
        _check_indices("source", source)
        self._counts = (_check_count("num_targets", num_targets), _check_count("num_sources", num_sources))
        self._shape = tuple(target.shape)
        if self_loops:
            targets, sources = self._counts
            if targets is None or sources is None:
                raise ValueError("Edges: num_targets and num_sources must be given with self_loops, got None")
            self._shape = (target.numel() + sort.count_loops(targets, sources),)
        if not sort.cannot_wait(target):
            self._sort_and_check(target, source, self_loops)
        elif num_targets is not None and num_sources is not None:
            self._sort_unchecked(target, source, self_loops)
        elif torch.compiler.is_compiling():
            self._sort_and_check(target, source, self_loops)  # which breaks the graph
        else:
            raise ValueError("Edges: num_targets and num_sources must be given in a CUDA graph, got None")

    @classmethod
    def from_neighbors(cls, index: Tensor, num_sources: int | None = None) -> "Edges":
        """`index` is `[targets, k]`: each target's sources, padded with -1."""
        _check_indices("index", index)
        if index.dim() != 2:
            raise ValueError(f"Edges: index must have shape [targets, k], got {list(index.shape)}")
        target = torch.arange(index.shape[0], device=index.device)[:, None].expand_as(index)
        return cls(target, index, index.shape[0], num_sources)

    @classmethod
    def from_positions(
        cls,
        positions: Tensor,
        k: int,
        queries: Tensor | None = None,
        *,
        radius: float | None = None,
        batch: Tensor | None = None,
        query_batch: Tensor | None = None,
        include_self: bool = True,
    ) -> "Edges":
        """Lets each query, or by default each point, attend to what `nearest_neighbors` finds for it."""
        with torch.no_grad():
            index, _ = nearest_neighbors(
                positions, k, queries, radius=radius, batch=batch, query_batch=query_batch, include_self=include_self
            )
        return cls.from_neighbors(index, positions.shape[0])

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

    def check(self) -> None:
        """Waits for the device, and raises if an index was out of range. Only edges from a graph can have one."""
        sort.read_summary(self._order)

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
        self.check()  # or a bad index would be stored as a pad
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
        return self._order.narrow(0, sort.SUMMARY_SIZE, 2 * self._summary[0]).view(2, *self._shape)

    def _ends(self) -> tuple[Tensor, Tensor]:
        """The targets and the sources, to make other edges from. If an index was bad, then so are all of these."""
        target, source = self._indices().masked_fill(sort.met_bad_index(self._order), -2)
        return target, source

    @outside_compiler
    def _sort_and_check(self, target: Tensor, source: Tensor, self_loops: bool) -> None:
        self._order = sort.new_order(target, source, *_sizes(target, source, self._counts), self_loops)
        self._summary = sort.read_summary(self._order)

    def _sort_unchecked(self, target: Tensor, source: Tensor, self_loops: bool) -> None:
        counts: Any = self._counts
        new_order: Any = sort.traced_order if torch.compiler.is_compiling() else sort.new_order
        self._order = new_order(target, source, *counts, self_loops)
        self._summary = sort.unread_summary(self._shape, *counts)


class LiveEdges(Edges):
    """Edges that never wait for the device, and that can follow their indices. Both counts must be given."""

    def _sort_and_check(self, target: Tensor, source: Tensor, self_loops: bool) -> None:
        self._sort_unchecked(target, source, self_loops)

    def refresh(self, target: Tensor, source: Tensor, self_loops: bool = False) -> None:
        """Sorts again in place, if these indices differ from the last."""
        call(_refresh, target, source, *self._counts, self_loops, self._order)


def _assemble(kind: type[Edges], order: Tensor, summary: sort.Summary, shape: tuple[int, ...], counts: Counts) -> Edges:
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
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"Edges: edge_index must have shape [2, edges], got {list(edge_index.shape)}")
    if hasattr(edge_index, "as_tensor"):  # PyG's EdgeIndex wraps its data
        edge_index = edge_index.as_tensor()
    first, second = edge_index.unbind()
    return first, second


def _check_indices(name: str, indices: Tensor) -> None:
    check_tensors("Edges", {name: indices}, {})
    if indices.dtype not in (torch.int32, torch.int64) or indices.layout != torch.strided:
        raise ValueError(f"Edges: {name} must be a dense int32 or int64 tensor, got {indices.layout} {indices.dtype}")


def _check_count(name: str, count: object) -> int | None:
    if count is None:
        return None
    if isinstance(count, Tensor) and count.dim() == 0:  # as index.max() + 1 gives it
        count = count.item()
    if isinstance(count, (int, torch.SymInt)) and not isinstance(count, bool):
        return count  # type: ignore[return-value]
    if not isinstance(count, Integral):
        raise TypeError(f"Edges: {name} must be an integer or None, got {type(count).__name__}")
    return int(count)


def _sizes(target: Tensor, source: Tensor, counts: Counts) -> tuple[int, int]:
    """In place of a count that is None, the least that covers the indices."""
    needed = [0, 0]
    if None in counts and target.numel() > 0 and target.shape == source.shape and target.device == source.device:
        needed = [max(0, largest + 1) for largest in torch.stack([target.max().long(), source.max().long()]).tolist()]
    targets, sources = (least if count is None else count for count, least in zip(counts, needed, strict=True))
    return targets, sources
