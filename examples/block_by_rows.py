"""Trains a Pairformer block whose pair tensor is split by rows over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/block_by_rows.py

Each rank makes, keeps and updates only its own rows. With a GPU for each rank it runs on those, and otherwise on the
CPU.
"""

import os

import torch
from torch.distributed import barrier, destroy_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import sidelong

TOKENS, WIDTH, STEPS = 37, 32, 10


def main() -> None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SystemExit(f"Start this with torchrun: torchrun --standalone --nproc-per-node 2 {__file__}")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    block = distribute_module(sidelong.nn.PairBlock(WIDTH, heads=2, dim=16), mesh)  # replicates the weights

    # Pairs are built from their tokens' features, so that the whole tensor never exists.
    single = torch.randn(TOKENS, WIDTH)
    rows, columns = distribute_tensor(single[:, None], mesh, [Shard(0)]), distribute_tensor(single, mesh)
    z, target = rows + columns, rows * columns

    optimizer = torch.optim.Adam(block.parameters(), lr=0.01)
    for step in range(STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = (block(z) - target).square().sum() / z.numel()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        whole_loss = loss.full_tensor().item()
        if mesh.get_rank() == 0:
            print(f"step {step}: loss {whole_loss:.5f}, with {len(z.to_local())} of {TOKENS} rows on this rank")
    barrier()  # or a Gloo thread may still be freeing a tensor as Python exits, which aborts the process
    destroy_process_group()


if __name__ == "__main__":
    main()
