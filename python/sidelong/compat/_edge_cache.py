"""Sorted edges for drop-ins that get raw indices on every call."""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sidelong._arguments import outside_compiler
from sidelong._edge_order import Edges

# An entry lasts as long as the tensor of targets does. That may serve several sources or counts, up to this many.
_KEPT = 4
_cache = WeakIdKeyDictionary()
_lock = threading.Lock()


@outside_compiler
def edges_for(target: Tensor, source: Tensor, num_targets: int, num_sources: int) -> Edges:
    if target.is_inference() or source.is_inference():  # these have no version counter
        return Edges(target, source, num_targets, num_sources)
    key = (_describe(target), _describe(source), num_targets, num_sources)
    with _lock:
        known: dict[Any, Any] = _cache.setdefault(_owner(target), {})
        source_owner, edges = known.get(key, (None, None))
    if edges is None or source_owner() is not _owner(source) or not _still_match(edges, target, source):
        edges = Edges(target, source, num_targets, num_sources)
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


def _still_match(edges: Edges, target: Tensor, source: Tensor) -> bool:
    """NumPy writes to a CPU tensor behind its version counter. On a GPU, comparing would synchronise."""
    if target.is_cuda:
        return True
    return torch.equal(edges._indices(0), target) and torch.equal(edges._indices(1), source)
