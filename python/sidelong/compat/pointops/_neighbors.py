"""The neighbour queries, the sampling and the gathers of `pointops`.

Its clouds lie one after another, and an `offset` has the position at which each ends.
"""

import math

import torch
from torch import Tensor

from sidelong._arguments import check_tensors
from sidelong._edge_order import LiveEdges
from sidelong._edges import edge_sum
from sidelong._gather import gather_rows
from sidelong._neighbors import farthest_points, nearest_neighbors

_DISTANCE_OF_PADS = 1e5


def offset2batch(offset: Tensor) -> Tensor:
    """Each point's cloud, as int64."""
    return torch.repeat_interleave(_sizes(offset))


def batch2offset(batch: Tensor) -> Tensor:
    """Where each cloud ends, as int32."""
    return batch.bincount().cumsum(0, dtype=torch.int32)


def knn_query(
    nsample: int, xyz: Tensor, offset: Tensor, new_xyz: Tensor | None = None, new_offset: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The int32 indices and the distances of each query's nearest points, with -1 and 100,000 where its cloud ends."""
    batch = _batch_of("knn_query", "", xyz, offset)
    with torch.no_grad():
        if new_xyz is None or new_offset is None or (new_xyz is xyz and new_offset is offset):
            index, distance = nearest_neighbors(xyz, nsample, batch=batch)
        else:
            query_batch = _batch_of("knn_query", "new_", new_xyz, new_offset)
            _check_clouds("knn_query", offset, new_offset)
            index, distance = nearest_neighbors(xyz, nsample, new_xyz, batch=batch, query_batch=query_batch)
    return index.int(), distance.masked_fill(index < 0, _DISTANCE_OF_PADS)


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """The int32 indices of the samples, whose clouds end at `new_offset`. One that runs out repeats its start."""
    batch = _batch_of("farthest_point_sampling", "", xyz, offset)
    _check_clouds("farthest_point_sampling", offset, new_offset)
    counts = _sizes(new_offset).to(xyz.device)
    index = farthest_points(xyz, counts, batch=batch)
    starts = (offset - _sizes(offset)).to(xyz.device).repeat_interleave(counts, output_size=index.shape[0])
    return index.where(index >= 0, starts).int()


def grouping(idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False) -> Tensor:
    """`feat[idx]`, in at least float32. `with_xyz` puts each point's offset from its query in front. Pads get zeros."""
    check_tensors("grouping", {"idx": idx, "feat": feat, "xyz": xyz}, {"new_xyz": new_xyz})
    grouped = gather_rows(feat.to(torch.promote_types(feat.dtype, torch.float32)), idx)
    return torch.cat([offsets_of(idx, xyz, new_xyz), grouped], -1) if with_xyz else grouped


def offsets_of(idx: Tensor, xyz: Tensor, new_xyz: Tensor | None = None) -> Tensor:
    offsets = gather_rows(xyz, idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return offsets.masked_fill(idx[..., None] < 0, 0)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`grouping`, and its indices, which `knn_query` finds if none are given."""
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("knn_query_and_group: nsample and offset must be given where idx is not, got None")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def interpolation(xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3) -> Tensor:
    """At each of `new_xyz`, the float32 mean of the features of its `k` nearest points, by inverse distance."""
    check_tensors("interpolation", {"feat": feat}, {})
    index, distance = knn_query(k, xyz, offset, new_xyz, new_offset)
    if feat.dim() != 2 or feat.shape[0] != xyz.shape[0]:
        raise ValueError(f"interpolation: feat must have shape [{xyz.shape[0]}, channels], got {list(feat.shape)}")
    nearness = (distance + 1e-8).reciprocal().masked_fill(index < 0, 0)
    weights = nearness / nearness.sum(1, keepdim=True)  # NaN only at pads, which are not read
    dim = math.gcd(feat.shape[1], 256)
    with torch.autocast(feat.device.type, enabled=False):
        v = feat.float().unflatten(1, (feat.shape[1] // dim, dim))
        return edge_sum(weights, v, LiveEdges.from_neighbors(index, xyz.shape[0])).flatten(1)


def _sizes(offset: Tensor) -> Tensor:
    return offset.long().diff(prepend=offset.new_zeros(1))


def _check_offset(operation: str, name: str, offset: Tensor) -> None:
    check_tensors(operation, {name: offset}, {})
    if offset.dim() != 1 or offset.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{operation}: {name} must be int32 or int64 [clouds], got {offset.dtype} {list(offset.shape)}"
        )


def _check_clouds(operation: str, offset: Tensor, new_offset: Tensor) -> None:
    _check_offset(operation, "new_offset", new_offset)
    if new_offset.shape != offset.shape:
        raise ValueError(f"{operation}: new_offset must have offset's {len(offset)} clouds, got {len(new_offset)}")


def _batch_of(operation: str, prefix: str, xyz: Tensor, offset: Tensor) -> Tensor:
    """`offset2batch` without a wait for the device."""
    check_tensors(operation, {f"{prefix}xyz": xyz}, {})
    _check_offset(operation, f"{prefix}offset", offset)
    points = torch.arange(xyz.shape[0], device=xyz.device)
    return torch.bucketize(points, offset.to(xyz.device, torch.int64).contiguous(), right=True)
