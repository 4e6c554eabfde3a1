"""What every operation does to its arguments before the library checks them."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Real
from typing import NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_DENSE = torch.strided


def check_tensors(operation: str, required: dict[str, object], optional: dict[str, object]) -> None:
    for name, value in required.items():
        if not isinstance(value, Tensor) or value.layout is not _DENSE or value.is_nested:
            refuse_tensor(operation, name, value)
    for name, value in optional.items():
        if value is not None and (not isinstance(value, Tensor) or value.layout is not _DENSE or value.is_nested):
            refuse_tensor(operation, name, value, "a tensor or None")


def are_dense(required: tuple[object, ...], optional: tuple[object, ...]) -> bool:
    """Whether `check_tensors` would pass. It is quicker, as it needs no names."""
    for value in required:
        if not isinstance(value, Tensor) or value.layout is not _DENSE or value.is_nested:
            return False
    for value in optional:
        if value is not None and (not isinstance(value, Tensor) or value.layout is not _DENSE or value.is_nested):
            return False
    return True


def refuse_tensor(operation: str, name: str, value: object, expected: str = "a tensor") -> NoReturn:
    if not isinstance(value, Tensor):
        raise TypeError(f"{operation}: {name} must be {expected}, got {type(value).__name__}")
    kind = "a nested one" if value.is_nested else value.layout
    raise ValueError(f"{operation}: {name} must be a dense tensor, got {kind}")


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


def check_broadcast(operation: str, name: str, own: Sequence[int], shape: Sequence[int], axes: str = "") -> None:
    """For a tensor of shape `own` that the library sees only after its axes are rearranged. `axes` names `shape`."""
    if len(own) > len(shape) or any(a != 1 and a != b for a, b in zip(own[::-1], shape[::-1], strict=False)):
        wanted = f"{axes} = {list(shape)}" if axes else list(shape)
        raise ValueError(f"{operation}: {name} must broadcast to {wanted}, got {list(own)}")


def has_vector_rows(tensor: Tensor) -> bool:
    """Whether each row is dense and starts at a multiple of 16 bytes."""
    *steps, last = tensor.stride()
    return last == 1 and math.gcd(*steps, tensor.data_ptr() // tensor.itemsize) * tensor.itemsize % 16 == 0


def check_number(operation: str, name: str, value: object, expected: str = "a number") -> None:
    if not isinstance(value, (float, int, torch.SymFloat, torch.SymInt, Real)):
        raise TypeError(f"{operation}: {name} must be {expected}, got {type(value).__name__}")


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives matrix products on this tensor's device, or None if it is off."""
    if not torch._C._is_any_autocast_enabled():  # the usual case, and quicker to ask
        return None
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def autocast_addend(addend: Tensor | None, logits: Tensor) -> Tensor | None:
    """A bias or a mask. Autocast mixes the 16-bit types, and float32 holds the one that the logits are not in."""
    if addend is None or autocast_type(logits) is None:
        return addend
    return (
        addend.float() if addend.dtype in (torch.float16, torch.bfloat16) and addend.dtype != logits.dtype else addend
    )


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
