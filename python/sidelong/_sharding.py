"""The operations on DTensors: each rank runs the plain call on its own shard. DTensor does all the communication.

PyTorch's `register_sharding` is not used, as its planner may choose to gather the large tensors, and it would need
`torch.distributed.tensor` imported with this package, which takes longer than all the rest.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_like


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def replicate_like(sharded: Any, tensor: Tensor) -> Tensor:
    """The first rank's `tensor`, as a DTensor on every rank."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, sharded.device_mesh)


class Part(NamedTuple):
    """An argument. Its axes line up with the result's from the end, once `lacks` more follow them."""

    name: str
    tensor: Any
    broadcasts: bool = False
    lacks: int = 0


class Split:
    """A call's sharding. Those parts that do not broadcast set it, and the others are brought to it.

    A part that broadcasts along a split axis is replicated there, and its gradient is a partial sum.
    """

    def __init__(self, operation: str, parts: Sequence[Part], whole: Sequence[str]) -> None:
        """`whole` names the last axes, which every rank needs all of."""
        from torch.distributed.tensor.placement_types import _StridedShard

        self.operation, self.parts = operation, parts
        leaders = [part for part in parts if not part.broadcasts and part.tensor is not None]
        self.mesh = next(part.tensor.device_mesh for part in parts if is_sharded(part.tensor))
        self.shape = leaders[0].tensor.shape
        for name, tensor, *_ in parts:
            if tensor is not None and not is_sharded(tensor):
                raise TypeError(f"{operation}: {name} must be a DTensor, as the others are, got a plain tensor")
            if tensor is not None and tensor.device_mesh != self.mesh:
                raise ValueError(f"{operation}: {name} must be on {self.mesh}, got {tensor.device_mesh}")

        self.axes: list[int | None] = [None] * self.mesh.ndim  # what each axis of the mesh splits, from the end
        for name, tensor, *_ in reversed(leaders):
            for i, placement in enumerate(tensor.placements):
                if placement.is_replicate() or placement.is_partial():
                    continue
                in_one_piece = placement.is_shard() and not isinstance(placement, _StridedShard)
                if not in_one_piece or placement.dim - tensor.dim() >= -len(whole):
                    axes = f" along axes other than {' and '.join(whole)}" if whole else ""
                    raise ValueError(
                        f"{operation}: {name} must be split by Shard{axes}, got {placement!r} of {list(tensor.shape)}"
                    )
                self.axes[i] = placement.dim - tensor.dim()

    def local_tensors(self) -> list[Any]:
        return [None if part.tensor is None else self._to_local(part) for part in self.parts]

    def _to_local(self, part: Part) -> Tensor:
        from torch.distributed.tensor import Partial, Replicate, Shard

        name, tensor, broadcasts, lacks = part
        placements: list[Any] = []
        grad_placements: list[Any] = []
        for axis in self.axes:
            own = -1 if axis is None else tensor.dim() + lacks + axis
            has_axis = 0 <= own < tensor.dim()
            if axis is None or (broadcasts and (not has_axis or tensor.shape[own] == 1)):
                placements.append(Replicate())
                grad_placements.append(Replicate() if axis is None else Partial())
            elif has_axis and tensor.dim() + lacks <= len(self.shape) and tensor.shape[own] == self.shape[axis]:
                placements.append(Shard(own))
                grad_placements.append(Shard(own))
            else:  # here, since the shards might agree on some ranks
                raise ValueError(
                    f"{self.operation}: {name} must match {list(self.shape)} along the split axis "
                    f"{len(self.shape) + axis}, got {list(tensor.shape)}"
                )
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=grad_placements)

    def join(self, local: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A result from its shard, in the shard's memory order. Its `shape` is the call's, or the start of that."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Replicate() if axis is None else Shard(len(self.shape) + axis) for axis in self.axes]
        shape, steps = torch.Size(shape or self.shape[: local.dim()]), local.stride()
        strides = [
            math.prod([size for j, size in enumerate(shape) if steps[j] < step or (j > i and steps[j] == step)])
            for i, step in enumerate(steps)
        ]
        return DTensor.from_local(local, self.mesh, placements, shape=shape, stride=tuple(strides))

    def fill(self, out: Tensor | None, result: Tensor) -> Tensor:
        if out is None:
            return result
        if not is_sharded(out):
            raise TypeError(f"{self.operation}: out must be a DTensor, as the others are, got a plain tensor")
        check_like(self.operation, "out", out, result.shape, result.dtype, result.device)
        return out.copy_(result)
