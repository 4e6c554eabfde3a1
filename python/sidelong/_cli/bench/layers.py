"""`sidelong bench layers`."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import sidelong
from sidelong import nn
from sidelong._cli import eager, eager_layers
from sidelong._cli.bench import layer_peers
from sidelong._cli.bench.contest import PASSES, Result, measure_all, measure_pass
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.floor import Cost, floor_ms
from sidelong._cli.bench.layer_peers import CONTENDERS, Contender, Workload
from sidelong._cli.bench.model_blocks import randomize
from sidelong._cli.bench.report import Report

DIM, BIAS_HEADS, DROPOUT = 32, 16, 0.25
REAL_SHARE, PADDED_SHARE = 0.9, 0.75  # of the tokens; the rest are padding
ELEMENTS_AT_ONCE = 1 << 27  # of the reference's scores, or of its transition's input

KINDS: dict[str, Callable[[int], torch.nn.Module]] = {
    "outgoing": partial(nn.TriangleMultiplication, direction="outgoing"),
    "incoming": partial(nn.TriangleMultiplication, direction="incoming"),
    "starting": lambda width: nn.TriangleAttention(width, "starting", heads=max(1, width // DIM)),
    "ending": lambda width: nn.TriangleAttention(width, "ending", heads=max(1, width // DIM)),
    "transition": nn.Transition,
    "pair-bias": partial(nn.PairBias, heads=BIAS_HEADS),
    "block": lambda width: nn.PairBlock(width, heads=max(1, width // DIM)),
}
VARIANTS = ["widthN", "float", "inplace", "padded"]
TOKENS = {"cuda": (384, 768), "cpu": (256,)}
FUNCTIONS: eager_layers.Functions = {
    nn.TriangleMultiplication: sidelong.triangle_multiplication,
    nn.TriangleAttention: sidelong.triangle_attention,
    nn.Transition: sidelong.transition,
    nn.PairBias: sidelong.pair_bias,
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, KINDS, list(CONTENDERS)[1:], variants=VARIANTS)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with settings_from(options, "sm80", partial(sidelong.kernel_for, sidelong.softmax)) as settings:
        report = Report("layers", settings)
        for name, size in options.shapes or [(kind, None) for kind in KINDS]:
            for tokens in [size] if size else TOKENS[settings.device.type]:
                report.add(compare(name, tokens, settings))


def exact_results(workload: Workload, z: Tensor, grad: Tensor | None) -> list[Tensor]:
    """In float32, by rows where it can be, and with checkpoints, so that it fits where the contenders do."""
    checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)

    def by_rows(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
        rows = max(1, ELEMENTS_AT_ONCE // bias.numel())
        parts = zip(*(x.split(rows, 1) for x in (q, k, v, mask)), strict=True)
        return torch.cat([checkpoint(eager.pair_attention, q, k, v, bias, mask) for q, k, v, mask in parts], 1)

    def transition(z: Tensor, **weights: Any) -> Tensor:
        parts = z.split(max(1, ELEMENTS_AT_ONCE // z[:, 0].numel()), 1)
        return torch.cat([checkpoint(eager_layers.transition, part, **weights) for part in parts], 1)

    attention = partial(eager_layers.attention, core=by_rows)
    plain = eager_layers.PLAIN | {nn.TriangleAttention: attention, nn.Transition: transition}
    contender = layer_peers.eager(workload, {kind: partial(checkpoint, each) for kind, each in plain.items()})
    wide = z.detach().float().requires_grad_()
    with torch.set_grad_enabled(grad is not None):
        out = contender.function(wide)
    leaves = [wide, *contender.parameters]
    return [out.detach(), *(() if grad is None else torch.autograd.grad(out, leaves, grad.float()))]


def layer_costs(layer: Any, z: Tensor, product_size: int) -> dict[str, Cost]:
    """The formula's products, with none made again, and the traffic of the fewest kernels that could do them."""
    tokens, pairs = z.shape[1], z.shape[:-1].numel()
    projections = 2 * pairs * sum(w.numel() for w in layer.parameters() if w.dim() == 2)
    over_tokens = 2 * z.numel() * tokens
    inner = z.numel() * product_size  # one tensor between two kernels
    if isinstance(layer, nn.TriangleMultiplication):
        forward = Cost(0, projections + over_tokens, 3 * z.nbytes + 6 * inner)
        return {"forward": forward, "both": Cost(0, 3 * forward.flops, 8 * z.nbytes + 18 * inner)}
    if isinstance(layer, nn.TriangleAttention):
        scores = over_tokens // 2 // DIM
        forward = Cost(scores, projections + 2 * over_tokens, 3 * z.nbytes + 10 * inner)
        return {"forward": forward, "both": Cost(2 * scores, 3 * projections + 7 * over_tokens, 3 * forward.bytes)}
    passes = (1, 3) if isinstance(layer, nn.PairBias) else (2, 5)  # over z and its gradient
    return {
        "forward": Cost(0, projections, passes[0] * z.nbytes),
        "both": Cost(0, 3 * projections, passes[1] * z.nbytes),
    }


