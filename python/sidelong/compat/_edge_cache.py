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

from sidelong._arguments import outside_compiler
from sidelong._edge_order import Edges, LiveEdges

# An entry lasts as long as the tensor of targets does. That may serve several sources, counts or streams, up to this.
_KEPT = 4
_cache = WeakIdKeyDictionary()
_lock = threading.Lock()


@outside_compiler
def edges_for(target: Tensor, source: Tensor, num_targets: int, num_sources: int) -> Edges:
    if target.is_cuda and torch.cuda.is_current_stream_capturing():  # it sorts on every replay, in its own memory
        return LiveEdges(target, source, num_targets, num_sources)
    # An inference tensor has no version counter. A dispatch mode must see the same operators when a call is repeated.
    if target.is_inference() or source.is_inference() or _get_current_dispatch_mode() is not None:
        return Edges(target, source, num_targets, num_sources)

    # Each stream has an order of its own, since one is sorted again in place.
    stream = torch.cuda.current_stream(target.device).cuda_stream if target.is_cuda else None
    key = (_describe(target), _describe(source), num_targets, num_sources, stream)
    with _lock:
        known: dict[Any, Any] = _cache.setdefault(_owner(target), {})
        source_owner, edges = known.get(key, (None, None))
        if edges is not None and source_owner() is _owner(source) and _bring_up_to_date(edges, target, source):
            return edges
    edges = (LiveEdges if target.is_cuda else Edges)(target, source, num_targets, num_sources)
    if isinstance(edges, LiveEdges):
        edges.check()
    with _lock:
        known[key] = (weakref.ref(_owner(source)), edges)
        if len(known) > _KEPT:
            del known[next(iter(known))]
    return edges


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
