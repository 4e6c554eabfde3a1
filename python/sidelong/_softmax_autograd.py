"""Masked softmax's allocation and autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_like, check_same_device, is_traced, needs_grad
from sidelong._library import call, ops
from sidelong._operators import define_backward, define_forward, takes_operator


class Options(NamedTuple):
    """What every softmax operator takes after its tensors."""

    scale: float
    softcap: float | None
    causal: bool
    left: int | None
    right: int | None
    top_left: bool
    kernel: str


_OPTIONS_SCHEMA = "float scale, float? softcap, bool causal, SymInt? left, SymInt? right, bool top_left, str kernel"


def apply_softmax(
    x: Tensor, mask: Tensor | None, sinks: Tensor | None, true_hides: bool, options: Options, out: Tensor | None = None
) -> Tensor:
    arguments = (x, mask, sinks, true_hides, *options)
    traced = is_traced(x, mask, sinks, out)
    if not traced and not needs_grad(x, mask, sinks, out):
        result = _new_like(x) if out is None else out
        call(ops._softmax_into.default, _by_rows(x), *arguments[1:], result, None)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result

    if out is x and options.softcap is not None and needs_grad(x):
        raise ValueError("softmax: out must not be x under softcap when x needs a gradient, got x")
    if out is x and not traced:
        base = x if x._base is None else x._base
        if base.is_leaf and base.requires_grad:
            raise ValueError("softmax: out must not be a leaf that needs a gradient, or a view of one, got x")
        return _InPlace.apply(*arguments)
    if out is not None:
        check_like("softmax", "out", out, x.shape, x.dtype, x.device)
    result = (ops._softmax if traced else _Eager.apply)(*arguments)[0]
    return result if out is None else out.copy_(result)


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _by_rows(x: Tensor) -> Tensor:
    """The kernels take any strides, but a transposed tensor is read faster through a copy."""
    return x.contiguous() if x.dim() > 0 and x.stride(-1) > 1 else x


def _new_sink_weights(x: Tensor, sinks: Tensor | None) -> Tensor:
    return x.new_empty(0 if sinks is None else (*x.shape[:-1], 1), dtype=torch.float32)


def _forward(x: Tensor, mask: Tensor | None, sinks: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    out, sink_weights = _new_like(x), _new_sink_weights(x, sinks)
    call(ops._softmax_into.default, _by_rows(x), mask, sinks, *rest, out, None if sinks is None else sink_weights)
    return out, sink_weights


def _trace_forward(x: Tensor, mask: Tensor | None, sinks: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    check_same_device("softmax", {"x": x, "mask": mask, "sinks": sinks})
    return _new_like(x), _new_sink_weights(x, sinks)


def _allocate_gradients(x: Tensor | None, out: Tensor, sink_weights: Tensor, *rest: Any) -> list[Tensor]:
    """Those of x, of the mask at x's shape, and of the sinks for each row; empty where not wanted."""
    *_, wants_x, mask_type, wants_sinks = rest
    return [
        _new_like(out) if wants_x else out.new_empty(0),
        out.new_empty(0 if mask_type is None else out.shape, dtype=mask_type),
        torch.empty_like(sink_weights) if wants_sinks else out.new_empty(0),
    ]


def _backward(x: Tensor | None, out: Tensor, sink_weights: Tensor, grad_out: Tensor, *rest: Any) -> list[Tensor]:
    *options, wants_x, mask_type, wants_sinks = rest
    grads = _allocate_gradients(x, out, sink_weights, *rest)
    wanted = (wants_x, mask_type is not None, wants_sinks)
    outputs = (grad if wants else None for grad, wants in zip(grads, wanted, strict=True))
    weights = sink_weights if wants_sinks else None
    call(ops._softmax_backward_into.default, x, out, weights, _by_rows(grad_out), *options, *outputs)
    return grads


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, mask, sinks, _, *ctx.options = inputs
    ctx.save_for_backward(x if Options(*ctx.options).softcap is not None and x.requires_grad else None, *output)
    ctx.mask = None if mask is None else (mask.shape, mask.dtype)
    ctx.sinks_type = None if sinks is None else sinks.dtype


def _differentiate(ctx: Any, grad_out: Tensor, *_: object) -> tuple[Any, ...]:
    x, out, sink_weights = ctx.saved_tensors
    wants_x, wants_mask, wants_sinks = ctx.needs_input_grad[:3]
    mask_type = None
    if wants_mask:
        mask_type = ctx.mask[1] if ctx.mask[0] == out.shape else torch.float32  # float32 while there is a sum to take
    backward = ops._softmax_backward if takes_operator(grad_out, out) else _backward
    grad_x, grad_mask, grad_sinks = backward(
        x, out, sink_weights, grad_out, *ctx.options, wants_x, mask_type, wants_sinks
    )
    return (
        grad_x if wants_x else None,
        grad_mask.sum_to_size(ctx.mask[0]).to(ctx.mask[1]) if wants_mask else None,
        grad_sinks.sum_to_size(out.shape[-3], 1, 1).flatten().to(ctx.sinks_type) if wants_sinks else None,
        *(None,) * (1 + len(Options._fields)),
    )


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, sinks: Tensor | None, *rest: Any) -> Tensor:
        sink_weights = _new_sink_weights(x, sinks)
        call(ops._softmax_into.default, x, mask, sinks, *rest, x, None if sinks is None else sink_weights)
        ctx.mark_dirty(x)
        _save(ctx, (x, mask, sinks, *rest), (x, sink_weights))
        return x

    backward = staticmethod(_differentiate)


_Eager = define_forward(
    "softmax",
    f"(Tensor x, Tensor? mask, Tensor? sinks, bool true_hides, {_OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _trace_forward,
    _save,
    _differentiate,
)
define_backward(
    "softmax",
    f"(Tensor? x, Tensor out, Tensor sink_weights, Tensor grad_out, {_OPTIONS_SCHEMA}, bool wants_x, "
    "ScalarType? mask_type, bool wants_sinks) -> Tensor[]",
    _backward,
    _allocate_gradients,
)
