"""For tests that every rank runs together, on gloo. It is a plugin of theirs."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


@pytest.fixture(scope="session")
def mesh():
    dist.init_process_group("gloo")
    yield init_device_mesh("cpu", (dist.get_world_size(),))
    dist.barrier()  # as in examples/triangle_by_rows.py
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def same_numbers_on_every_rank():
    torch.manual_seed(0)


def spread(mesh, tensors, axes):
    """Splits each tensor along its entry in `axes`, and replicates the others."""

    def place(name, x):
        placement = Shard(axes[name]) if name in axes else Replicate()
        return distribute_tensor(x, mesh, [placement], src_data_rank=None) if isinstance(x, torch.Tensor) else x

    return {name: place(name, x) for name, x in tensors.items()}
