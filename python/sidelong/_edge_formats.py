"""The pickled forms of `Edges`. Each is checked on load, and gives only the indices, which are then sorted again."""

import traceback
import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = 2

Counts = tuple[int | None, int | None]


class Stored(NamedTuple):
    indices: Tensor  # int32 [2, *edges.shape]: the targets, then the sources
    counts: Counts


def write_state(stored: Stored) -> dict[str, Any]:
    """The indices are copied, as `torch.save` would write all the memory that a view lies in."""
    return {"format": FORMAT, "indices": stored.indices.clone(), "counts": stored.counts, "checksum": _checksum(stored)}


def read_state(state: dict[str, Any]) -> Stored:
    readers = {1: _read_format_1, 2: _read_format_2}
    if (found := state.get("format")) not in readers:
        raise ValueError(f"Edges: the stored format must be 1 or 2 (a later one needs a later sidelong), got {found}")
    try:
        stored = readers[found](state)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"Edges: the stored data must be intact, got damaged data ({error!r})") from error
    if stored is None:
        raise ValueError("Edges: the stored data must be intact, got damaged data, whose parts disagree")
    return stored


def tensors_are_unread() -> bool:
    """Whether the caller is being unpickled from `torch.save`'s older container, whose tensors are filled last."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


def _checksum(stored: Stored) -> int:
    indices = stored.indices
    data = bytearray(indices.nbytes)
    if data:
        torch.frombuffer(data, dtype=torch.int32).view(indices.shape).copy_(indices)
    return zlib.crc32(data, zlib.crc32(repr((list(indices.shape), list(stored.counts))).encode()))


def _read_format_2(state: dict[str, Any]) -> Stored | None:
    stored = Stored(state["indices"], state["counts"])
    return stored if _checksum(stored) == state["checksum"] else None


def _read_format_1(state: dict[str, Any]) -> Stored | None:
    """Format 1 has no checksum, but it holds every edge three times and its sizes twice.

    Its `order` is int32, in parts that each start at a multiple of four elements:

        16 of summary: edges, targets, sources, columns, ...
        the targets and the sources, in the caller's order
        for each end: (other point, position) of each edge, sorted by this end with pads last; then lists of tasks
    """
    order, summary, shape, counts = state["order"].cpu(), state["summary"], state["shape"], state["counts"]
    edges, *points, columns = summary[:4]
    if order[:16].tolist() != list(summary) or columns != (shape[1] if len(shape) == 2 else 0):
        return None
    if any(count not in (None, sorted_for) for count, sorted_for in zip(counts, points, strict=True)):
        return None
    indices = order[16 : 16 + 2 * edges].view(2, edges)
    pairs_size = 2 * edges + 2 * edges % 4
    start = 16 + pairs_size
    for end in (0, 1):
        positions = indices[end].where(indices[end] >= 0, points[end]).argsort(stable=True)
        links = torch.stack([indices[1 - end, positions], positions.int()], 1)
        if not torch.equal(order[start : start + 2 * edges], links.flatten()):
            return None
        start += pairs_size + 4 * (edges // 128 + points[end] + edges // 256)
    return Stored(indices.view(2, *shape).to(state["order"].device), counts)
