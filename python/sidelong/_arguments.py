"""What every operation does to its arguments before the library checks them."""

from collections.abc import Callable
from functools import wraps
from numbers import Real
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def check_tensors(operation: str, required: dict[str, object], optional: dict[str, object]) -> None:
    for name, value in required.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor, got {type(value).__name__}")
    for name, value in optional.items():
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor or None, got {type(value).__name__}")


def check_same_device(operation: str, tensors: dict[str, Tensor | None]) -> None:
    """For the shape-only form of an operator, which runs in the library's place if any tensor is a meta one."""
    present = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, device in present:
        if device != present[0][1]:
            raise ValueError(f"{operation}: {name} must be on {present[0][1]}, got {device}")


def check_like(
    operation: str, name: str, tensor: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> None:
    """For an `out` that autograd copies into, which the library never sees."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{operation}: {name} must be {dtype} {list(shape)} on {device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def check_number(operation: str, name: str, value: object) -> None:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise TypeError(f"{operation}: {name} must be a number, got {type(value).__name__}")


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives matrix products on this tensor's device, or None if it is off."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether a call must go through its registered operator.

    The compiler, tensor subclasses and the meta device see only that form. Plain tensors skip it, as it costs
    several times as much a call.
    """
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta):
            return True
    return False


def outside_compiler(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, without the second that it takes to import the compiler."""

    @wraps(function)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return run


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # `any` would take twice as long
            if tensor is not None and tensor.requires_grad:
                return True
    return False
