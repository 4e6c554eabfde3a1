"""`sidelong bench pair-attention`."""

import argparse
from dataclasses import asdict

import torch
from torch import Tensor

import sidelong
from sidelong import reference
from sidelong._cli.bench.contest import Result, measure_all, measure_pass
from sidelong._cli.bench.flags import add_flags, settings_from
from sidelong._cli.bench.floor import floor_ms
from sidelong._cli.bench.pair_peers import CONTENDERS
from sidelong._cli.bench.pair_shapes import DEFAULTS, LAYERS, Case, Shape, make_case, make_shape
from sidelong._cli.bench.report import Report

REFERENCE_SCORES = 1 << 24  # how many the float64 reference holds at a time


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, LAYERS, (name for name in CONTENDERS if name != "sidelong"))
    parser.add_argument("--tf32", action="store_true", help="allow TF32 to all contenders, in float32 on a GPU")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with settings_from(options, "sm80", lambda x: sidelong.kernel_for(sidelong.pair_attention, x, x, x)) as settings:
        report = Report("pair-attention", settings)
        if options.tf32:
            if settings.dtype != torch.float32 or settings.device.type != "cuda":
                raise SystemExit("--tf32 needs --dtype float32 and a GPU")
            torch.set_float32_matmul_precision("high")
        for layer, length in options.shapes or DEFAULTS[settings.device.type]:
            shape = make_shape(layer, length)
            case = make_case(shape, settings.dtype, settings.device)
            result = compare(shape, case, settings.peers, settings.repeats)
            report.add(result | {"name": f"{result['name']}, TF32"} if options.tf32 else result)


def compare(shape: Shape, case: Case, peers: list[str], repeats: int) -> Result:
    exact = exact_results(case)
    forward, backward = (floor_ms(cost, case.q.device) for cost in shape.costs(case.q.dtype))
    floors = {"forward": forward, "both": forward + backward}

    def measure(name: str, which: str) -> Result:
        contender = CONTENDERS[name](case)
        train = which == "both"
        q, k, v, grad_out = (contender.swap(x).contiguous().detach() for x in (case.q, case.k, case.v, case.grad_out))
        bias = None if case.pair_bias is None else case.pair_bias.detach()
        leaves = [x.requires_grad_(train) for x in (q, k, v, bias) if x is not None]

        def work() -> list[Tensor]:
            out = contender.attend(q, k, v, bias)
            grads = torch.autograd.grad(out, leaves, grad_out) if train else ()
            return [*map(contender.swap, (out.detach(), *grads[:3])), *grads[3:]]

        return measure_pass(work, exact if train else exact[:1], floors[which], repeats)

    contenders = measure_all(measure, peers)
    kernel = sidelong.kernel_for(sidelong.pair_attention, case.q, case.k, case.v, case.pair_bias, case.key_mask)
    return asdict(shape) | {
        "kernel": kernel,
        "q_bytes": case.q.nbytes,
        "floor_ms": floors,
        "contenders": contenders,
    }


def exact_results(case: Case) -> list[Tensor]:
    """The output and the gradients, computed by the reference in float64 a few rows at a time."""
    bias = None if case.pair_bias is None else case.pair_bias.double().requires_grad_()
    results = [torch.empty_like(x, dtype=torch.float32) for x in (case.q, case.q, case.k, case.v)]
    step = max(1, REFERENCE_SCORES // (case.q[:, 0, ..., 0].numel() * case.k.shape[-2]))
    for first in range(0, case.q.shape[1], step):
        rows = slice(first, first + step)
        q, k, v = (x[:, rows].double().requires_grad_() for x in (case.q, case.k, case.v))
        out = reference.pair_attention(q, k, v, bias, case.key_mask[:, rows])
        assert isinstance(out, Tensor)
        out.backward(case.grad_out[:, rows].double())
        for result, part in zip(results, (out.detach(), q.grad, k.grad, v.grad), strict=True):
            result[:, rows] = part  # type: ignore[assignment]
    return results if bias is None or bias.grad is None else [*results, bias.grad.float()]
