"""Masked softmax's two passes, and its forms with an `out`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import autocast_addend, check_like, needs_grad
from sidelong._library import call, ops
from sidelong._operators import Gradients, Pass, is_traced, unwrapped


class Inputs(NamedTuple):
    x: Tensor
    mask: Tensor | None
    sinks: Tensor | None


class Options(NamedTuple):
    scale: float
    softcap: float | None
    causal: bool
    left: int | None
    right: int | None
    top_left: bool
    kernel: str


class Outputs(NamedTuple):
    out: Tensor
    sink_weights: Tensor | None


class BackwardInputs(NamedTuple):
    x: Tensor | None  # only under a soft cap
    out: Tensor
    sink_weights: Tensor | None
    grad_out: Tensor


class BackwardOutputs(NamedTuple):
    x: Tensor | None
    mask: Tensor | None  # at x's shape
    sinks: Tensor | None  # for each row


_forward_into = unwrapped(ops._softmax_into)
_backward_into = unwrapped(ops._softmax_backward_into)


def apply_softmax(
    x: Tensor, mask: Tensor | None, sinks: Tensor | None, true_hides: bool, options: Options, out: Tensor | None = None
) -> Tensor:
    tensors = Inputs(x, None if mask is None else autocast_addend(mask, x), sinks)
    if out is None:
        return forward(tensors, true_hides, options)[0]

    traced = is_traced((*tensors, out))
    if not traced and not needs_grad(*tensors, out):
        _launch(Outputs(out, None), tensors, true_hides, options)
        torch.autograd.graph.increment_version(out)
        return out
    if out is x and options.softcap is not None and needs_grad(x):
        raise ValueError("softmax: out must not be x under softcap when x needs a gradient, got x")
    if out is x and not traced:
        base = x if x._base is None else x._base
        if base.is_leaf and base.requires_grad:
            raise ValueError("softmax: out must not be a leaf that needs a gradient, or a view of one, got x")
        return _InPlace.apply(*tensors, (true_hides, options))
    check_like("softmax", "out", out, x.shape, x.dtype, x.device)
    return out.copy_(forward(tensors, true_hides, options)[0])


def softmax_gradient(out: Tensor, grad_out: Tensor, options: Options, overwrite: bool) -> Tensor:
    """The gradient of `x` alone, with no soft cap. With `overwrite` it may be written into `grad_out`."""
    tensors = BackwardInputs(None, out, None, grad_out)
    if overwrite and grad_out.is_contiguous() and not is_traced(tensors) and not needs_grad(*tensors):
        backward.into(BackwardOutputs(grad_out, None, None), tensors, options, ["x"], None)
        return grad_out
    grad_x, _, _ = backward(tensors, options, ["x"], None)
    return grad_x


def _by_rows(x: Tensor) -> Tensor:
    """The kernels take any strides, but a transposed tensor is read faster through a copy."""
    return x if x.is_contiguous() or x.stride(-1) <= 1 else x.contiguous()


def _new_sink_weights(tensors: Inputs) -> Tensor | None:
    return None if tensors.sinks is None else tensors.x.new_empty((*tensors.x.shape[:-1], 1), dtype=torch.float32)


def _allocate(tensors: Inputs, true_hides: bool, options: Options, *, for_backward: bool = True) -> Outputs:
    out = torch.empty_like(tensors.x, memory_format=torch.contiguous_format)
    return Outputs(out, _new_sink_weights(tensors) if for_backward else None)


def _launch(outputs: Outputs, tensors: Inputs, true_hides: bool, options: Options) -> None:
    x, mask, sinks = tensors
    call(_forward_into, _by_rows(x), mask, sinks, true_hides, *options, *outputs)


def _save(ctx: Any, outputs: Outputs, tensors: Inputs, true_hides: bool, options: Options) -> None:
    x, mask, sinks = tensors
    ctx.save_for_backward(x if options.softcap is not None and x.requires_grad else None, *outputs)
    ctx.options = options
    if mask is not None:
        ctx.mask_shape, ctx.mask_type = mask.shape, mask.dtype
    if sinks is not None:
        ctx.sinks_type = sinks.dtype


def _differentiate(ctx: Any, wanted: list[str], grad_out: Tensor | None) -> Gradients:
    if grad_out is None:
        return {}
    x, out, sink_weights = ctx.saved_tensors
    mask_type = None
    if "mask" in wanted:
        mask_type = ctx.mask_type if ctx.mask_shape == out.shape else torch.float32  # while there is a sum to take
    tensors = BackwardInputs(x, out, sink_weights if "sinks" in wanted else None, grad_out)
    grad_x, grad_mask, grad_sinks = backward(tensors, ctx.options, wanted, mask_type)
    if grad_mask is not None:
        grad_mask = grad_mask.sum_to_size(ctx.mask_shape).to(ctx.mask_type)
    if grad_sinks is not None:
        grad_sinks = grad_sinks.sum_to_size(out.shape[-3], 1, 1).flatten().to(ctx.sinks_type)
    return {"x": grad_x, "mask": grad_mask, "sinks": grad_sinks}


def _allocate_backward(
    tensors: BackwardInputs, options: Options, wanted: list[str], mask_type: torch.dtype | None
) -> BackwardOutputs:
    out = tensors.out
    return BackwardOutputs(
        torch.empty_like(out, memory_format=torch.contiguous_format) if "x" in wanted else None,
        out.new_empty(out.shape, dtype=mask_type) if "mask" in wanted else None,
        out.new_empty((*out.shape[:-1], 1), dtype=torch.float32) if "sinks" in wanted else None,
    )


def _launch_backward(grads: BackwardOutputs, tensors: BackwardInputs, options: Options, *_: object) -> None:
    x, out, sink_weights, grad_out = tensors
    call(_backward_into, x, out, sink_weights, _by_rows(grad_out), *options, *grads)


forward = Pass("softmax", _allocate, _launch, _save, _differentiate, private="sink_weights")
backward = Pass("softmax_backward", _allocate_backward, _launch_backward)


class _InPlace(torch.autograd.Function):
    """The eager forward pass with `x` for its output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Tensor | None, sinks: Tensor | None, options: tuple[bool, Options]
    ) -> Tensor:
        tensors = Inputs(x, mask, sinks)
        outputs = Outputs(x, _new_sink_weights(tensors))
        _launch(outputs, tensors, *options)
        ctx.mark_dirty(x)
        _save(ctx, outputs, tensors, *options)
        return x

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return forward.gradients(ctx, [grad_out])
