"""Sorted edges for drop-ins that get raw indices on every call.

PyTorch's version counter misses a write through `.data`, NumPy, DLPack, a CUDA graph or another extension. So a cached
order is always compared with the indices: on a CPU here, and on a GPU by the device, which sorts again if it must.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

from sidelong._edge_order import Edges, LiveEdges
from sidelong._edge_sort import cannot_wait

# An entry lasts as long as the tensor of targets does. That may serve several sources, counts or streams, up to this.
_KEPT = 4
_cache = WeakIdKeyDictionary()
_lock = threading.Lock()


def edges_for(target: Tensor, source: Tensor, num_targets: int, num_sources: int, loops: int | None = None) -> Edges:
    """With `loops`, they are those that `with_self_loops` gives."""
    ends = (target, source) if loops is None else with_self_loops(target, source, loops)
    # A graph sorts on every run, in its own memory. An inference tensor has no version counter. A dispatch mode must
    # see the same operators when a call is repeated.
    if (
        cannot_wait(target)
        or target.is_inference()
        or source.is_inference()
        or _get_current_dispatch_mode() is not None
    ):
        return Edges(*ends, num_targets, num_sources)

    # Each stream has an order of its own, since one is sorted again in place.
    stream = torch.cuda.current_stream(target.device).cuda_stream if target.is_cuda else None
    key = (_describe(target), _describe(source), num_targets, num_sources, loops, stream)
    with _lock:
        known: dict[Any, Any] = _cache.setdefault(_owner(target), {})
        source_owner, edges = known.get(key, (None, None))
        if edges is not None and source_owner() is _owner(source) and _bring_up_to_date(edges, *ends):
            return edges
    edges = (LiveEdges if target.is_cuda else Edges)(*ends, num_targets, num_sources)
    if isinstance(edges, LiveEdges):
        edges.check()
    with _lock:
        known[key] = (weakref.ref(_owner(source)), edges)
        if len(known) > _KEPT:
            del known[next(iter(known))]
    return edges


def with_self_loops(target: Tensor, source: Tensor, loops: int) -> tuple[Tensor, Tensor]:
    """Turns the self loops into pads, and appends one for each of the first `loops` points. No size depends on data."""
    is_loop = (target == source) & (target >= 0) & (target < loops)  # one that is out of range must stay an error
    added = torch.arange(loops, dtype=target.dtype, device=target.device)
    target, source = (torch.cat([end.masked_fill(is_loop, -1).flatten(), added]) for end in (target, source))
    return target, source


def _owner(indices: Tensor) -> Tensor:
    """Callers make a new view for each call, and it shares its base's version counter."""
    return indices if indices._base is None else indices._base


def _describe(indices: Tensor) -> tuple[Any, ...]:
    return indices.data_ptr(), indices._version, indices.shape, indices.stride(), indices.dtype


def _bring_up_to_date(edges: Edges, target: Tensor, source: Tensor) -> bool:
    """Returns False if new edges must be built instead."""
    if isinstance(edges, LiveEdges):
        edges.refresh(target, source)
        return True
    return all(map(torch.equal, edges._indices(), (target, source)))
