"""Checks a contender, then measures it. A result is a dictionary, ready for JSON."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._cli.measure import call_ms, peak_bytes, replay_ms

Result = dict[str, Any]

PASSES = ("forward", "both")

# The relative L2 error above which a contender is not timed. Rounding stays several times under it.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class WrongResultError(Exception):
    pass


def compile_afresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """For fixed shapes, as if nothing had been compiled before."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def check_results(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Returns the largest relative L2 error."""
    errors = [(x.to(y.dtype) - y).norm() / y.norm().clamp(min=1e-3) for x, y in zip(found, exact, strict=True)]
    error = torch.stack(errors).max().item()
    dtype = found[0].dtype
    if dtype == torch.float32 and found[0].is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.bfloat16  # so that cuEquivariance, which is then 1.5% off, is timed
    if not error <= TOLERANCE[dtype]:
        raise WrongResultError(f"its relative error against the reference is {error:.2g}")
    return error


def measure_pass(work: Callable[[], Sequence[Tensor]], exact: Sequence[Tensor], floor: float, repeats: int) -> Result:
    """`work` returns tensors to compare with `exact`, and holds no others."""
    found = work()
    device, result_bytes = found[0].device, sum(x.nbytes for x in found)
    error = check_results(found, exact)
    del found
    peak = peak_bytes(work, device)
    result = {"error": error, "peak_bytes": peak, "extra_bytes": peak - result_bytes}
    result["ms"] = result["call_ms"] = call_ms(work, device, repeats)
    if device.type == "cuda":
        result["ms"] = replay_ms(work, repeats)
    return result | {"over_floor": result["ms"] / floor}


def measure_all(measure: Callable[[str, str], Result], peers: Sequence[str], passes: Sequence[str] = PASSES) -> Result:
    """`measure(contender, pass)` for sidelong and each peer, by contender and then by pass."""
    return {
        name: {which: _attempt(partial(measure, name, which), excused=name != "sidelong") for which in passes}
        for name in ("sidelong", *peers)
    }


def _attempt(measure: Callable[[], Result], excused: bool) -> Result:
    """The result, or why there is none. Only a peer's failure is excused."""
    try:
        return measure()
    except Exception as error:
        if not excused:
            raise
        if isinstance(error, ModuleNotFoundError):
            return {"skipped": f"{error.name} is not installed"}
        lines = str(error).strip().splitlines()
        return {"skipped": lines[0][:200] if lines else type(error).__name__}