def compare(name: str, tokens: int, settings: Settings) -> Result:
    kind, *variants = name.split("+")
    device, dtype = settings.device, settings.dtype
    width = next((int(each.removeprefix("width")) for each in variants if each.startswith("width")), 128)
    inplace = "inplace" in variants and kind != "pair-bias"
    torch.manual_seed(0)
    real = torch.arange(tokens, device=device)[None] < (PADDED_SHARE if "padded" in variants else REAL_SHARE) * tokens
    length = int(real.sum()) if "padded" in variants and kind != "pair-bias" else None
    workload = Workload(randomize(KINDS[kind](width)).to(device), real, inplace=inplace, length=length)
    z = torch.randn(1, tokens, tokens, width, device=device).to(torch.float32 if "float" in variants else dtype)
    grad = (
        torch.randn(1, BIAS_HEADS, tokens, tokens, device=device).to(dtype)
        if kind == "pair-bias"
        else torch.randn_like(z)
    )
    if length is not None:  # as from a loss that ignores the padding
        grad *= (real[:, :, None] & real[:, None])[..., None]
    costs = [layer_costs(layer, z, dtype.itemsize) for layer in workload.layers]
    floors = {which: sum(floor_ms(each[which], device) for each in costs) for which in PASSES}
    autocast = partial(torch.autocast, device.type, dtype, dtype != torch.float32, cache_enabled=False)

    @cache
    def exact(dropout: float) -> list[Tensor]:
        return exact_results(replace(workload, dropout=dropout), z, None if inplace else grad)

    def make_work(contender: Contender, which: str) -> Callable[[], list[Tensor]]:
        x = z.clone().requires_grad_(which == "both")

        def work() -> list[Tensor]:
            with torch.set_grad_enabled(which == "both"), autocast():
                out = contender.function(x)
            grads = torch.autograd.grad(out, [x, *contender.parameters], grad) if which == "both" else ()
            return [out.detach(), *grads]

        return work

    def measure(name: str, which: str) -> Result:
        """Forward is inference, and so has no dropout."""
        dropout = DROPOUT if which == "both" else 0.0
        contender, checked = CONTENDERS[name](replace(workload, dropout=dropout)), None
        if contender.draws_dropout and dropout:
            checked, dropout = make_work(CONTENDERS[name](workload), which), 0.0
        kept = int(real.sum()) if contender.skips_padding else length

        def compared(results: Sequence[Tensor], rounding: torch.dtype = dtype) -> list[Tensor]:
            """The tolerance is that of the first one's type."""
            return [results[0][:, :kept, :kept].to(rounding), *results[1:]]

        expected = compared(exact(dropout)[: None if which == "both" else 1], torch.float32)
        work = make_work(contender, which)
        result = measure_pass(work, expected, floors[which], settings.repeats, select=compared, checked=checked)
        return result | ({"extra_bytes": result["peak_bytes"]} if inplace and name == "sidelong" else {})

    with autocast():
        kernels = [sidelong.kernel_for(FUNCTIONS[type(each)], z, **each.arguments()) for each in workload.layers]
    return {
        "name": "+".join([f"{kind}-{tokens}", *variants]),
        "tokens": tokens,
        "width": width,
        "z_bytes": z.nbytes,
        "kernel": ", ".join(dict.fromkeys(kernels)),
        "floor_ms": floors,
        "contenders": measure_all(measure, settings.peers, PASSES[:1] if inplace else PASSES),
    }
