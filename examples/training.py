"""The flags and the training loop of the examples over edges."""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import sidelong
from sidelong._cli.options import positive


def add_flags(parser: argparse.ArgumentParser, read: Callable[[str], Tensor], contents: str) -> None:
    """`read` makes the option `data` from a path."""
    path_help = f"a .npy file of {contents} (default: a generated one)"
    parser.add_argument("data", nargs="?", type=read, metavar="path", help=path_help)
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--device", type=usable_device, default="cuda" if sidelong.available_kernels("cuda") else "cpu")


def usable_device(name: str) -> str:
    devices = ["cpu", "cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    usable = [device for device in devices if sidelong.available_kernels(device)]
    if name not in usable:
        raise argparse.ArgumentTypeError(
            f"must be one that sidelong has kernels for ({', '.join(usable)}), got {name!r}"
        )
    return name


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
