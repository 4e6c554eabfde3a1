"""A small pair stack that maps what is known of a distance map to all of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sidelong._cli.demo.protein import Example
from sidelong.nn import PairBlock

RunBlock = Callable[..., Tensor]  # of a PairBlock, z and the mask

HEADS = 4
BLOCKS = 2
UNIT = 20.0  # angstroms


class DistanceModel(nn.Module):
    def __init__(self, width: int, run_block: RunBlock) -> None:
        super().__init__()
        self.run_block = run_block
        self.embed = nn.Linear(4, width)
        blocks = (PairBlock(width, heads=HEADS, dim=width // HEADS, expansion=2, dropout=0) for _ in range(BLOCKS))
        self.blocks = nn.ModuleList(blocks)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, example: Example) -> Tensor:
        """Every distance, in angstroms."""
        given, scaled = example.given, example.distances / UNIT
        adjacency = torch.exp(-example.separations / 4)
        features = [given * 2.0, given * scaled, given * torch.exp(-3 * scaled) * 6, adjacency * 6]
        pairs = self.embed(torch.stack(features, -1))[None].float()
        for block in self.blocks:
            pairs = self.run_block(block, pairs, example.real[None])
        halves: Tensor = self.head(pairs[0]).squeeze(-1).float()
        return UNIT * (1 + halves + halves.T)
