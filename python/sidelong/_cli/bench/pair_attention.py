"""`sidelong bench pair-attention`."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor
from torch.utils import deterministic

import sidelong
from sidelong import reference
from sidelong._cli.bench.contest import PASSES, Result, measure_all, measure_pass
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.floor import floor_ms
from sidelong._cli.bench.pair_peers import CONTENDERS
from sidelong._cli.bench.pair_shapes import DEFAULTS, LAYERS, VARIANTS, Case, make_case, make_shape
from sidelong._cli.bench.report import Report

REFERENCE_SCORES = 1 << 24  # how many the float64 reference holds at a time


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, LAYERS, (name for name in CONTENDERS if name != "sidelong"), variants=VARIANTS)
    parser.add_argument("--tf32", action="store_true", help="allow TF32 to all contenders, in float32 on a GPU")
    parser.add_argument("--forward-only", action="store_true", help="leave the backward pass out")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with settings_from(options, "sm80", lambda x: sidelong.kernel_for(sidelong.pair_attention, x, x, x)) as settings:
        report = Report("pair-attention", settings)
        if options.tf32:
            if settings.dtype != torch.float32 or settings.device.type != "cuda":
                raise SystemExit("--tf32 needs --dtype float32 and a GPU")
            torch.set_float32_matmul_precision("high")
        passes = PASSES[:1] if options.forward_only else PASSES
        fit_repeats = options.repeats is None and settings.device.type == "cuda"
        for kind, length in options.shapes or DEFAULTS[settings.device.type]:
            case = make_case(make_shape(kind, length), settings.dtype, settings.device)
            result = compare(case, settings, passes, fit_repeats)
            report.add(result | {"name": f"{result['name']}, TF32"} if options.tf32 else result)


def compare(case: Case, settings: Settings, passes: Sequence[str], fit_repeats: bool) -> Result:
    exact = exact_results(case, train="both" in passes)
    forward, backward = (floor_ms(cost, case.q.device) for cost in case.shape.costs(case.q.dtype))
    floors = {"forward": forward, "both": forward + backward}

    def measure(name: str, which: str) -> Result:
        train = which == "both"
        contender = CONTENDERS[name](case, train)
        with repeatable() if name == "sidelong" and "repeatable" in case.shape.variants else nullcontext():
            return measure_pass(
                contender.work(case, train),
                exact if train else exact[:1],
                floors[which],
                settings.repeats,
                select=partial(contender.checked_parts, case),
                fit_repeats=fit_repeats,
            )

    peers = [name for name in settings.peers if name != "unfused" or case.gate is not None]
    contenders = measure_all(measure, peers, passes)
    kernel = sidelong.kernel_for(sidelong.pair_attention, case.q, case.k, case.v, case.pair_bias, case.key_mask)
    return asdict(case.shape) | {
        "kernel": kernel,
        "q_bytes": case.q.nbytes,
        "floor_ms": floors,
        "contenders": contenders,
    }


@contextmanager
def repeatable() -> Iterator[None]:
    """PyTorch's deterministic mode, without its filling of every new tensor, which is no part of an operation."""
    enabled, filled = torch.are_deterministic_algorithms_enabled(), deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled)
        deterministic.fill_uninitialized_memory = filled  # type: ignore[attr-defined]


def exact_results(case: Case, train: bool) -> list[Tensor]:
    """What `Contender.checked_parts` should be, computed by the reference in float64 a few rows at a time."""
    unpadded = case.shape.unpadded(case.shape.rows)
    inputs = [x[:, :unpadded] for x in (case.q, case.k, case.v, case.gate) if x is not None]
    bias = None if case.pair_bias is None else case.pair_bias.double().requires_grad_(train)
    results = [torch.empty_like(x, dtype=torch.float32) for x in (inputs[0], *(inputs if train else ()))]
    step = max(1, REFERENCE_SCORES // (case.q[:, 0, ..., 0].numel() * case.shape.keys))
    for first in range(0, unpadded, step):
        rows = slice(first, min(first + step, unpadded))
        q, k, v, *gate = leaves = [x[:, rows].double().requires_grad_(train) for x in inputs]
        out = reference.pair_attention(q, k, v, bias, case.key_mask[:, rows], gate=gate[0] if gate else None)
        assert isinstance(out, Tensor)
        if train:
            out.backward(case.grad_out[:, rows].double())
        for result, part in zip(results, (out.detach(), *(x.grad for x in leaves)), strict=False):
            result[:, rows] = part  # type: ignore[assignment]
    return results if bias is None or bias.grad is None else [*results, bias.grad.float()]
