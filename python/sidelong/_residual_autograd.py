"""The residual epilogue's two passes. They serve with and without the norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_like, check_same_device, needs_grad
from sidelong._library import call, ops
from sidelong._operators import Gradients, Pass, is_traced, unwrapped

TERMS = ("t0", "t1", "t2", "t3", "t4")
MAX_TERMS = len(TERMS)

# An operator cannot take a list of types, so it takes their positions in this one.
TYPES = (torch.float16, torch.bfloat16, torch.float32)


class Inputs(NamedTuple):
    weight: Tensor | None  # None without the norm
    bias: Tensor | None
    t0: Tensor
    t1: Tensor | None = None
    t2: Tensor | None = None
    t3: Tensor | None = None
    t4: Tensor | None = None


class Options(NamedTuple):
    scales: list[float]
    kernel: str
    total_type: torch.dtype
    normed_type: torch.dtype | None = None
    eps: float = 0.0
    rms: bool = False


class Outputs(NamedTuple):
    total: Tensor
    normed: Tensor | None
    stats: Tensor | None


class BackwardInputs(NamedTuple):
    """Without `grad_normed`, only `grad_total` is read."""

    grad_total: Tensor | None
    grad_normed: Tensor | None
    weight: Tensor | None
    total: Tensor | None
    stats: Tensor | None


class BackwardOptions(NamedTuple):
    """The three lists describe the terms' gradients. The weight and the bias get one if they have a type."""

    scales: list[float]
    are_biases: list[bool]
    types: Sequence[int]
    weight_type: torch.dtype | None
    bias_type: torch.dtype | None
    kernel: str
    eps: float
    rms: bool


