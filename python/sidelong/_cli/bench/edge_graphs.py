"""The graphs of `sidelong bench edges`: generated, or read from a file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sidelong._cli import arrays

NEIGHBORS = 16
MEAN_DEGREE = 10


@dataclass(frozen=True)
class Graph:
    name: str
    target: Tensor
    source: Tensor
    points: int


def _cloud(name: str, positions: Tensor) -> Graph:
    from scipy.spatial import KDTree  # here, since no other command needs it

    count = min(NEIGHBORS, len(positions))
    source = torch.as_tensor(KDTree(positions.numpy()).query(positions.numpy(), count, workers=-1)[1]).flatten()
    return Graph(name, torch.arange(len(positions)).repeat_interleave(count), source, len(positions))


def _random_cloud(name: str, edges: int) -> Graph:
    return _cloud(name, torch.rand(max(1, edges // NEIGHBORS), 3))


def _random_graph(name: str, edges: int, skew: float = 1) -> Graph:
    """With a skew of 5, degrees follow a power law of exponent 2.25 at both ends."""
    points = max(1, edges // MEAN_DEGREE)
    ranks = (torch.rand(2, edges, dtype=torch.float64) ** skew * points).long()
    return Graph(name, torch.randperm(points)[ranks[0]], torch.randperm(points)[ranks[1]], points)


def _one_hub(name: str, edges: int) -> Graph:
    """Half of the edges end at one target."""
    graph = _random_graph(name, edges)
    graph.target[::2] = 0
    return graph


KINDS: dict[str, Callable[[str, int], Graph]] = {
    "cloud": _random_cloud,
    "uniform": _random_graph,
    "power-law": lambda name, edges: _random_graph(name, edges, skew=5),
    "hub": _one_hub,
}


def generate(kind: str, edges: int) -> Graph:
    torch.manual_seed(0)
    return KINDS[kind](f"{kind}-{edges}", edges)


def read(path: str) -> Graph:
    """An axis of two means a graph, except in the positions of two points."""
    array, name = arrays.load(path), Path(path).stem
    if 2 not in array.shape or (array.shape == (2, 3) and array.dtype.kind == "f"):
        return _cloud(name, arrays.positions(array, path))
    source, target = index = arrays.edge_index(array, path)
    return Graph(name, target, source, int(index.max()) + 1)
