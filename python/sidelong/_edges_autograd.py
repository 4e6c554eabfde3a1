"""Allocation and autograd of the operations over edges, which share one pair of operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong._arguments import check_same_device, is_traced, needs_grad
from sidelong._library import call, ops
from sidelong._operators import define_backward, define_forward, takes_operator

OPERATIONS = ("edge_dot", "edge_softmax", "edge_sum", "edge_softmax_sum", "edge_attention")  # as in EdgeOperation
_DOT, _SOFTMAX, _SUM = range(3)


class Inputs(NamedTuple):
    """What both operators take first. The library takes all but the last."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    edge_key: Tensor | None
    edge_value: Tensor | None
    scores: Tensor | None
    weight: Tensor | None
    keep: Tensor | None
    order: Tensor
    summary: Sequence[int]
    operation: int
    scale: float | None
    kernel: str
    num_targets: int | None

    def model(self) -> Tensor:
        """The tensor that sets the output's type and heads."""
        return next(x for x in (self.v, self.q, self.scores) if x is not None)


_DIFFERENTIABLE = 7
_TENSORS = 9
_COUNT = len(Inputs._fields)
_SCHEMA = (
    "Tensor? q, Tensor? k, Tensor? v, Tensor? edge_key, Tensor? edge_value, Tensor? scores, Tensor? weight, "
    "Tensor? keep, Tensor order, SymInt[] summary, int operation, float? scale, str kernel, SymInt? num_targets"
)


def apply_edges(inputs: Inputs) -> Tensor:
    tensors: tuple[Any, ...] = inputs[:_TENSORS]
    if is_traced(*tensors):
        return ops._edge_operation(*inputs)[0]
    if needs_grad(*tensors):
        return _Eager.apply(*inputs)[0]
    out = _new_out(inputs)
    call(ops._edges_into.default, *inputs[:-1], out, None)
    return out


def _has_heads_innermost(x: Tensor) -> bool:
    return x.dim() == 3 and x.stride(1) == 1 and x.stride(2) > 1


def _new_out(inputs: Inputs) -> Tensor:
    model = inputs.model()
    heads = model.shape[1]
    if inputs.operation <= _SOFTMAX:
        return model.new_empty(inputs.summary[0], heads)
    targets = inputs.num_targets if inputs.q is None else inputs.q.shape[0]
    if targets is None:
        targets = model.shape[0]
        if targets < inputs.summary[1]:
            raise ValueError(
                f"{OPERATIONS[inputs.operation]}: edges must have a num_targets when there are more targets than v has "
                f"points, got none for {inputs.summary[1]} targets and {targets} points"
            )
    if _has_heads_innermost(model):
        return model.new_empty(targets, model.shape[2], heads).transpose(1, 2)
    return model.new_empty(targets, heads, model.shape[2])


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs = Inputs(*arguments)
    out = _new_out(inputs)
    return out, out.new_empty((*out.shape[:2], 2) if inputs.operation > _SUM else 0, dtype=torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, statistics = _allocate(*arguments)
    call(ops._edges_into.default, *arguments[:-1], out, statistics if statistics.dim() == 3 else None)
    return out, statistics


def _trace_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    names = (*Inputs._fields[: _TENSORS - 1], "edges")
    check_same_device(OPERATIONS[Inputs(*arguments).operation], dict(zip(names, arguments[:_TENSORS], strict=True)))
    return _allocate(*arguments)


def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    """Of the wanted inputs alone."""
    return [torch.empty_like(x) for x, wanted in zip(arguments, arguments[-1], strict=False) if wanted]


def run_backward(*arguments: Any) -> list[Tensor]:
    """Takes the Inputs, the two outputs, the gradient of the first, and which of the inputs want a gradient."""
    out, statistics, grad_out, wanted = arguments[_COUNT:]
    model = Inputs(*arguments[:_COUNT]).model()
    if grad_out.dim() == 3 and grad_out.stride(2) != 1 and not _has_heads_innermost(model):
        grad_out = grad_out.contiguous()  # it is gathered once for every edge
    grads = _allocate_gradients(*arguments)
    remaining = iter(grads)
    outputs = (grad_out if out is None else out, statistics, grad_out)
    call(
        ops._edges_backward_into.default,
        *arguments[: _COUNT - 1],
        *outputs,
        *(next(remaining) if wants else None for wants in wanted),
    )
    return grads


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    inputs = Inputs(*inputs)
    out, statistics = output
    if inputs.operation == _SOFTMAX:
        inputs = inputs._replace(scores=out)  # the logits are not needed, and this is shaped like them
    needs_out, fused = inputs.operation not in (_DOT, _SUM), inputs.operation > _SUM
    ctx.save_for_backward(*inputs[:_TENSORS], out if needs_out else None, statistics if fused else None)
    ctx.options = inputs[_TENSORS:]
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, *_: object) -> tuple[Any, ...]:
    if grad_out is None:
        return (None,) * _COUNT
    *tensors, out, statistics = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    backward = ops._edge_operation_backward if takes_operator(grad_out, *tensors) else run_backward
    grads = iter(backward(*tensors, *ctx.options, out, statistics, grad_out, wanted))
    return (*(next(grads) if wants else None for wants in wanted), *(None,) * (_COUNT - _DIFFERENTIABLE))


_Eager = define_forward(
    "edge_operation", f"({_SCHEMA}) -> (Tensor, Tensor)", _forward, _trace_forward, _save, _differentiate
)
define_backward(
    "edge_operation",
    f"({_SCHEMA}, Tensor? out, Tensor? statistics, Tensor grad_out, bool[] wanted) -> Tensor[]",
    run_backward,
    _allocate_gradients,
)
