"""Pair attention's allocation and autograd, on tensors with at most one batch axis."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_same_device, is_traced, needs_grad
from sidelong._library import call, ops
from sidelong._operators import define_backward, define_forward, takes_operator


class Inputs(NamedTuple):
    """The leading arguments of every pair attention operator. The tensors come first."""

    q: Tensor
    k: Tensor
    v: Tensor
    pair_bias: Tensor | None
    key_mask: Tensor | None
    gate: Tensor | None
    scale: float | None
    empty_is_mean: bool
    kernel: str


_TENSORS: Final = 6
_INPUTS_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? pair_bias, Tensor? key_mask, Tensor? gate, "
    "float? scale, bool empty_is_mean, str kernel"
)
_run_forward = ops._pair_attention_into.default
_run_backward = ops._pair_attention_backward_into.default


def attend(inputs: Inputs, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    tensors = inputs[:_TENSORS]
    if is_traced(*tensors):
        out, _, lse = ops._pair_attention(*inputs, return_lse)
        return out, lse if return_lse else None
    if needs_grad(*tensors):
        return PairAttention.apply(*tensors, inputs[_TENSORS:], return_lse)
    return _forward(inputs, None, return_lse)


def allows_tf32(q: Tensor) -> bool:
    """Each of PyTorch's ways to allow it shows in this setting."""
    return q.dtype == torch.float32 and q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _per_query(q: Tensor, *more: int) -> Tensor:
    return q.new_empty((*q.shape[:-1], *more), dtype=torch.float32)


def _allocate_stats(q: Tensor) -> Tensor:
    return _per_query(q, 1 if q.is_cuda and q.dtype != torch.float32 else 2)


def _forward(inputs: Sequence[Any], stats: Tensor | None, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    q = inputs[0]
    out, lse = torch.empty_like(q), _per_query(q) if return_lse else None
    call(_run_forward, *inputs, allows_tf32(q), out, stats, lse)
    return out, lse


def _allocate_sum(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """For the gradient of a bias or a mask. One with broadcast axes still to sum is kept in float32."""
    if tensor.shape == shape:
        return torch.empty_like(tensor)
    return tensor.new_empty(shape, dtype=torch.float32)


def _finish_sum(grad: Tensor | None, tensor: Tensor) -> Tensor | None:
    if grad is None or grad.shape == tensor.shape:
        return grad
    return torch.empty_like(tensor).copy_(grad.sum_to_size(tensor.shape))


def _backward(inputs: Sequence[Any], results: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    """A gradient, or None, for each tensor. `results` are out, stats, and the gradients of out and lse."""
    q, k, v, pair_bias, key_mask, gate = inputs[:_TENSORS]
    grad_q = torch.empty_like(q) if wanted[0] else None
    grad_k = torch.empty_like(k) if wanted[1] else None
    grad_v = torch.empty_like(v) if wanted[2] else None
    grad_gate = torch.empty_like(gate) if wanted[5] else None
    grad_bias = grad_mask = None
    if wanted[3]:
        planes = (1, 1, 1, 1, 1, *pair_bias.shape)[-q.dim() : -2]
        grad_bias = _allocate_sum(pair_bias, (*planes, q.shape[-2], k.shape[-2]))
    if wanted[4]:
        grad_mask = _allocate_sum(key_mask, (*q.shape[:-3], 1, 1, k.shape[-2]))

    settings = (allows_tf32(q), torch.are_deterministic_algorithms_enabled())
    call(_run_backward, *inputs, *settings, *results, grad_q, grad_k, grad_v, grad_bias, grad_mask, grad_gate)
    return grad_q, grad_k, grad_v, _finish_sum(grad_bias, pair_bias), _finish_sum(grad_mask, key_mask), grad_gate


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Sequence[Tensor | None]:
    *tensors, out, stats = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    inputs, results = (*tensors, *ctx.options), (out, stats, grad_out, grad_lse)
    if not takes_operator(grad_out, out):
        return _backward(inputs, results, ctx.needs_input_grad)
    wanted = list(ctx.needs_input_grad[:_TENSORS])
    grads = iter(ops._pair_attention_backward(*inputs, *results, wanted))
    return [next(grads) if each else None for each in wanted]


class PairAttention(torch.autograd.Function):
    """The eager form. Every argument and output costs a call microseconds, so it has fewer than the operator."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        *tensors, ctx.options, return_lse = arguments
        stats = _allocate_stats(tensors[0])
        out, lse = _forward((*tensors, *ctx.options), stats, return_lse)
        ctx.save_for_backward(*tensors, out, stats)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, grad_out, grad_lse), None, None)


def _operator_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the stats and the log-sum-exp, which is empty unless the last argument asks for it."""
    *inputs, return_lse = arguments
    stats = _allocate_stats(inputs[0])
    out, lse = _forward(inputs, stats, return_lse)
    return out, stats, out.new_empty(0) if lse is None else lse


def _trace_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_same_device("pair_attention", dict(zip(Inputs._fields, (q, *rest)[:_TENSORS], strict=False)))
    return torch.empty_like(q), _allocate_stats(q), _per_query(q) if rest[-1] else q.new_empty(0)


def _operator_backward(*arguments: Any) -> list[Tensor]:
    count = len(Inputs._fields)
    return [grad for grad in _backward(arguments[:count], arguments[count:-1], arguments[-1]) if grad is not None]


def _trace_backward(*arguments: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x, wanted in zip(arguments[:_TENSORS], arguments[-1], strict=True) if wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out, stats, lse = output
    ctx.save_for_backward(*inputs[:_TENSORS], out, stats)
    *ctx.options, ctx.return_lse = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*((stats,) if ctx.return_lse else (stats, lse)))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: object, grad_lse: Tensor | None) -> tuple[Any, ...]:
    return (*_gradients(ctx, grad_out, grad_lse if ctx.return_lse else None), None, None, None, None)


define_forward(
    "pair_attention",
    f"({_INPUTS_SCHEMA}, bool return_lse) -> (Tensor, Tensor, Tensor)",
    _operator_forward,
    _trace_forward,
    _save,
    _differentiate,
)
define_backward(
    "pair_attention",
    f"({_INPUTS_SCHEMA}, Tensor out, Tensor stats, Tensor grad, Tensor? grad_lse, bool[] wanted) -> Tensor[]",
    _operator_backward,
    _trace_backward,
)
