"""`sidelong bench neighbors`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import sidelong
from sidelong._cli import arrays
from sidelong._cli.bench.contest import PASSES, Result, check_results, measure_all, measure_call
from sidelong._cli.bench.edge_graphs import NEIGHBORS
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.report import CallReport

KINDS: dict[str, Callable[[int], Tensor]] = {
    "cube": lambda points: torch.rand(points, 3),
    "sphere": lambda points: torch.nn.functional.normalize(torch.randn(points, 3)),
}
POINTS = (100_000, 1_000_000)
PAIRS_AT_ONCE = 1 << 26
MOST_PAIRS = {"cuda": 1e11, "cpu": 1e9}


class SearchReport(CallReport):
    headings = ("search", "peak MB")  # type: ignore[assignment]
    legend = f"It finds {NEIGHBORS} neighbours of every point, and builds its tree. SciPy's memory is not seen."


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, KINDS, ["scipy", "cdist"], only_float32=True)
    what = ".npy files of positions [points, 3 or more], in place of shapes"
    parser.add_argument("--inputs", nargs="+", type=read_cloud, default=[], metavar="FILE", help=what)
    parser.set_defaults(run=run)


def read_cloud(path: str) -> tuple[str, Tensor]:
    return Path(path).stem, arrays.read_positions(path).float()


def run(options: argparse.Namespace) -> None:
    with settings_from(options, "sm80", _kernel) as settings:
        report = SearchReport("neighbors", settings)
        for name, positions in options.inputs:
            report.add(compare(name, positions, settings))
        for kind, size in options.shapes or ([] if options.inputs else [(kind, None) for kind in KINDS]):
            for points in [size] if size else POINTS:
                torch.manual_seed(0)
                report.add(compare(f"{kind}-{points}", KINDS[kind](points), settings))


def _kernel(x: Tensor) -> str:
    return sidelong.kernel_for(sidelong.nearest_neighbors, x.new_empty(0, 3), 1)


def _by_scipy(positions: Tensor, k: int) -> Tensor:
    """Splitting at midpoints builds faster than SciPy's default, and searches as fast."""
    from scipy.spatial import KDTree  # here, since no other command needs it

    array = positions.numpy()
    _, index = KDTree(array, balanced_tree=False).query(array, k, workers=torch.get_num_threads())
    return torch.as_tensor(index).view(-1, k)


def _by_all_pairs(positions: Tensor, k: int) -> Tensor:
    if len(positions) ** 2 > MOST_PAIRS[positions.device.type]:
        raise ValueError("it has too many pairs")
    parts = positions.split(max(1, PAIRS_AT_ONCE // len(positions)))
    return torch.cat([torch.cdist(part, positions).topk(k, largest=False).indices for part in parts])


def compare(name: str, positions: Tensor, settings: Settings) -> Result:
    k, on_device = min(NEIGHBORS, len(positions)), positions.to(settings.device)
    contenders: dict[str, Callable[[], Tensor]] = {
        "sidelong": lambda: sidelong.nearest_neighbors(on_device, k)[0],
        "scipy": partial(_by_scipy, positions, k),
        "cdist": partial(_by_all_pairs, on_device, k),
    }

    def distances(index: Tensor) -> Tensor:
        """They are compared in place of the indices, which ties leave open."""
        return (positions[index.cpu()] - positions[:, None]).norm(dim=-1)

    exact = distances(contenders["scipy"]())

    def measure(name: str, _: str) -> Result:
        error = check_results([distances(contenders[name]())], [exact])
        return {"error": error} | measure_call(contenders[name], settings.device, settings.repeats)

    return {
        "name": name,
        "points": len(positions),
        "kernel": _kernel(on_device),
        "contenders": measure_all(measure, settings.peers, PASSES[:1]),
    }
