"""A float32 linear map on Hopper's tensor cores, at float32's precision. It serves a diffusion step: no gradient."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sidelong import _kernels
from sidelong._arguments import has_vector_rows
from sidelong._library import call, ops
from sidelong._operators import Pass, unwrapped


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


class Outputs(NamedTuple):
    out: Tensor


_into = unwrapped(ops._linear_into)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, to which it leaves other types and devices, TF32, and odd numbers of channels."""
    if not (_would_miss_tensor_cores(x) and x.shape[-1] > 0 and x.shape[-1] % 4 == 0):
        return torch.nn.functional.linear(x, weight, bias)
    bias = None if bias is None else bias.detach().contiguous()
    (out,) = forward(Inputs(x.detach().reshape(-1, x.shape[-1]), weight.detach(), bias))
    return out.view(*x.shape[:-1], len(weight))


def _would_miss_tensor_cores(x: Tensor) -> bool:
    is_float32 = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return x.is_cuda and is_float32 and _kernels.forced in ("", "sm90") and _is_hopper(x.device)


@cache
def _is_hopper(device: torch.device) -> bool:
    return "sm90" in _kernels.available_kernels(device)


def _with_aligned_rows(x: Tensor) -> Tensor:
    return x if x.stride(0) > 0 and has_vector_rows(x) else x.clone(memory_format=torch.contiguous_format)


def _allocate(tensors: Inputs) -> Outputs:
    return Outputs(tensors.x.new_empty(tensors.x.shape[0], tensors.weight.shape[0]))


def _launch(outputs: Outputs, tensors: Inputs) -> None:
    call(_into, _with_aligned_rows(tensors.x), _with_aligned_rows(tensors.weight), tensors.bias, outputs.out)


forward = Pass("linear", _allocate, _launch)
