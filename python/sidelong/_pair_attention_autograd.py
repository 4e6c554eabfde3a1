"""Pair attention's two passes, on tensors with at most one batch axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._library import call, ops
from sidelong._operators import Gradients, Pass, unwrapped


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pair_bias: Tensor | None
    key_mask: Tensor | None
    gate: Tensor | None


class Options(NamedTuple):
    scale: float | None
    empty_is_mean: bool
    kernel: str


class Form(NamedTuple):
    """What the forward pass returns."""

    return_lse: bool = False
    queries_outside_heads: bool = False  # the output's memory order; otherwise it has q's
    short_stats: bool = False  # one value a query in every type


class Outputs(NamedTuple):
    out: Tensor
    lse: Tensor | None
    stats: Tensor | None


class BackwardInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    pair_bias: Tensor | None
    key_mask: Tensor | None
    gate: Tensor | None
    out: Tensor
    stats: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None


class BackwardOutputs(NamedTuple):
    """Those of the bias and the mask have the library's shapes, and may have broadcast axes still to sum."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    pair_bias: Tensor | None
    key_mask: Tensor | None
    gate: Tensor | None


_forward_into = unwrapped(ops._pair_attention_into)
_backward_into = unwrapped(ops._pair_attention_backward_into)


def allows_tf32(q: Tensor) -> bool:
    """Each of PyTorch's ways to allow it shows in this setting. A CPU ignores it."""
    return q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _allocate(tensors: Inputs, options: Options, form: Form, *, for_backward: bool = True) -> Outputs:
    q = tensors.q
    if form.queries_outside_heads:
        out = q.new_empty(q.transpose(-2, -3).shape).transpose(-2, -3)
    else:
        out = torch.empty_like(q)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if form.return_lse else None
    if not for_backward:
        return Outputs(out, lse, None)
    values = 1 if form.short_stats or (q.is_cuda and q.dtype != torch.float32) else 2
    return Outputs(out, lse, q.new_empty(*q.shape[:-1], values, dtype=torch.float32))


def _launch(outputs: Outputs, tensors: Inputs, options: Options, form: Form) -> None:
    call(_forward_into, *tensors, *options, allows_tf32(tensors.q), outputs.out, outputs.stats, outputs.lse)


def _save(ctx: Any, outputs: Outputs, tensors: Inputs, options: Options, form: Form) -> None:
    ctx.save_for_backward(*tensors, outputs.out, outputs.stats)
    ctx.options = options


def _differentiate(ctx: Any, wanted: list[str], grad_out: Tensor | None, grad_lse: Tensor | None) -> Gradients:
    q, k, v, pair_bias, key_mask, gate, out, stats = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    tensors = BackwardInputs(q, k, v, pair_bias, key_mask, gate, out, stats, grad_out, grad_lse)
    grad_q, grad_k, grad_v, grad_bias, grad_mask, grad_gate = backward(tensors, ctx.options, wanted, False)
    return {
        "q": grad_q,
        "k": grad_k,
        "v": grad_v,
        "pair_bias": None if grad_bias is None else _finish_sum(grad_bias, pair_bias),
        "key_mask": None if grad_mask is None else _finish_sum(grad_mask, key_mask),
        "gate": grad_gate,
    }


def _finish_sum(grad: Tensor, tensor: Tensor) -> Tensor:
    return grad if grad.shape == tensor.shape else grad.sum_to_size(tensor.shape).to(tensor.dtype)


def bias_gradient_shape(q: torch.Size, keys: int, bias: torch.Size) -> tuple[int, ...]:
    planes = (1, 1, 1, 1, 1, *bias)[-len(q) : -2]
    return (*planes, q[-2], keys)


def mask_gradient_shape(q: torch.Size, keys: int) -> tuple[int, ...]:
    return (*q[:-3], 1, 1, keys)


def _allocate_sum(tensor: Tensor, shape: Sequence[int], float32_sums: bool) -> Tensor:
    """A gradient with broadcast axes still to sum is always float32."""
    if not float32_sums and tensor.shape == shape:
        return torch.empty_like(tensor)
    return tensor.new_empty(shape, dtype=torch.float32)


def _allocate_backward(
    tensors: BackwardInputs, options: Options, wanted: list[str], float32_sums: bool
) -> BackwardOutputs:
    q, k, bias, mask = tensors.q, tensors.k, tensors.pair_bias, tensors.key_mask
    grad_bias = grad_mask = None
    if bias is not None and "pair_bias" in wanted:
        grad_bias = _allocate_sum(bias, bias_gradient_shape(q.shape, k.shape[-2], bias.shape), float32_sums)
    if mask is not None and "key_mask" in wanted:
        grad_mask = _allocate_sum(mask, mask_gradient_shape(q.shape, k.shape[-2]), float32_sums)
    return BackwardOutputs(
        torch.empty_like(q) if "q" in wanted else None,
        torch.empty_like(k) if "k" in wanted else None,
        torch.empty_like(tensors.v) if "v" in wanted else None,
        grad_bias,
        grad_mask,
        torch.empty_like(tensors.gate) if tensors.gate is not None and "gate" in wanted else None,
    )


def _launch_backward(grads: BackwardOutputs, tensors: BackwardInputs, options: Options, *_: object) -> None:
    *inputs, out, stats, grad_out, grad_lse = tensors
    settings = (allows_tf32(tensors.q), torch.are_deterministic_algorithms_enabled())
    call(_backward_into, *inputs, *options, *settings, out, stats, grad_out, grad_lse, *grads)


forward = Pass("pair_attention", _allocate, _launch, _save, _differentiate, private="stats")
backward = Pass("pair_attention_backward", _allocate_backward, _launch_backward)
