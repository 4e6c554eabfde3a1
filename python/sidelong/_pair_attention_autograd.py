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


def attend(inputs: Inputs, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    tensors = inputs[:_TENSORS]
    if is_traced(*tensors):
        out, _, lse = ops._pair_attention(*inputs, return_lse)
    elif needs_grad(*tensors):
        out, _, lse = _Eager.apply(*inputs, return_lse)
    else:
        out, lse = torch.empty_like(inputs.q), _per_query(inputs.q) if return_lse else None
        call(ops._pair_attention_into.default, *inputs, allows_tf32(inputs.q), out, None, lse)
    return out, lse if return_lse else None


def allows_tf32(q: Tensor) -> bool:
    """Each of PyTorch's ways to allow it shows in this setting."""
    return q.dtype == torch.float32 and q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def _per_query(q: Tensor, *more: int) -> Tensor:
    return q.new_empty((*q.shape[:-1], *more), dtype=torch.float32)


def _allocate_outputs(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the stats and the log-sum-exp, which is empty unless the last argument asks for it."""
    return (
        torch.empty_like(q),
        _per_query(q, 1 if q.is_cuda and q.dtype != torch.float32 else 2),
        _per_query(q) if rest[-1] else q.new_empty(0),
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, return_lse = arguments
    out, stats, lse = _allocate_outputs(*arguments)
    call(ops._pair_attention_into.default, *inputs, allows_tf32(inputs[0]), out, stats, lse if return_lse else None)
    return out, stats, lse


def _trace_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    check_same_device("pair_attention", dict(zip(Inputs._fields, arguments[:_TENSORS], strict=False)))
    return _allocate_outputs(*arguments)


def _allocate_sum(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """For the gradient of a bias or a mask. One with broadcast axes still to sum is kept in float32."""
    if tensor.shape == shape:
        return torch.empty_like(tensor)
    return tensor.new_empty(shape, dtype=torch.float32)


def _backward(*arguments: Any) -> list[Tensor]:
    """The wanted gradients. The arguments are the inputs, out, stats, grad_out, grad_lse and `wanted`."""
    *given, wanted = arguments
    q, k, v, pair_bias, key_mask, gate = tensors = given[:_TENSORS]
    grads: list[Tensor | None] = [None] * _TENSORS
    for i, tensor in ((0, q), (1, k), (2, v), (5, gate)):
        if wanted[i]:
            grads[i] = torch.empty_like(tensor)
    if wanted[3]:
        planes = (1, 1, 1, 1, 1, *pair_bias.shape)[-q.dim() : -2]
        grads[3] = _allocate_sum(pair_bias, (*planes, q.shape[-2], k.shape[-2]))
    if wanted[4]:
        grads[4] = _allocate_sum(key_mask, (*q.shape[:-3], 1, 1, k.shape[-2]))

    count = len(Inputs._fields)
    settings = (allows_tf32(q), torch.are_deterministic_algorithms_enabled())
    call(ops._pair_attention_backward_into.default, *given[:count], *settings, *given[count:], *grads)
    return [
        grad if grad.shape == tensor.shape else torch.empty_like(tensor).copy_(grad.sum_to_size(tensor.shape))
        for grad, tensor in zip(grads, tensors, strict=True)
        if grad is not None
    ]


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    return [torch.empty_like(x) for x, wanted in zip(arguments[:_TENSORS], arguments[-1], strict=True) if wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    out, stats, lse = output
    ctx.save_for_backward(*inputs[:_TENSORS], out, stats)
    *ctx.options, ctx.return_lse = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*((stats,) if ctx.return_lse else (stats, lse)))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: object, grad_lse: Tensor | None) -> tuple[Any, ...]:
    *tensors, out, stats = ctx.saved_tensors
    if grad_out is None:
        grad_out = torch.zeros_like(out)
    wanted = list(ctx.needs_input_grad[:_TENSORS])
    backward = ops._pair_attention_backward if takes_operator(grad_out, out) else _backward
    grads = iter(backward(*tensors, *ctx.options, out, stats, grad_out, grad_lse if ctx.return_lse else None, wanted))
    return (*(next(grads) if each else None for each in wanted), None, None, None, None)


_Eager = define_forward(
    "pair_attention",
    f"({_INPUTS_SCHEMA}, bool return_lse) -> (Tensor, Tensor, Tensor)",
    _forward,
    _trace_forward,
    _save,
    _differentiate,
)
define_backward(
    "pair_attention",
    f"({_INPUTS_SCHEMA}, Tensor out, Tensor stats, Tensor grad, Tensor? grad_lse, bool[] wanted) -> Tensor[]",
    _backward,
    _allocate_gradients,
)
