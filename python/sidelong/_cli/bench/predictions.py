"""`sidelong bench models --shapes boltz-256+whole`: a whole prediction, by stage."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch

import sidelong
from sidelong._cli.bench.contest import Result, WrongResultError, measure_all
from sidelong._cli.bench.flags import Settings
from sidelong._cli.bench.model_blocks import own_norms
from sidelong._cli.bench.model_inputs import Complex
from sidelong._cli.bench.report import Report
from sidelong._cli.bench.whole_models import Effort, Prediction, Whole, make_whole
from sidelong._cli.failures import is_out_of_memory
from sidelong._cli.measure import peak_bytes, synchronize
from sidelong.compat import models

VARIANTS = ("whole", "once", "blocksN", "trunkN", "recyclesN", "stepsN", "samplesN", "rowsN")
TOKENS = {"cuda": (256, 768), "cpu": (32,)}
MSA_ROWS = 1024
WARM_UP_STEPS = 4  # enough for a replay


@contextmanager
def running_as(contender: str, model: str, device: torch.device) -> Iterator[Result]:
    """Yields what to note in the contender's results."""
    with ExitStack() as stack:
        if contender == "sidelong":
            models.install(model)
            stack.callback(models.uninstall, model)
        yield stack.enter_context(own_norms(model)) if contender == "shipped" and device.type == "cuda" else {}


def add_prediction(
    report: Report, model: str, size: int | None, variants: Sequence[str], settings: Settings, own_type: bool
) -> None:
    """With `own_type`, a GPU runs the model in the type that its command would."""
    numbers = {name: int(number) for name, number in re.findall("([a-z]+)([0-9]+)", " ".join(variants))}
    rows = numbers.pop("rows", MSA_ROWS)
    effort = Effort(**numbers)
    whole = make_whole(model, effort, settings.device)
    if own_type and settings.device.type == "cuda":
        settings = replace(settings, dtype=whole.dtype)
    for tokens in [size] if size else TOKENS[settings.device.type]:
        case: Result = {"name": "+".join([f"{model}-{tokens}", *variants]), "tokens": tokens, "version": version(model)}
        case |= compare(model, whole, Complex(tokens, rows), effort, settings, warms_up="once" not in variants)
        table = {name: _cells(passes["forward"]) for name, passes in case["contenders"].items()}
        report.record(case, (*whole.stages, "the rest", "total", "peak MB"), table)


def _cells(result: Result) -> list[str]:
    if "ms" not in result:
        return []
    return [f"{x:,.0f}" for x in (*result["stages"].values(), result["ms"], result["peak_bytes"] / 1e6)]


def compare(model: str, whole: Whole, target: Complex, effort: Effort, settings: Settings, warms_up: bool) -> Result:
    device, dtype = settings.device, settings.dtype
    features = {name: x.to(device) for name, x in whole.features(target).items()}
    short = replace(effort, recycles=0, steps=WARM_UP_STEPS)
    distograms = {}

    def measure(name: str, _: str) -> Result:
        def predict(effort: Effort) -> Prediction:
            torch.manual_seed(0)
            with torch.inference_mode(), torch.autocast(device.type, dtype, dtype != torch.float32), _tf32(whole.tf32):
                return whole.predict(dict(features), name != "before" and device.type == "cuda", effort)

        result: Result = {}

        def timed_run() -> None:
            models.calls.clear()
            result.update(_time_stages(whole, lambda: _check(predict(effort)), device))

        torch.cuda.empty_cache()  # what the last contender left could fragment this one's memory
        try:
            with running_as(name, model, device) as notes:
                if warms_up:
                    distograms[name] = predict(short).distogram.cpu()
                result["peak_bytes"] = peak_bytes(timed_run, device)
                if device.type == "cpu":  # where following the memory slows the run
                    timed_run()
        except (MemoryError, RuntimeError) as failure:
            if not is_out_of_memory(failure):
                raise
            return {"skipped": "out of memory"}
        result |= notes
        if name == "sidelong":
            result["calls"] = dict(models.calls)
        elif "sidelong" in distograms:
            ours, theirs = distograms["sidelong"].float(), distograms[name].float()
            result["difference"] = ((ours - theirs).norm() / theirs.norm()).item()
        return result

    q = torch.empty(2, 4, target.tokens, 32, dtype=dtype, device=device)  # rows that share a bias, as in the trunk
    return {
        "autocast": str(dtype).removeprefix("torch."),
        "held_bytes": sum(x.nbytes for x in (*features.values(), *whole.module.state_dict().values())),
        "kernel": sidelong.kernel_for(sidelong.pair_attention, q, q, q),
        "contenders": measure_all(measure, settings.peers, passes=("forward",)),
    }


def _check(prediction: Prediction) -> None:
    if not prediction.coordinates.isfinite().all():
        raise WrongResultError("its coordinates are not finite")


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _time_stages(whole: Whole, predict: Callable[[], None], device: torch.device) -> Result:
    spent = dict.fromkeys((*whole.stages, "total"), 0.0)
    running: set[str] = set()

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if stage in running:  # Boltz's confidence head calls itself for each sample
                return function(*args, **kwargs)
            running.add(stage)
            synchronize(device)
            start = time.perf_counter()
            result = function(*args, **kwargs)
            synchronize(device)
            spent[stage] += 1000 * (time.perf_counter() - start)
            running.remove(stage)
            return result

        return call

    with ExitStack() as stack:
        for stage, (owner, name) in whole.stages.items():
            setattr(owner, name, timed(stage, getattr(owner, name)))
            stack.callback(delattr, owner, name)
        timed("total", predict)()
    total = spent.pop("total")
    return {"ms": total, "stages": {**spent, "rest": total - sum(spent.values())}}
