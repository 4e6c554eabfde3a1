"""The graphs of `sidelong bench edges` and `graph-layers`: generated, or read from a file."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sidelong import available_kernels, force_kernel, nearest_neighbors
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
    with force_kernel(available_kernels("cpu")[0]):  # the benchmark may have forced one of the GPU's
        source = nearest_neighbors(positions, min(NEIGHBORS, len(positions)))[0]
    return Graph(name, torch.arange(len(source)).repeat_interleave(source.shape[1]), source.flatten(), len(source))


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


def add_inputs(parser: argparse.ArgumentParser) -> None:
    what = ".npy files of positions [points, 3 or more] or of indices [2, edges] or [edges, 2], in place of shapes"
    parser.add_argument("--inputs", nargs="+", type=read, default=[], metavar="FILE", help=what)


def chosen(options: argparse.Namespace, usual_edges: int) -> Iterator[Graph]:
    yield from options.inputs
    for kind, size in options.shapes or ([] if options.inputs else [(kind, None) for kind in KINDS]):
        yield generate(kind, size or usual_edges)
