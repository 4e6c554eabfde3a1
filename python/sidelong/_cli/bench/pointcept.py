"""`sidelong bench pointcept`."""

import argparse
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from sidelong._cli.bench.contest import Result, check_results, measure_all, measure_call
from sidelong._cli.bench.edges import edge_kernel
from sidelong._cli.bench.flags import Settings, add_flags, settings_from
from sidelong._cli.bench.neighbors import KINDS, read_cloud
from sidelong._cli.bench.report import CallReport
from sidelong.compat import models, pointops

CLASSES, FEATURES = 20, 6
POINTS = {"cuda": 100_000, "cpu": 10_000}
REPEATS = 5  # a call takes long enough to be steady
# The names in Pointcept's registry, and what its configurations for ScanNet change.
MODELS: dict[str, dict[str, Any]] = {
    "v1": {"type": "PointTransformer-Seg50"},
    "v2": {"type": "PT-v2m2", "grid_sizes": (0.06, 0.15, 0.375, 0.9375)},
}


class StepReport(CallReport):
    legend = "'both' is a training step, and 'before' is the model with its plain PyTorch attention."

    def add(self, case: Result) -> None:
        super().add(case)
        for name, passes in case["contenders"].items():
            if "loss" in (step := passes["both"]):
                self.console.print(f"  {name}: loss {step['loss']:.7f}, gradients off by {step['gradient_error']:.1e}")


def configure(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, MODELS, ["before"], repeats=REPEATS, only_float32=True)
    what = "a .npy file of positions [points, 3 or more] in metres (default: a sphere, of the shape's size)"
    parser.add_argument("--input", type=read_cloud, metavar="FILE", help=what)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if find_spec("pointcept") is None:
        raise SystemExit("bench pointcept needs Pointcept, which is missing: put its clone on PYTHONPATH")
    pointops.install()
    with settings_from(options, "sm80", edge_kernel) as settings, running_on(settings.device):
        report = StepReport("pointcept", settings)
        for version, size in options.shapes or [(version, None) for version in MODELS]:
            torch.manual_seed(0)
            points = size or POINTS[settings.device.type]
            cloud, positions = options.input or (f"sphere-{points}", 3 * KINDS["sphere"](points))
            report.add(compare(f"{version}, {cloud}", make_model(version), positions, settings))


def running_on(device: torch.device) -> AbstractContextManager[object]:
    """V1 makes its offsets with `torch.cuda.IntTensor`, whatever the device."""
    return patch.object(torch.cuda, "IntTensor", partial(torch.tensor, dtype=torch.int32, device=device), create=True)


def make_model(version: str, **options: Any) -> torch.nn.Module:
    config = MODELS[version] | {"in_channels": FEATURES, "num_classes": CLASSES} | options
    return import_module("pointcept.models.builder").MODELS.build(config)


def compare(name: str, model: torch.nn.Module, positions: Tensor, settings: Settings) -> Result:
    device = settings.device
    model, coord = model.to(device), positions.to(device)
    features = torch.cat([coord, torch.rand(len(coord), FEATURES - 3, device=device)], 1)
    batch = {"coord": coord, "feat": features, "offset": torch.tensor([len(coord)], device=device)}
    labels = (coord[:, 2].argsort(stable=True).argsort() * CLASSES) // len(coord)  # layers by height

    def run_pass(which: str) -> list[Tensor]:
        """The logits, the loss, and then the gradients. Both passes normalise by the batch."""
        with torch.set_grad_enabled(which == "both"):
            logits = model(batch)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        grads = torch.autograd.grad(loss, list(model.parameters())) if which == "both" else ()
        return [logits.detach(), loss.detach(), *grads]

    exact = run_pass("both")

    def measure(name: str, which: str) -> Result:
        try:
            if name == "sidelong":
                models.install("pointcept")
            found = run_pass(which)
            result = {"error": check_results(found[:2], exact[:2])}
            if which == "both":
                ours, theirs = (torch.cat([x.flatten() for x in each[2:]]) for each in (found, exact))
                result |= {"loss": found[1].item(), "gradient_error": ((ours - theirs).norm() / theirs.norm()).item()}
            return result | measure_call(partial(run_pass, which), device, settings.repeats)
        finally:
            models.uninstall("pointcept")

    return {
        "name": name,
        "points": len(coord),
        "kernel": edge_kernel(coord),
        "contenders": measure_all(measure, settings.peers),
    }
