"""The four extension modules that Megatron-LM and Apex import for their fused softmax."""

from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

import torch
from torch import Tensor

from sidelong._arguments import check_tensors
from sidelong._softmax import make_options
from sidelong._softmax_autograd import apply_softmax, softmax_gradient

Scale = float | Tensor  # Megatron passes a 0-dimensional CPU tensor


def _as_flags(mask: Tensor | None) -> Tensor | None:
    if mask is not None and mask.dtype not in (torch.bool, torch.uint8):
        raise ValueError(f"softmax: mask must be bool or uint8, with 1 hiding a key, got {mask.dtype}")
    return None if mask is None else mask.view(torch.bool)


def _make_module(name: str, *, causal: bool = False, masked: bool = False, overwrite_grad: bool = False) -> ModuleType:
    def forward_with_mask(x: Tensor, mask: Tensor | None, scale: Scale) -> Tensor:
        check_tensors(name, {"x": x}, {"mask": mask})
        return apply_softmax(x, _as_flags(mask), None, True, make_options(float(scale), causal))

    def forward(x: Tensor, scale: Scale) -> Tensor:
        return forward_with_mask(x, None, scale)

    def backward(dy: Tensor, y: Tensor, scale: Scale) -> Tensor:
        check_tensors(name, {"dy": dy, "y": y}, {})
        return softmax_gradient(y, dy, make_options(float(scale), causal), overwrite_grad)

    module = module_from_spec(ModuleSpec(name, None, origin=__name__))
    vars(module).update(forward=forward_with_mask if masked else forward, backward=backward)
    if name == "scaled_masked_softmax_cuda":
        # Megatron fuses only if this divides the batch or the queries.
        vars(module).update(get_batch_per_block=lambda sq, sk, b, heads: 1)
    return module


def _make_modules(overwrite_grad: bool) -> list[ModuleType]:
    return [
        _make_module("scaled_upper_triang_masked_softmax_cuda", causal=True, overwrite_grad=overwrite_grad),
        _make_module("scaled_masked_softmax_cuda", masked=True, overwrite_grad=overwrite_grad),
        _make_module("generic_scaled_masked_softmax_cuda", masked=True, overwrite_grad=overwrite_grad),
        _make_module("scaled_softmax_cuda", overwrite_grad=overwrite_grad),
    ]


(
    scaled_upper_triang_masked_softmax_cuda,
    scaled_masked_softmax_cuda,
    generic_scaled_masked_softmax_cuda,
    scaled_softmax_cuda,
) = _make_modules(overwrite_grad=False)
