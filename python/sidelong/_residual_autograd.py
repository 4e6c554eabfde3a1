"""The residual epilogue's allocation and autograd. One pair of operators serves with and without the norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_like, check_same_device, is_traced, needs_grad
from sidelong._library import call, ops
from sidelong._operators import define_backward, define_forward, takes_operator

MAX_TERMS = 5

# Operators take the types of gradients as positions in this list.
_TYPES = [torch.float16, torch.bfloat16, torch.float32]


def add(terms: list[Tensor], scales: list[float], kernel: str, out: Tensor | None) -> Tensor:
    traced = is_traced(*terms, out)
    if not traced and not needs_grad(*terms, out):
        total = _new_total(terms) if out is None else out
        call(ops._residual_add_into.default, terms, scales, kernel, total)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return total
    if out is not None:
        check_like("residual_add", "out", out, describe(terms)[0].shape, out.dtype, terms[0].device)
    dtype = None if out is None else out.dtype
    total = (ops._residual if traced else _Eager.apply)(*_pad(terms), None, None, scales, kernel, 0.0, False, dtype)[0]
    return total if out is None else out.copy_(total)


def normalize(
    terms: list[Tensor],
    scales: list[float],
    kernel: str,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    tensors = (*_pad(terms), weight, bias)
    forward = ops._residual if is_traced(*tensors) else _Eager.apply if needs_grad(*tensors) else _forward
    total, normed, _ = forward(*tensors, scales, kernel, eps, rms, dtype)
    return normed, total


def _pad(terms: list[Tensor]) -> list[Tensor | None]:
    return [*terms, *[None] * (MAX_TERMS - len(terms))]


def describe(terms: Sequence[Tensor]) -> tuple[Tensor, torch.dtype, torch.dtype]:
    """A full term, and the widest and the narrowest type among the full terms."""
    full = terms[0]
    widest = narrowest = full.dtype
    for term in terms[1:]:
        if term.dim() > full.dim():
            full, widest, narrowest = term, term.dtype, term.dtype
        elif term.dim() == full.dim() and term.dtype != widest:
            widest = torch.float32
            narrowest = term.dtype if narrowest == torch.float32 else narrowest
    return full, widest, narrowest


def _new_total(terms: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    full, widest, _ = describe(terms)
    return torch.empty_like(full, dtype=dtype or widest, memory_format=torch.contiguous_format)


class _Call(NamedTuple):
    terms: list[Tensor]
    weight: Tensor | None
    bias: Tensor | None
    scales: list[float]
    kernel: str
    eps: float
    rms: bool
    dtype: torch.dtype | None  # of normed, or with no weight, of the total


def _parse(arguments: Sequence[Any]) -> _Call:
    return _Call([term for term in arguments[:MAX_TERMS] if term is not None], *arguments[MAX_TERMS:])


def _allocate_outputs(given: _Call) -> tuple[Tensor, Tensor, Tensor]:
    """The total, normed and the stats. Without a norm, the last two are empty."""
    if given.weight is None:
        total = _new_total(given.terms, given.dtype)
        return total, total.new_empty(0), total.new_empty(0)
    total = _new_total(given.terms)
    normed = torch.empty_like(total, dtype=given.dtype or describe(given.terms)[2])
    return total, normed, total.new_empty((*total.shape[:-1], 2), dtype=torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    terms, weight, bias, scales, kernel, eps, rms, _ = given = _parse(arguments)
    total, normed, stats = _allocate_outputs(given)
    if weight is None:
        call(ops._residual_add_into.default, terms, scales, kernel, total)
    else:
        call(ops._residual_norm_into.default, terms, scales, kernel, weight, bias, eps, rms, normed, total, stats)
    return total, normed, stats


def _trace_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    given = _parse(arguments)
    tensors = {f"terms[{i}]": term for i, term in enumerate(given.terms)}
    check_same_device("residual", {**tensors, "weight": given.weight, "bias": given.bias})
    return _allocate_outputs(given)


def _allocate_gradients(grad_total: Tensor | None, grad_normed: Tensor | None, *rest: Any) -> list[Tensor]:
    """One for each term described, then the weight's and the bias's if they have a type."""
    *_, are_biases, types, weight_type, bias_type = rest
    like = grad_total if grad_normed is None else grad_normed
    assert like is not None
    kinds = [
        *zip(are_biases, types, strict=True),
        *((True, each) for each in (weight_type, bias_type) if each is not None),
    ]
    return [like.new_empty(like.shape[-1:] if is_bias else like.shape, dtype=_TYPES[each]) for is_bias, each in kinds]


def _backward(grad_total: Tensor | None, grad_normed: Tensor | None, *rest: Any) -> list[Tensor]:
    weight, total, stats, rms, kernel, scales, _, _, weight_type, bias_type = rest
    grads = _allocate_gradients(grad_total, grad_normed, *rest)
    terms = grads[: len(scales)]
    if grad_normed is None:
        call(ops._residual_add_backward_into.default, grad_total, terms, scales, kernel)
    else:
        norm = (None if weight_type is None else grads[len(scales)], None if bias_type is None else grads[-1])
        operator = ops._residual_norm_backward_into.default
        call(operator, weight, rms, total, stats, grad_normed, grad_total, terms, scales, kernel, *norm)
    return grads


class _Gradient(NamedTuple):
    """Terms whose gradients are described alike share one tensor."""

    scale: float
    is_bias: bool
    type: int


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    terms, weight, bias, scales, ctx.kernel, _, ctx.rms, _ = _parse(inputs)
    total, _, stats = output
    ctx.save_for_backward(*((None, None, None) if weight is None else (weight, total, stats)))
    ctx.terms = [
        _Gradient(scale, term.dim() < total.dim(), _TYPES.index(term.dtype))
        for term, scale in zip(terms, scales, strict=True)
    ]
    ctx.norm_types = [None if tensor is None else _TYPES.index(tensor.dtype) for tensor in (weight, bias)]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None, _: object) -> tuple[Any, ...]:
    weight, total, stats = ctx.saved_tensors
    if weight is None:
        grad_normed = None
    terms = [term if wanted else None for term, wanted in zip(ctx.terms, ctx.needs_input_grad, strict=False)]
    wanted = ctx.needs_input_grad[MAX_TERMS : MAX_TERMS + 2]
    norm_types = [
        each if wants and grad_normed is not None else None for each, wants in zip(ctx.norm_types, wanted, strict=True)
    ]

    grads: dict[_Gradient | None, Tensor] = {}
    if grad_normed is None and grad_total is not None:
        grads[_Gradient(1.0, False, _TYPES.index(grad_total.dtype))] = grad_total
    missing = [term for term in dict.fromkeys(terms) if term is not None and term not in grads]
    norm: list[Tensor] = []
    if grad_normed is not None or (grad_total is not None and missing):
        described = ([term[field] for term in missing] for field in range(len(_Gradient._fields)))
        backward = ops._residual_backward if takes_operator(grad_total, grad_normed) else _backward
        found = backward(grad_total, grad_normed, weight, total, stats, ctx.rms, ctx.kernel, *described, *norm_types)
        grads.update(zip(missing, found, strict=False))
        norm = found[len(missing) :]
    return (
        *(grads.get(term) for term in terms),
        *(None,) * (MAX_TERMS - len(terms)),
        *(None if each is None else norm.pop(0) for each in norm_types),
        *(None,) * 5,
    )


_Eager = define_forward(
    "residual",
    "(Tensor t0, Tensor? t1, Tensor? t2, Tensor? t3, Tensor? t4, Tensor? weight, Tensor? bias, float[] scales, "
    "str kernel, float eps, bool rms, ScalarType? dtype) -> (Tensor, Tensor, Tensor)",
    _forward,
    _trace_forward,
    _save,
    _differentiate,
)
define_backward(
    "residual",
    "(Tensor? grad_total, Tensor? grad_normed, Tensor? weight, Tensor? total, Tensor? stats, bool rms, str kernel, "
    "float[] scales, bool[] are_biases, int[] types, int? weight_type, int? bias_type) -> Tensor[]",
    _backward,
    _allocate_gradients,
)
