"""Benchmarks of operations that memory bounds. Their floor is a plain copy of the bytes that must move."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._cli.bench.contest import Result, check_results, measure_all
from sidelong._cli.bench.flags import Settings
from sidelong._cli.measure import Work, call_ms, peak_bytes, replay_ms

Function = Callable[..., Any]  # of the inputs; returns a tensor or several

# Calls take these many sets of tensors in turn, back to back, so that none finds its data in L2 or leaves its
# writes there untimed.
SETS = 3


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: list[tuple[int, ...]]  # of the inputs
    reference: Function
    contenders: dict[str, Callable[[], Function]]
    forward_bytes: int
    backward_bytes: int
    kernel: str


def as_list(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def run_pass(function: Function, inputs: list[Tensor], grads: list[Tensor] | None) -> list[Tensor]:
    if grads is None:
        return as_list(function(*inputs))
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = as_list(function(*leaves))
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads)]


def rotating_ms(works: Sequence[Work], settings: Settings) -> float:
    if settings.device.type == "cpu":
        return call_ms(lambda: [work() is None for work in works], settings.device, settings.repeats) / len(works)
    return replay_ms(lambda: [work() for work in works], settings.repeats) / len(works)


def copy_ms(moved_bytes: int, settings: Settings) -> float:
    """The faster of PyTorch's copy and of its lightest kernel, into memory that exists."""
    pairs = [torch.randn(2, max(1, moved_bytes // 32), 4, device=settings.device) for _ in range(SETS)]
    copies = [partial(to.copy_, source) for source, to in pairs]
    negations = [partial(torch.neg, source, out=to) for source, to in pairs]
    return min(rotating_ms(copies, settings), rotating_ms(negations, settings))


def compare(workload: Workload, settings: Settings) -> Result:
    device, dtype = settings.device, settings.dtype
    torch.manual_seed(0)
    inputs = [[torch.randn(shape, dtype=dtype, device=device) for shape in workload.shapes] for _ in range(SETS)]
    outputs = as_list(workload.contenders["sidelong"]()(*inputs[0]))
    grads = [[torch.randn_like(y) for y in outputs] for _ in range(SETS)]
    del outputs
    exact = run_pass(workload.reference, [x.double() for x in inputs[0]], [x.double() for x in grads[0]])
    exact = [x.float() for x in exact]
    forward, backward = (copy_ms(size, settings) for size in (workload.forward_bytes, workload.backward_bytes))
    floors = {"forward": forward, "both": forward + backward}

    def measure(name: str, which: str) -> Result:
        function = workload.contenders[name]()
        works = [
            partial(run_pass, function, x, g if which == "both" else None) for x, g in zip(inputs, grads, strict=True)
        ]
        found = works[0]()
        error = check_results(found, exact[: len(found)])
        del found
        ms = rotating_ms(works, settings)
        result = {"error": error, "peak_bytes": peak_bytes(works[0], device), "ms": ms}
        return result | {"over_floor": ms / floors[which]}

    contenders = measure_all(measure, settings.peers)
    sizes = {
        "shapes": workload.shapes,
        "forward_bytes": workload.forward_bytes,
        "backward_bytes": workload.backward_bytes,
    }
    return {"name": workload.name, **sizes, "kernel": workload.kernel, "floor_ms": floors, "contenders": contenders}
