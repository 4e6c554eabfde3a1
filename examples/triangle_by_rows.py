"""Trains a triangle attention layer whose pair representation is split by rows over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/triangle_by_rows.py

Each rank projects and attends over its own rows. Only the pair bias, of one value a head, is gathered. With a GPU for
each rank it runs on those, and otherwise on the CPU.
"""

import os

import torch
from torch import Tensor, nn
from torch.distributed import barrier, destroy_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import sidelong

LENGTH, CHANNELS, HEADS, DIM = 48, 32, 4, 16
STEPS = 10


class TriangleAttention(nn.Module):
    """Around the starting node."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Linear(CHANNELS, 4 * HEADS * DIM)
        self.bias = nn.Linear(CHANNELS, HEADS, bias=False)
        self.output = nn.Linear(HEADS * DIM, CHANNELS)

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        q, k, v, gate = (x.unflatten(-1, (HEADS, DIM)).transpose(1, 2) for x in self.features(pair).chunk(4, -1))
        out = sidelong.pair_attention(q, k, v, self.bias(pair).permute(2, 0, 1), mask[:, None, None], gate=gate)
        return self.output(out.transpose(1, 2).flatten(2))


def main() -> None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with torchrun: torchrun --standalone --nproc-per-node 2 {__file__}")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    layer = distribute_module(TriangleAttention(), mesh)  # replicates the weights
    pair = torch.randn(LENGTH, LENGTH, CHANNELS)
    target = pair.mean(1, keepdim=True).expand_as(pair) * LENGTH**0.5  # which only attention along a row can learn
    mask = torch.rand(LENGTH, LENGTH) < 0.9
    pair, target, mask = (distribute_tensor(x, mesh, [Shard(0)]) for x in (pair, target, mask))

    optimizer = torch.optim.Adam(layer.parameters(), lr=0.03)
    for step in range(STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = (layer(pair, mask) - target).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        whole_loss = loss.full_tensor().item()
        if mesh.get_rank() == 0:
            print(f"step {step}: loss {whole_loss:.5f}, with {len(pair.to_local())} of {LENGTH} rows on this rank")
    barrier()  # or a Gloo thread may still be freeing a tensor as Python exits, which aborts the process
    destroy_process_group()


if __name__ == "__main__":
    main()
