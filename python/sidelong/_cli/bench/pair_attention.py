"""`sidelong bench pair-attention`."""

import argparse
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

import sidelong
from sidelong import reference
from sidelong._cli.bench.contest import Result, attempt, measure_pass
from sidelong._cli.bench.floor import floor_ms
from sidelong._cli.bench.pair_peers import CONTENDERS
from sidelong._cli.bench.pair_shapes import DEFAULTS, LAYERS, Case, Shape, make_case, parse_shape
from sidelong._cli.bench.report import PASSES, Report
from sidelong._cli.options import add_device, choose_device, new_file, positive

REFERENCE_SCORES = 1 << 24  # how many the float64 reference holds at a time


def configure(parser: argparse.ArgumentParser) -> None:
    peers = [name for name in CONTENDERS if name != "sidelong"]
    shapes_help = f"as triangle-384; the layers are {', '.join(LAYERS)} (default: each, at usual lengths)"
    parser.add_argument("--shapes", nargs="+", type=parse_shape, metavar="LAYER[-LENGTH]", help=shapes_help)
    peers_help = f"any of {', '.join(peers)} (default: all)"
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, metavar="PEER", help=peers_help)
    add_device(parser)
    dtype_help = "default: bfloat16 on a GPU, float32 on a CPU"
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help=dtype_help)
    parser.add_argument("--kernel", default="", help="force one of the kernels that `sidelong info` lists")
    parser.add_argument("--repeats", type=positive, help="timed calls (default: 21 on a GPU, 5 on a CPU)")
    parser.add_argument("--json", type=new_file, metavar="FILE", help="also write the results here")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    device = choose_device(options.device)
    on_gpu = device.type == "cuda"
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    repeats = options.repeats or (21 if on_gpu else 5)
    with sidelong.force_kernel(options.kernel):
        probe = torch.empty(1, 1, 1, 8, dtype=dtype, device=device)
        try:
            sidelong.kernel_for(sidelong.pair_attention, probe, probe, probe)
        except ValueError as error:
            raise SystemExit(str(error)) from None
        report = Report("pair-attention", device, dtype, options.json)
        for shape in options.shapes or map(parse_shape, DEFAULTS[device.type]):
            report.add(compare(shape, make_case(shape, dtype, device), options.peers, repeats))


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

    contenders = {
        name: {which: attempt(partial(measure, name, which), excused=name != "sidelong") for which in PASSES}
        for name in ("sidelong", *peers)
    }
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
