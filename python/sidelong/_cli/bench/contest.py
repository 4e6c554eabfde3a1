"""Checks a contender, then measures it. A result is a dictionary, ready for JSON."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._cli.failures import first_line, is_out_of_memory
from sidelong._cli.measure import call_ms, peak_bytes, replay_ms

Result = dict[str, Any]

PASSES = ("forward", "both")

# The relative L2 error above which a contender is not timed. Rounding stays several times under it.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
VANISHING = 1e-9  # a gradient below this share of the output is the float64 reference's rounding

# Where the number of timed calls is fitted to their length: how long they should take together, and its limits.
FITTED_MS, FEWEST_CALLS, MOST_CALLS = 100, 5, 101


class WrongResultError(Exception):
    pass


def compile_afresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """For fixed shapes, as if nothing had been compiled before."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def check_results(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Returns the largest relative L2 error.

    A gradient that vanishes, as that of the scores does with one key, is measured against the output, which is first.
    """
    norms = [y.norm() for y in exact]
    sizes = [(norm if norm > VANISHING * norms[0] else norms[0]).clamp(min=1e-3) for norm in norms]
    errors = [(x.to(y.dtype) - y).norm() / size for x, y, size in zip(found, exact, sizes, strict=True)]
    error = torch.stack(errors).max().item()
    dtype = found[0].dtype
    if dtype == torch.float32 and found[0].is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.bfloat16  # so that cuEquivariance, which is then 1.5% off, is timed
    if not error <= TOLERANCE[dtype]:
        raise WrongResultError(f"its relative error against the reference is {error:.2g}")
    return error


def measure_pass(
    work: Callable[[], Sequence[Tensor]],
    exact: Sequence[Tensor],
    floor: float,
    repeats: int,
    *,
    select: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple,
    fit_repeats: bool = False,
    checked: Callable[[], Sequence[Tensor]] | None = None,
) -> Result:
    """`work` returns its results, and holds no other tensors. `select` gives the parts to compare with `exact`.

    With `fit_repeats`, a slow contender is timed fewer times, and a quick eager call, which is noisy, more often.
    `checked` is compared in place of `work`, if that draws random numbers.
    """
    found = work()
    device, result_bytes = found[0].device, sum(x.nbytes for x in found)
    error = check_results(select(found if checked is None else checked()), exact)
    del found
    peak = peak_bytes(work, device)
    result = {"error": error, "peak_bytes": peak, "extra_bytes": peak - result_bytes}
    calls = min(max(int(FITTED_MS / call_ms(work, device, 1)), FEWEST_CALLS), MOST_CALLS) if fit_repeats else repeats
    result["ms"] = result["call_ms"] = call_ms(work, device, calls)
    if device.type == "cuda":
        result["ms"] = replay_ms(work, min(calls, repeats))
    return result | {"over_floor": result["ms"] / floor}


def measure_call(work: Callable[[], object], device: torch.device, repeats: int) -> Result:
    """For work that has been checked, and that a CUDA graph cannot record for every contender."""
    return {"peak_bytes": peak_bytes(work, device), "ms": call_ms(work, device, repeats)}


def measure_all(measure: Callable[[str, str], Result], peers: Sequence[str], passes: Sequence[str] = PASSES) -> Result:
    """`measure(contender, pass)` for sidelong and each peer, by contender and then by pass."""
    gc.collect()  # compiled functions hold the last case's tensors in cycles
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
        return {"skipped": "out of memory" if is_out_of_memory(error) else first_line(error)}
