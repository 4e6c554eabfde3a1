"""Trains the attention layers of Point Transformer V1 and V2 to find a point cloud's surface normals.

V1 is from Zhao et al., "Point Transformer" (ICCV 2021), and V2 from Wu et al., "Point Transformer V2: Grouped Vector
Attention and Partition-based Pooling" (NeurIPS 2022). Both weigh `v[source] + position encoding` by a softmax over
each point's neighbours, with one weight for several channels. That step is `sidelong.edge_softmax_sum`.
"""

import argparse
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from training import add_flags, fit

import sidelong
from sidelong._cli.arrays import read_positions
from sidelong._cli.failures import explained

NEIGHBORS = 16
WIDTH = 48
SHARED = 8  # channels that have one weight


@dataclass
class Neighborhoods:
    index: Tensor  # [points, NEIGHBORS]
    present: Tensor  # False at the pads of a point with fewer neighbours, where `index` is the point itself
    offsets: Tensor  # [points, NEIGHBORS, 3], in units of the cloud's spacing
    edges: sidelong.Edges


def find_neighborhoods(positions: Tensor, device: str) -> Neighborhoods:
    positions = positions.to(device)
    index, distances = sidelong.nearest_neighbors(positions, NEIGHBORS)
    found = distances[index >= 0]
    spacing = max(found.kthvalue(1 + 3 * len(found) // 4).values.item(), 1e-12)
    present = distances <= 3 * spacing
    index = torch.where(present, index, torch.arange(len(index), device=device)[:, None])
    offsets = ((positions[:, None] - positions[index]) / spacing).float()
    return Neighborhoods(index, present, offsets, sidelong.Edges.from_neighbors(index, len(index)))


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class VectorAttention(nn.Module):
    """V1. A weight serves channels that lie WIDTH / SHARED apart, so heads are innermost in memory."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.position = perceptron(3, WIDTH, WIDTH)
        self.relation = perceptron(WIDTH, WIDTH, WIDTH // SHARED)

    def forward(self, x: Tensor, near: Neighborhoods, fused: bool) -> Tensor:
        q, k, v = self.project(x).chunk(3, -1)
        position = self.position(near.offsets)
        logits = self.relation(q[:, None] - k[near.index] + position)
        v, position = v.unflatten(-1, (SHARED, -1)), position.unflatten(-1, (SHARED, -1))
        if fused:
            return sidelong.edge_softmax_sum(logits, v.mT, near.edges, position.mT).mT.flatten(1)
        return (logits.softmax(1)[:, :, None, :] * (v[near.index] + position)).sum(1).flatten(1)


class GroupedVectorAttention(nn.Module):
    """V2. A weight serves adjacent channels, positions also multiply the relation, and pads are masked late."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.multiplier = perceptron(3, WIDTH, WIDTH)
        self.position = perceptron(3, WIDTH, WIDTH)
        self.relation = perceptron(WIDTH, WIDTH, WIDTH // SHARED)

    def forward(self, x: Tensor, near: Neighborhoods, fused: bool) -> Tensor:
        q, k, v = self.project(x).chunk(3, -1)
        position = self.position(near.offsets)
        logits = self.relation(self.multiplier(near.offsets) * (q[:, None] - k[near.index]) + position)
        v, position = v.unflatten(-1, (-1, SHARED)), position.unflatten(-1, (-1, SHARED))
        if fused:
            return sidelong.edge_softmax_sum(logits, v, near.edges, position, keep=near.present).flatten(1)
        weights = logits.softmax(1) * near.present[..., None]
        return (weights[..., None] * (v[near.index] + position)).sum(1).flatten(1)


class NormalFinder(nn.Module):
    """A normal has no sign, so this predicts the squares of its three components."""

    def __init__(self, layer: type[nn.Module]) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(WIDTH))
        self.layers = nn.ModuleList([layer(), layer()])
        self.head = perceptron(WIDTH, WIDTH, 3)

    def forward(self, near: Neighborhoods, fused: bool) -> Tensor:
        x = self.start.expand(len(near.index), -1)
        for layer in self.layers:
            x = x + layer(x, near, fused)
        return self.head(x).softmax(-1)


def make_cloud(points: int = 1500) -> Tensor:
    """A torus, and a few stray points."""
    around, across = 2 * torch.pi * torch.rand(2, points)
    radius = 2 + across.cos()
    return torch.cat(
        [torch.stack([radius * around.cos(), radius * around.sin(), across.sin()], 1), 9 * torch.rand(9, 3)]
    )


@explained()
def main(arguments: list[str] | None = None) -> list[list[float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_flags(parser, read_positions, "positions [points, 3]; further columns are ignored")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    positions = make_cloud() if options.data is None else options.data
    near = find_neighborhoods(positions, options.device)
    centred = (near.offsets - near.offsets.mean(1, keepdim=True)).cpu()
    normals = torch.linalg.eigh(centred.mT @ centred).eigenvectors[..., 0].square().to(options.device)

    histories = []
    for layer in (VectorAttention, GroupedVectorAttention):
        model = NormalFinder(layer).to(options.device)
        print(f"{layer.__name__}, {len(positions):,} points")
        histories.append(fit(model, lambda m, fused: nn.functional.mse_loss(m(near, fused), normals), options.steps))
    return histories


if __name__ == "__main__":
    main()
