"""Which kernels exist, which one a call takes, and how to force one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from sidelong._library import ops

forced = ""  # what operations pass to the library; empty lets it choose

# For each operation, a function of the same arguments that names its kernel.
choosers: dict[Callable[..., Any], Callable[..., str]] = {}


def available_kernels(device: torch.device | str = "cpu") -> list[str]:
    """The kernel families that this build can run on `device`, the fastest first."""
    device = torch.device(device)
    if device.type == "cpu":
        index = -1
    elif device.type == "cuda" and torch.cuda.is_available():
        index = torch.cuda.current_device() if device.index is None else device.index
    else:
        return []
    names: str = ops._available_kernels(index)
    return names.split()


def kernel_for(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """The kernel family that `operation(*args, **kwargs)` takes, forward and backward. Nothing is computed."""
    if operation not in choosers:
        raise ValueError(f"kernel_for: operation must be one such as sidelong.pair_attention, got {operation!r}")
    return choosers[operation](*args, **kwargs)


@contextmanager
def force_kernel(name: str) -> Iterator[None]:
    """Makes calls in all threads take the family `name`, or raise if it cannot run them.

    A backward pass takes the family that was forced during its forward pass.
    """
    global forced
    if not isinstance(name, str):
        raise TypeError(f"force_kernel: name must be a string from available_kernels(), got {name!r}")
    previous, forced = forced, name
    try:
        yield
    finally:
        forced = previous
