"""Which kernels exist, which one a call takes, and how to force one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from sidelong._library import call, ops

forced = ""  # what operations pass to the library; empty lets it choose

# The open `force_kernel` blocks, oldest first. Threads and generators may close them in any order.
_blocks: dict[object, str] = {}
_blocks_lock = threading.RLock()  # the garbage collector may close a generator's block while this thread holds it


class LibraryCall(NamedTuple):
    """A call as the library sees it. `ops._{operation}_kernel(*arguments)` names its kernel family."""

    operation: str
    arguments: tuple[Any, ...]


# For each public operation, a function of the same arguments that checks them and describes the call.
describers: dict[Callable[..., Any], Callable[..., LibraryCall]] = {}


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
    if operation not in describers:
        raise ValueError(f"kernel_for: operation must be one such as sidelong.pair_attention, got {operation!r}")
    described = describers[operation](*args, **kwargs)
    return str(call(getattr(ops, f"_{described.operation}_kernel"), *described.arguments))


@contextmanager
def record_kernels(as_if: int | None = None) -> Iterator[list[str]]:
    """Gives a list that, once the block ends, names every kernel that calls in any thread started during it.

    Args:
        as_if: A compute capability, such as 90 for 9.0. The list then names what such a GPU would start, while the
            calls run on their own device. A forced family applies to that GPU alone.
    """
    if as_if is not None and (type(as_if) is not int or not 80 <= as_if < 1000):
        raise ValueError(f"record_kernels: as_if must be a compute capability from 80 on, such as 90, got {as_if!r}")
    kernels: list[str] = []
    record = ops._open_record(as_if or 0)
    try:
        yield kernels
    finally:
        kernels += ops._close_record(record).splitlines()


@contextmanager
def force_kernel(name: str) -> Iterator[None]:
    """Makes calls in all threads take the family `name`, or raise if it cannot run them.

    A backward pass takes the family that was forced during its forward pass. Where blocks overlap, the newest
    open one holds.
    """
    global forced
    if not isinstance(name, str):
        raise TypeError(f"force_kernel: name must be a string from available_kernels(), got {name!r}")
    block = object()
    with _blocks_lock:
        _blocks[block] = forced = name
    try:
        yield
    finally:
        with _blocks_lock:
            del _blocks[block]
            forced = next(reversed(_blocks.values()), "")
