"""A layer's graph as the kernels take it: sorted, with PyG's self loops and their features."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sidelong import Edges, edge_sum
from sidelong._edge_order import LiveEdges, split_edge_index
from sidelong._edge_sort import cannot_wait, count_loops, is_unread, may_have_pads
from sidelong.compat._edge_cache import edges_for, with_self_loops

Graph = Tensor | Edges

# The values of `fill_value` that name a reduction, with PyTorch's names for them.
REDUCTIONS = {"mean": "mean", "add": "sum", "sum": "sum", "min": "amin", "max": "amax", "mul": "prod"}

_looped: WeakKeyDictionary[Edges, dict[tuple[int, int], Edges]] = WeakKeyDictionary()


def ends_of(graph: Graph, flow: str) -> tuple[Tensor, Tensor]:
    """The targets and the sources."""
    if isinstance(graph, Edges):
        return graph._ends()
    first, second = split_edge_index(graph)
    return (second, first) if flow == "source_to_target" else (first, second)


def as_edge_index(target: Tensor, source: Tensor, flow: str) -> Tensor:
    return torch.stack([source, target] if flow == "source_to_target" else [target, source])


def sort_edges(graph: Graph, flow: str, num_targets: int, num_sources: int, add_self_loops: bool = False) -> Edges:
    """The graph's own self loops then become pads, and the new ones come last."""
    counts = (num_targets, num_sources)
    if not isinstance(graph, Edges):
        return edges_for(*ends_of(graph, flow), *counts, add_self_loops)
    if not add_self_loops:
        return graph
    if cannot_wait(graph._order) or is_unread(graph._summary):
        return _add_loops(graph, counts)
    known = _looped.setdefault(graph, {})
    if counts not in known:
        known[counts] = _add_loops(graph, counts)
    return known[counts]


def _add_loops(graph: Edges, counts: tuple[int, int]) -> Edges:
    """Nothing waits for the device, unless the graph was sorted for more nodes and so must be checked again."""
    if cannot_wait(graph._order) or graph._summary[1] > counts[0] or graph._summary[2] > counts[1]:
        return Edges(*graph._ends(), *counts, self_loops=True)
    return LiveEdges(*graph._ends(), *counts, self_loops=True)


def sort_without_pads(graph: Graph, flow: str, num_targets: int, num_sources: int, add_self_loops: bool) -> Edges:
    """For a layer that runs its user's modules over the edges, where a batch norm would count the pads."""
    is_ready = not isinstance(graph, Edges) or (graph.num_targets == num_targets and not may_have_pads(graph._summary))
    if is_ready and not add_self_loops:
        return sort_edges(graph, flow, num_targets, num_sources)
    target, source = ends_of(graph, flow)
    if add_self_loops:
        target, source = with_self_loops(target, source, count_loops(num_targets, num_sources))
    is_real = (target != -1) & (source != -1)
    return Edges(target[is_real], source[is_real], num_targets, num_sources)


def edge_features(name: str, layer: Any, graph: Graph, edges: Edges, edge_attr: Tensor) -> Tensor:
    """`[*edges.shape, channels]` for the edges that `sort_edges` gave, from those of the caller's graph."""
    shape = graph.shape if isinstance(graph, Edges) else tuple(graph.shape[1:])
    if edge_attr.shape[: len(shape)] != shape or edge_attr.dim() > len(shape) + 1:
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"{name}: edge_attr must have shape [{sizes}, edge_dim], got {list(edge_attr.shape)}")
    has_channels = edge_attr.dim() > len(shape)
    features = edge_attr if has_channels else edge_attr[..., None]
    if not layer.add_self_loops:
        return features

    given, fill = math.prod(shape), layer.fill_value
    loops = edges.shape[0] - given
    # PyG drops the features of the graph's own self loops, which may be infinite, as an inverse distance is.
    features = features.flatten(0, -2).masked_fill(edges._indices()[0, :given, None] < 0, 0)
    if isinstance(fill, str):
        if layer.flow != "source_to_target":  # PyG reduces by row 1 of edge_index, whichever end that is
            target, source = edges._ends()
            edges = LiveEdges(source, target, edges.num_sources, edges.num_targets)
        return torch.cat([features, _reduce(name, features, edges, fill)[:loops]])
    fill = fill.to(features) if isinstance(fill, Tensor) else features.new_full((), 1 if fill is None else fill)
    return torch.cat([features, (fill if has_channels else fill[..., None]).expand(loops, features.shape[1])])


def _reduce(name: str, features: Tensor, edges: Edges, how: str) -> Tensor:
    """Over each target's edges, of which the first have `features` and the rest do not count. Zero for no edges."""
    if how not in REDUCTIONS:
        raise ValueError(
            f"{name}: fill_value must be a number, a tensor or one of {', '.join(REDUCTIONS)}, got {how!r}"
        )
    (given, channels), (targets, sources) = features.shape, edges._summary[1:3]
    if REDUCTIONS[how] not in ("mean", "sum"):
        rows = (edges.target[:given, None] + 1).expand_as(features)  # pads go to a spare row
        start = features.new_full((targets + 1, channels), 1 if how == "mul" else 0)
        return start.scatter_reduce(0, rows, features, REDUCTIONS[how], include_self=False)[1:]

    # A scatter would add atomically. The channels are filled up to heads of 8 with ones, whose sums count the edges.
    # The edges that do not count get zeros throughout.
    heads = channels // 8 + 1
    terms = torch.nn.functional.pad(features.float(), (0, 8 * heads - channels), value=1.0)
    terms = torch.nn.functional.pad(terms, (0, 0, 0, edges.shape[0] - given)).unflatten(1, (heads, 8))
    with torch.autocast(features.device.type, enabled=False):
        ones, zeros = terms.new_ones(1).expand(edges.shape), terms.new_zeros(heads, 8).expand(sources, -1, -1)
        sums = edge_sum(ones, zeros, edges, terms).flatten(1)
    return (sums[:, :channels] / (sums[:, -1:].clamp(min=1) if how == "mean" else 1)).to(features.dtype)
