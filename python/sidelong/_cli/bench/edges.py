"""`sidelong bench edges`."""

import argparse
from functools import partial

import torch
from torch import Tensor

import sidelong
from sidelong import Edges, reference
from sidelong._cli.bench import edge_graphs
from sidelong._cli.bench.contest import Result, measure_all, measure_pass
from sidelong._cli.bench.edge_graphs import KINDS, Graph
from sidelong._cli.bench.edge_peers import DIM, HEADS, PEERS, Workload, attend, ours
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.report import Report
from sidelong._cli.bench.streaming import copy_ms, run_pass
from sidelong._cli.measure import call_ms

EDGES = {"cuda": 10_000_000, "cpu": 200_000}
# These bound the memory that the benchmark needs beyond that of the work it times.
REFERENCE_EDGES = 1 << 16  # the float64 reference holds about this many at a time, or one for each point if more
LARGEST_COPY = 1 << 28  # in bytes. Three sets of it outgrow the caches, so a longer copy's time is in proportion


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, KINDS, PEERS)
    edge_graphs.add_inputs(parser)
    work_help = "edge_attention (the default), the same with features on the edges, or the two steps of pointops"
    parser.add_argument("--work", choices=["attention", "features", "pointops"], default="attention", help=work_help)
    parser.set_defaults(run=run)


class EdgeReport(Report):
    floor_name = "copy"
    legend = "'both' is forward + backward, and the floor is a copy of the inputs, the results and the indices."

    def add(self, case: Result) -> None:
        super().add(case)
        self.console.print(f"  {case['edges']:,} edges, largest degree {case['largest_degree']:,}")
        self.console.print(f"  building Edges, which the times above leave out: {case['sort_ms']:.3f} ms")


def run(options: argparse.Namespace) -> None:
    with settings_from(options, "sm80", edge_kernel) as settings:
        report = EdgeReport("edges", settings)
        for graph in edge_graphs.chosen(options, EDGES[settings.device.type]):
            report.add(compare(graph, options.work, settings))


def edge_kernel(x: Tensor) -> str:
    none = x.new_empty(0, dtype=torch.int64)
    return sidelong.kernel_for(sidelong.edge_softmax, x.new_empty(0), Edges(none, none))


def exact_results(work: Workload, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    """The output and the gradients, computed by the reference in float64, for one head and some targets at a time."""
    target, source, points = work.edges.target, work.edges.source, work.points
    results = [torch.zeros_like(x, dtype=torch.float32) for x in (grad, *inputs)]
    # No target's edges are split between pieces, so the pieces' outputs and gradients add up to the whole graph's.
    count = -(-len(target) // max(points, REFERENCE_EDGES))
    for piece in range(count):
        chosen = (target % count == piece).nonzero().flatten()
        function = partial(attend, reference, work.kind, Edges(target[chosen], source[chosen], points, points))
        rows = [*[slice(None)] * 4, chosen if work.kind == "features" else slice(None)]  # of each result
        for head in range(HEADS):
            part_grad, *parts = (_of_head(x, head)[at].double() for x, at in zip((grad, *inputs), rows, strict=False))
            for result, at, term in zip(results, rows, run_pass(function, parts, [part_grad]), strict=False):
                _of_head(result, head)[at] += term
    return results


def _of_head(x: Tensor, head: int) -> Tensor:
    """All heads share pointops' weight."""
    return x[:, head : head + 1] if x.dim() == 3 else x


def floors_ms(graph: Graph, kind: str, settings: Settings) -> dict[str, float]:
    """The forward pass moves four tensors of points and the backward pass seven, and each reads the indices."""

    def floor(of_points: int, of_edges: int) -> float:
        rows = of_points * graph.points + (of_edges * len(graph.target) if kind == "features" else 0)
        moved = rows * HEADS * DIM * settings.dtype.itemsize + 4 * len(graph.target)
        timed = min(moved, LARGEST_COPY)
        return copy_ms(timed, settings) * moved / timed

    forward = floor(4, 1)
    return {"forward": forward, "both": forward + floor(7, 2)}


def compare(graph: Graph, kind: str, settings: Settings) -> Result:
    device, points = settings.device, graph.points
    floors = floors_ms(graph, kind, settings)  # first, while nothing else takes memory
    sort = partial(Edges, graph.target.to(device), graph.source.to(device), points, points)
    workload = Workload(kind, sort(), points, settings.dtype)
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(points, HEADS, DIM, dtype=settings.dtype, device=device) for _ in range(4))
    if kind != "attention":
        shape = (len(graph.target), HEADS, DIM) if kind == "features" else (DIM,)
        inputs.append(torch.randn(shape, dtype=settings.dtype, device=device))
    exact = exact_results(workload, inputs, grad)

    def measure(name: str, which: str) -> Result:
        train = which == "both"
        work = partial(run_pass, PEERS.get(name, ours)(workload), inputs, [grad] if train else None)
        return measure_pass(work, exact if train else exact[:1], floors[which], settings.repeats)

    return {
        "name": graph.name if kind == "attention" else f"{graph.name}, {kind}",
        "points": points,
        "edges": len(graph.target),
        "largest_degree": int(graph.target.bincount().max()),
        "sort_ms": call_ms(sort, device, settings.repeats),
        "kernel": edge_kernel(grad),
        "floor_ms": floors,
        "contenders": measure_all(measure, settings.peers),
    }