class BackwardOutputs(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    t0: Tensor | None = None
    t1: Tensor | None = None
    t2: Tensor | None = None
    t3: Tensor | None = None
    t4: Tensor | None = None


_add_into = unwrapped(ops._residual_add_into)
_norm_into = unwrapped(ops._residual_norm_into)
_add_backward_into = unwrapped(ops._residual_add_backward_into)
_norm_backward_into = unwrapped(ops._residual_norm_backward_into)


def add(terms: list[Tensor], scales: list[float], kernel: str, out: Tensor | None) -> Tensor:
    full, widest, _ = describe(terms)
    given = terms if out is None else [*terms, out]
    if not is_traced(given) and not needs_grad(*given):
        # With no gradient and no norm there is nothing to keep, and the library takes the list as it is.
        total = _new_total(full, widest) if out is None else out
        call(_add_into, terms, scales, kernel, total)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return total
    if out is not None:
        check_like("residual_add", "out", out, full.shape, out.dtype, full.device)
    total, _ = forward(Inputs(None, None, *terms), Options(scales, kernel, widest if out is None else out.dtype))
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
    _, widest, narrowest = describe(terms)
    total, normed = forward(Inputs(weight, bias, *terms), Options(scales, kernel, widest, dtype or narrowest, eps, rms))
    return normed, total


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


def terms_of(tensors: Inputs | BackwardOutputs) -> list[Tensor]:
    return [term for term in (tensors.t0, tensors.t1, tensors.t2, tensors.t3, tensors.t4) if term is not None]


def _new_total(full: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(full, dtype=dtype, memory_format=torch.contiguous_format)


def _allocate(tensors: Inputs, options: Options, *, for_backward: bool = True) -> Outputs:
    total = _new_total(max(terms_of(tensors), key=Tensor.dim), options.total_type)
    if tensors.weight is None:
        return Outputs(total, None, None)
    stats = total.new_empty(*total.shape[:-1], 2, dtype=torch.float32) if for_backward else None
    return Outputs(total, torch.empty_like(total, dtype=options.normed_type), stats)


def _launch(outputs: Outputs, tensors: Inputs, options: Options) -> None:
    addends = (terms_of(tensors), options.scales, options.kernel)
    if tensors.weight is None:
        call(_add_into, *addends, outputs.total)
    else:
        norm = (tensors.weight, tensors.bias, options.eps, options.rms)
        call(_norm_into, *addends, *norm, outputs.normed, outputs.total, outputs.stats)


def _check_devices(tensors: Inputs, options: Options) -> None:
    terms = {f"terms[{i}]": term for i, term in enumerate(terms_of(tensors))}
    operation = "residual_add" if tensors.weight is None else "residual_norm"
    check_same_device(operation, {**terms, "weight": tensors.weight, "bias": tensors.bias})


def _save(ctx: Any, outputs: Outputs, tensors: Inputs, options: Options) -> None:
    ctx.save_for_backward(tensors.weight, None if tensors.weight is None else outputs.total, outputs.stats)
    ctx.options = options
    ctx.bias_type = None if tensors.bias is None else tensors.bias.dtype
    rank = outputs.total.dim()
    # What sets a term's gradient: its scale, whether it is a bias, and its type. Terms of one kind share a gradient.
    kinds = [
        (scale, term.dim() < rank, TYPES.index(term.dtype))
        for term, scale in zip(terms_of(tensors), options.scales, strict=True)
    ]
    ctx.kinds = kinds
    ctx.first_of_kind = [kinds.index(kind) for kind in kinds]
    unchanged = (1.0, False, TYPES.index(options.total_type))
    ctx.takes_grad_total = [kind == unchanged for kind in kinds]


def _differentiate(ctx: Any, wanted: list[str], grad_total: Tensor | None, grad_normed: Tensor | None) -> Gradients:
    if grad_total is None and grad_normed is None:
        return {}
    weight, total, stats = ctx.saved_tensors
    grads: Gradients = {}
    sharers: dict[int, list[str]] = {}  # the names of the terms that get each gradient to compute
    for name, first, takes_grad_total in zip(TERMS, ctx.first_of_kind, ctx.takes_grad_total, strict=False):
        if name in wanted and takes_grad_total and grad_normed is None:
            grads[name] = grad_total
        elif name in wanted:
            sharers.setdefault(first, []).append(name)
    if grad_normed is None and not sharers:
        return grads

    kinds = [ctx.kinds[first] for first in sharers]
    options = BackwardOptions(
        scales=[scale for scale, _, _ in kinds],
        are_biases=[is_bias for _, is_bias, _ in kinds],
        types=[dtype for _, _, dtype in kinds],
        weight_type=weight.dtype if grad_normed is not None and "weight" in wanted else None,
        bias_type=ctx.bias_type if grad_normed is not None and "bias" in wanted else None,
        kernel=ctx.options.kernel,
        eps=ctx.options.eps,
        rms=ctx.options.rms,
    )
    grads["weight"], grads["bias"], *found = backward(
        BackwardInputs(grad_total, grad_normed, weight, total, stats), options
    )
    for names, grad in zip(sharers.values(), found, strict=False):
        for name in names:
            grads[name] = grad
    return grads


def _allocate_backward(tensors: BackwardInputs, options: BackwardOptions) -> BackwardOutputs:
    like = tensors.grad_total if tensors.grad_normed is None else tensors.grad_normed
    assert like is not None
    shape = like.shape
    return BackwardOutputs(
        None if options.weight_type is None else like.new_empty(shape[-1], dtype=options.weight_type),
        None if options.bias_type is None else like.new_empty(shape[-1], dtype=options.bias_type),
        *[
            like.new_empty(shape[-1] if is_bias else shape, dtype=TYPES[dtype])
            for is_bias, dtype in zip(options.are_biases, options.types, strict=True)
        ],
    )


def _launch_backward(grads: BackwardOutputs, tensors: BackwardInputs, options: BackwardOptions) -> None:
    addends = (terms_of(grads), options.scales, options.kernel)
    if tensors.grad_normed is None:
        call(_add_backward_into, tensors.grad_total, *addends)
    else:
        norm = (tensors.weight, options.rms, tensors.total, tensors.stats)
        call(_norm_backward_into, *norm, tensors.grad_normed, tensors.grad_total, *addends, grads.weight, grads.bias)


forward = Pass("residual", _allocate, _launch, _save, _differentiate, private="stats", check_devices=_check_devices)
backward = Pass("residual_backward", _allocate_backward, _launch_backward)
