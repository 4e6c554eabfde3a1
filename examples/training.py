"""The flags and the training loop of the examples over edges."""

import argparse
from collections.abc import Callable

import numpy
import torch
from torch import Tensor, nn

import sidelong


def add_flags(parser: argparse.ArgumentParser, contents: str) -> None:
    parser.add_argument("path", nargs="?", help=f"a .npy file of {contents} (default: a generated one)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if sidelong.available_kernels("cuda") else "cpu")


def load_array(parser: argparse.ArgumentParser, path: str) -> numpy.ndarray:
    try:
        array = numpy.asarray(numpy.load(path))
    except (OSError, ValueError, EOFError) as error:
        parser.error(f"path must be a .npy file, got {path!r}: {error}")
    if array.dtype.kind not in "iuf":
        parser.error(f"path must hold one array of numbers, got {array.dtype}")
    return array


def fit(model: nn.Module, find_loss: Callable[[nn.Module, bool], Tensor], steps: int) -> list[float]:
    """`find_loss(model, fused)` takes sidelong's kernels or gathers and sums. Trains on the first, then compares."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    history = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = find_loss(model, True)
        loss.backward()
        optimizer.step()
        history.append(loss.item())
        if step % 20 == 0 or step == steps - 1:
            print(f"  step {step:4}  loss {history[-1]:.4f}")

    def gradients(fused: bool) -> Tensor:
        return nn.utils.parameters_to_vector(torch.autograd.grad(find_loss(model, fused), list(model.parameters())))

    ours, plain = gradients(True), gradients(False)
    difference = ((ours - plain).norm() / plain.norm()).item()
    print(f"  the gradients differ from those of the gather-and-sum form by {difference:.1e}")
    if not difference < 1e-3:
        raise SystemExit("The two forms disagree.")
    return history
