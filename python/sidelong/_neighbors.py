"""Nearest neighbours and farthest-point sampling, in batches of point clouds."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong import _kernels
from sidelong._arguments import autocast, check_number, check_same_device, check_tensors, needs_grad
from sidelong._gather import gather_rows
from sidelong._library import call, ops
from sidelong._operators import Pass, unwrapped

_MOST_NEIGHBORS = 2**20
_search_into = unwrapped(ops._nearest_neighbors_into)
_sample_into = unwrapped(ops._farthest_points_into)


def nearest_neighbors(
    positions: Tensor,
    k: int,
    queries: Tensor | None = None,
    *,
    radius: float | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    include_self: bool = True,
) -> tuple[Tensor, Tensor]:
    """The `k` points nearest to each query, nearest first, with ties going to the lower index.

    Args:
        positions: `[points, 1 to 3]`, in any float type. A point that is not finite is never found, and finds nothing.
        k: With a `radius`, the most that a query gets.
        queries: `[queries, 1 to 3]`. By default they are the points themselves.
        radius: The largest distance, itself included.
        batch: int32 or int64 `[points]`: each point's cloud, in any order. A query finds only points of its own cloud.
        query_batch: The same for `queries`.
        include_self: With no `queries`, whether a point may find itself.

    Returns:
        The int64 indices and the float32 distances, both `[queries, k]`. Where fewer are found, -1 and infinity follow.
    """
    name = "nearest_neighbors"
    check_tensors(name, {"positions": positions}, {"queries": queries, "batch": batch, "query_batch": query_batch})
    k = _check_integer(name, "k", k)
    if not 1 <= k <= _MOST_NEIGHBORS:
        raise ValueError(f"{name}: k must be from 1 to {_MOST_NEIGHBORS}, got {k}")
    if radius is not None:
        check_number(name, "radius", radius)
    if queries is None and query_batch is not None:
        raise ValueError(f"{name}: query_batch must be None where there are no queries, got a tensor")
    is_wide = positions.dtype == torch.float64 or (queries is not None and queries.dtype == torch.float64)
    positions = _coordinates(name, "positions", positions, is_wide)
    queries = None if queries is None else _coordinates(name, "queries", queries, is_wide)

    clouds = _SearchInputs(positions.detach(), batch, None if queries is None else queries.detach(), query_batch)
    index, distance = _search(clouds, k, radius, bool(include_self), _kernels.forced)
    if needs_grad(positions, queries):
        offsets = (positions if queries is None else queries)[:, None] - gather_rows(positions, index)
        length = torch.linalg.vector_norm(offsets.masked_fill(index[..., None] < 0, 0), dim=-1)
        distance = distance + (length - length.detach()).float()
    return index, distance


def farthest_points(positions: Tensor, counts: int | Sequence[int] | Tensor, *, batch: Tensor | None = None) -> Tensor:
    """Samples each cloud: first its point of the lowest index, then each time the one farthest from those so far.

    Args:
        positions: As for `nearest_neighbors`, whose rule for ties also holds.
        counts: How many samples each of the clouds 0, 1, ... gets. One number serves all up to the largest in `batch`.
        batch: Each point's cloud, in any order.

    Returns:
        The int64 indices, cloud after cloud. A cloud that runs out of finite points ends with -1.
    """
    name = "farthest_points"
    check_tensors(name, {"positions": positions}, {"batch": batch})
    positions = _coordinates(name, "positions", positions.detach(), positions.dtype == torch.float64)
    given: Any = counts.tolist() if hasattr(counts, "tolist") else counts
    if not isinstance(given, Sequence):
        given = [given] * _count_clouds(batch)
    sizes = [_check_integer(name, "counts", count) for count in given]
    if any(size < 0 for size in sizes) or (batch is None and len(sizes) != 1):
        raise ValueError(f"{name}: counts must have a number from 0 up for each cloud, got {sizes}")
    ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int64, device=positions.device)
    return _sample(positions, batch, ends, sum(sizes), _kernels.forced)


def _count_clouds(batch: Tensor | None) -> int:
    if batch is None:
        return 1
    return int(batch.max()) + 1 if batch.numel() > 0 else 0


def _check_integer(operation: str, name: str, value: Any) -> int:
    try:
        return value if isinstance(value, int) else operator.index(value)
    except TypeError:
        raise TypeError(f"{operation}: {name} must be an integer, got {type(value).__name__}") from None


def _coordinates(operation: str, name: str, x: Tensor, is_wide: bool) -> Tensor:
    if x.dim() != 2 or not 1 <= x.shape[1] <= 3:
        raise ValueError(f"{operation}: {name} must have shape [points, 1 to 3], got {list(x.shape)}")
    return autocast(x, torch.float64 if is_wide else torch.float32)


class _SearchInputs(NamedTuple):
    positions: Tensor
    batch: Tensor | None
    queries: Tensor | None
    query_batch: Tensor | None


class _Neighbors(NamedTuple):
    indices: Tensor
    distances: Tensor


def _allocate_neighbors(
    tensors: _SearchInputs, k: int, radius: float | None, include_self: bool, kernel: str
) -> _Neighbors:
    queries = tensors.positions if tensors.queries is None else tensors.queries
    shape = (queries.shape[0], k)
    return _Neighbors(queries.new_empty(shape, dtype=torch.int64), queries.new_empty(shape, dtype=torch.float32))


def _launch_search(out: _Neighbors, tensors: _SearchInputs, k: int, *options: Any) -> None:
    call(_search_into, *tensors, *options, *out)


@torch.library.custom_op("sidelong::_farthest_points", mutates_args=())
def _sample(positions: Tensor, batch: Tensor | None, ends: Tensor, total: int, kernel: str) -> Tensor:
    out = ends.new_empty(total)
    call(_sample_into, positions, batch, ends, kernel, out)
    return out


@_sample.register_fake
def _empty_samples(positions: Tensor, batch: Tensor | None, ends: Tensor, total: int, kernel: str) -> Tensor:
    check_same_device("farthest_points", {"positions": positions, "batch": batch})
    return ends.new_empty(total)


def _describe_call(positions: Tensor, *args: Any, **kwargs: Any) -> _kernels.LibraryCall:
    check_tensors("kernel_for", {"positions": positions}, {})
    return _kernels.LibraryCall("neighbors", (positions, _kernels.forced))


_kernels.describers[nearest_neighbors] = _kernels.describers[farthest_points] = _describe_call
_search = Pass("nearest_neighbors", _allocate_neighbors, _launch_search)
