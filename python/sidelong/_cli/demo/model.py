"""A small stack of AlphaFold 2's triangle attention (Jumper et al., 2021, algorithms 13 and 14)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sidelong._cli.demo.protein import Example

Attention = Callable[..., Tensor]

HEADS = 4
BLOCKS = 2
UNIT = 20.0  # angstroms


class TriangleAttention(nn.Module):
    """Pair (i, j) attends to the pairs (i, k), biased by (j, k); or, around the ending node, to the (k, j)."""

    def __init__(self, channels: int, dim: int, ending: bool, attention: Attention) -> None:
        super().__init__()
        self.ending = ending
        self.attention = attention
        self.norm = nn.LayerNorm(channels)
        self.project = nn.Linear(channels, 4 * HEADS * dim)
        self.bias = nn.Linear(channels, HEADS, bias=False)
        self.out = nn.Linear(HEADS * dim, channels)

    def forward(self, pairs: Tensor, real: Tensor) -> Tensor:
        pairs = self.norm(pairs)
        projected, bias = self.project(pairs).unflatten(-1, (4, HEADS, -1)), self.bias(pairs)
        if self.ending:
            projected, bias, real = projected.transpose(0, 1), bias.transpose(0, 1), real.T
        q, k, v, gate = (x.transpose(1, 2) for x in projected.unbind(2))  # views: [rows, heads, length, dim]
        out = self.attention(q, k, v, bias.permute(2, 0, 1), real[:, None, None], gate=gate).transpose(1, 2)
        update: Tensor = self.out((out.transpose(0, 1) if self.ending else out).flatten(2))
        return update


class DistanceModel(nn.Module):
    def __init__(self, channels: int, dim: int, attention: Attention) -> None:
        super().__init__()
        self.embed = nn.Linear(4, channels)
        self.layers = nn.ModuleList(
            TriangleAttention(channels, dim, ending, attention) for _ in range(BLOCKS) for ending in (False, True)
        )
        self.head = nn.Sequential(nn.Linear(channels, channels), nn.ReLU(), nn.Linear(channels, 1))

    def forward(self, example: Example) -> Tensor:
        """Every distance, in angstroms."""
        given, scaled = example.given, example.distances / UNIT
        residues = torch.arange(len(given), device=given.device)
        adjacency = torch.exp(-(residues[:, None] - residues).abs() / 4)
        features = [given * 2.0, given * scaled, given * torch.exp(-3 * scaled) * 6, adjacency * 6]
        pairs = self.embed(torch.stack(features, -1)).float()
        for layer in self.layers:
            pairs = pairs + layer(pairs, example.real)
        halves: Tensor = self.head(pairs).squeeze(-1).float()
        return UNIT * (1 + halves + halves.T)
