"""`sidelong bench edges`."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from unittest.mock import patch

import torch
from torch import Tensor

import sidelong
from sidelong import Edges, reference
from sidelong._cli.bench import edge_graphs
from sidelong._cli.bench.contest import Result, compile_afresh, measure_all, measure_pass
from sidelong._cli.bench.edge_graphs import KINDS, Graph
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.report import Report
from sidelong._cli.bench.streaming import Function, copy_ms, run_pass
from sidelong._cli.measure import call_ms
from sidelong.compat import pointops

PEERS = ["pyg", "eager", "compile"]
HEADS, DIM = 8, 16
EDGES = {"cuda": 10_000_000, "cpu": 200_000}
# These bound the memory that the benchmark needs beyond that of the work it times.
REFERENCE_EDGES = (
    1 << 16
)  # the float64 reference holds about this many at a time, or one for each point if that is more
LARGEST_COPY = 1 << 28  # in bytes. Three sets of it outgrow the caches, so a longer copy's time is in proportion


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, KINDS, PEERS)
    edge_graphs.add_inputs(parser)
    work_help = "edge_attention (the default), or the relation and fusion steps of pointops"
    parser.add_argument("--work", choices=["attention", "pointops"], default="attention", help=work_help)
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


def import_pyg() -> ModuleType:
    """PyG 2.8 scripts two of its pooling classes as it loads, and PyTorch 2.16 has no TorchScript."""
    with patch.object(torch.jit, "script", lambda x: x, create=True):
        return import_module("torch_geometric")


def _scatter(terms: Tensor, target: Tensor, points: int) -> Tensor:
    return terms.new_zeros(points, *terms.shape[1:]).index_add_(0, target, terms)


def _softmax(logits: Tensor, target: Tensor, points: int) -> Tensor:
    largest = logits.new_full((points, logits.shape[1]), -torch.inf)
    largest.scatter_reduce_(0, target[:, None].expand_as(logits), logits.detach(), "amax")
    weights = (logits - largest.index_select(0, target)).exp()
    return weights / _scatter(weights, target, points).index_select(0, target)


def make_contenders(work: str, edges: Edges, points: int) -> dict[str, Callable[[], Function]]:
    target, source = edges.target, edges.source

    def gathering(softmax: Function, scatter: Function) -> Function:
        def attend(q: Tensor, k: Tensor, v: Tensor, weight: Tensor | None = None) -> Tensor:
            terms = q.index_select(0, target) * k.index_select(0, source)
            weights = softmax(terms.sum(-1) * DIM**-0.5, target, points) if weight is None else (terms * weight).sum(-1)
            return scatter(weights[..., None] * v.index_select(0, source), target, points)

        return attend

    def pyg() -> Function:
        utils = import_pyg().utils
        return gathering(
            lambda x, index, count: utils.softmax(x, index, num_nodes=count),
            lambda x, index, count: utils.scatter(x, index, dim_size=count),
        )

    def steps(q: Tensor, k: Tensor, v: Tensor, weight: Tensor) -> Tensor:
        weights = pointops.attention_relation_step(q, k, weight, target, source)
        return pointops.attention_fusion_step(weights, v, target, source)

    return {
        "sidelong": lambda: steps if work == "pointops" else partial(sidelong.edge_attention, edges=edges),
        "pyg": pyg,
        "eager": lambda: gathering(_softmax, _scatter),
        "compile": lambda: compile_afresh(gathering(_softmax, _scatter)),
    }


def exact_results(edges: Edges, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    """The output and the gradients, computed by the reference in float64, for one head and some targets at a time."""

    def attend(piece: Edges, q: Tensor, k: Tensor, v: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None:
            return reference.edge_attention(q, k, v, piece)
        return reference.edge_sum(reference.edge_dot(q, k, piece, weight), v, piece)

    # No target's edges are split between pieces, so the pieces' outputs and gradients add up to the whole graph's.
    count = -(-len(edges.target) // max(len(grad), REFERENCE_EDGES))
    masks = (edges.target % count == piece for piece in range(count))
    pieces = [Edges(edges.target[mask], edges.source[mask], len(grad), len(grad)) for mask in masks]

    results = [torch.zeros_like(x, dtype=torch.float32) for x in (grad, *inputs)]
    for head in range(HEADS):
        *parts, part_grad = (_of_head(x, head).double() for x in (*inputs, grad))
        sums = [torch.zeros_like(x) for x in (part_grad, *parts)]
        for piece in pieces:
            for total, term in zip(sums, run_pass(partial(attend, piece), parts, [part_grad]), strict=True):
                total += term
        for result, total in zip(results, sums, strict=True):
            _of_head(result, head).add_(total)
    return results


def _of_head(x: Tensor, head: int) -> Tensor:
    """All heads share pointops' weight."""
    return x[:, head : head + 1] if x.dim() == 3 else x


def floors_ms(graph: Graph, settings: Settings) -> dict[str, float]:
    """The forward pass moves four tensors of features and the backward pass seven, and each reads the indices."""

    def floor(tensors: int) -> float:
        moved = tensors * graph.points * HEADS * DIM * settings.dtype.itemsize + 4 * len(graph.target)
        timed = min(moved, LARGEST_COPY)
        return copy_ms(timed, settings) * moved / timed

    forward = floor(4)
    return {"forward": forward, "both": forward + floor(7)}


def compare(graph: Graph, work: str, settings: Settings) -> Result:
    device, points = settings.device, graph.points
    floors = floors_ms(graph, settings)  # first, while nothing else takes memory
    sort = partial(Edges, graph.target.to(device), graph.source.to(device), points, points)
    edges = sort()
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(points, HEADS, DIM, dtype=settings.dtype, device=device) for _ in range(4))
    if work == "pointops":
        inputs.append(torch.randn(DIM, dtype=settings.dtype, device=device))
    exact = exact_results(edges, inputs, grad)
    contenders = make_contenders(work, edges, points)

    def measure(name: str, which: str) -> Result:
        train = which == "both"
        work = partial(run_pass, contenders[name](), inputs, [grad] if train else None)
        return measure_pass(work, exact if train else exact[:1], floors[which], settings.repeats)

    return {
        "name": graph.name if work == "attention" else f"{graph.name}, {work}",
        "points": points,
        "edges": len(graph.target),
        "largest_degree": int(graph.target.bincount().max()),
        "sort_ms": call_ms(sort, device, settings.repeats),
        "kernel": edge_kernel(grad),
        "floor_ms": floors,
        "contenders": measure_all(measure, settings.peers),
    }
