"""`sidelong bench softmax`."""

import argparse
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import sidelong
from sidelong import reference
from sidelong._cli.bench.contest import compile_afresh
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.report import StreamingReport
from sidelong._cli.bench.streaming import Function, Workload, compare

KINDS = {"causal": 2048, "padding": 2048, "unmasked": 131072}  # and the usual number of keys
PEERS = ["eager", "compile", "liger", "quack"]
DEFAULTS = {
    "cuda": [
        *(("causal", keys) for keys in (128, 1023, 1024, 2048, 4096, 4097, 16384)),
        *(("padding", keys) for keys in (512, 2048)),
        ("unmasked", 131072),
    ],
    "cpu": [("causal", 128), ("causal", 1024), ("causal", 4096), ("padding", 512), ("unmasked", 131072)],
}
ELEMENTS = {"cuda": 1 << 28, "cpu": 1 << 25}
HEADS = 16  # that share a padding mask
SCALE = 0.125


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, KINDS, PEERS)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    with settings_from(options, "sm80", partial(sidelong.kernel_for, sidelong.softmax)) as settings:
        report = StreamingReport("softmax", settings)
        for kind, keys in options.shapes or DEFAULTS[settings.device.type]:
            report.add(compare(make_workload(kind, keys or KINDS[kind], settings), settings))


def make_workload(kind: str, keys: int, settings: Settings) -> Workload:
    device, elements = settings.device, ELEMENTS[settings.device.type]
    mask = None
    shape: tuple[int, ...] = (max(1, round(elements / keys)), keys)
    if kind == "causal":
        shape = (max(1, round(elements / keys**2)), keys, keys)
    elif kind == "padding":  # as Megatron has it: a byte for each query and key, shared by the heads
        shape = (max(1, round(elements / keys**2 / HEADS)), HEADS, keys, keys)
        lengths = torch.linspace(keys, keys * 3 / 4, shape[0], device=device).view(-1, 1, 1, 1)
        mask = (torch.arange(keys, device=device) < lengths).expand(-1, 1, keys, keys).contiguous()

    def prepare_logits(stored: bool) -> Function:
        """Eager code keeps its causal mask in memory; the compiler does better with one that it can compute."""

        def find_hidden() -> Tensor:
            positions = torch.arange(keys, device=device)
            return positions > positions[:, None]

        if kind == "unmasked":
            return lambda x: x
        if mask is None and not stored:
            return lambda x: (x * SCALE).masked_fill_(find_hidden(), -torch.inf)
        hidden = find_hidden() if mask is None else ~mask
        return lambda x: (x * SCALE).masked_fill_(hidden, -torch.inf)

    def after_masks(softmax: Function, stored: bool = True) -> Function:
        logits = prepare_logits(stored)
        return lambda x: softmax(logits(x).flatten(0, -2)).view(shape)

    def configured(softmax: Function) -> Function:
        return partial(softmax, scale=1.0 if kind == "unmasked" else SCALE, causal=kind == "causal", mask=mask)

    plain = partial(torch.softmax, dim=-1)
    contenders = {
        "sidelong": lambda: configured(sidelong.softmax),
        "eager": lambda: after_masks(plain),
        "compile": lambda: compile_afresh(after_masks(plain, stored=False)),
        "liger": lambda: after_masks(import_module("liger_kernel.transformers.functional").liger_softmax),
        "quack": lambda: after_masks(import_module("quack").softmax),
    }
    size = torch.Size(shape).numel() * settings.dtype.itemsize
    read = size // 2 if kind == "causal" else size
    forward_bytes = read + size + (0 if mask is None else mask.nbytes)
    kernel = sidelong.kernel_for(sidelong.softmax, torch.empty(keys, dtype=settings.dtype, device=device))
    return Workload(
        f"{kind}-{keys}", [shape], configured(reference.softmax), contenders, forward_bytes, 2 * read + size, kernel
    )
