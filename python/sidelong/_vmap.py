"""`torch.vmap` of every pass: the mapped axis is folded into one that the library has, for a single call.

A rule gets each tensor with one more axis in front: of `size` elements if it is mapped, and otherwise of 1. A backward
rule must give a gradient for each sample, also of a tensor that the samples share.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sidelong import _edges_autograd as edges
from sidelong import _largest_logit
from sidelong import _pair_attention_autograd as pair
from sidelong import _pair_layers_autograd as layers
from sidelong import _residual_autograd as residual
from sidelong import _softmax_autograd as softmax
from sidelong._arguments import check_broadcast
from sidelong._pair_attention import merge_batch, merge_broadcast_batch


def _for_all(tensor: Any, size: int) -> Any:
    """A tensor, or None, with a leading axis of `size` whether or not it is mapped."""
    return None if tensor is None else tensor.expand(size, *tensor.shape[1:])


def _to_rank(tensor: Tensor, rank: int) -> Tensor:
    """Adds the axes that broadcasting would, behind the mapped one."""
    return tensor[(slice(None), *[None] * (rank - tensor.dim()))]


def _check_sample(operation: str, name: str, tensor: Tensor, is_right: bool, axes: str) -> None:
    """For a shape that the library would accept once it has the mapped axis."""
    if not is_right:
        raise ValueError(f"{operation}: {name} must have shape [{axes}], got {list(tensor.shape[1:])}")


# Pair attention: the mapped axis joins the batch.


def _fold_into_batch(tensors: Any, batch: torch.Size) -> Any:
    def fold(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if name in ("pair_bias", "key_mask"):
            return merge_broadcast_batch(name, _to_rank(tensor, len(batch) + 4), batch)
        if name == "grad_lse":
            return _for_all(tensor, batch[0]).flatten(0, -4)
        return merge_batch(name, _for_all(tensor, batch[0]), batch)

    return tensors._make(map(fold, tensors._fields, tensors))


def _unfold_batch(outputs: Any, batch: torch.Size) -> Any:
    return outputs._make(None if output is None else output.unflatten(0, batch) for output in outputs)


@pair.forward.register_vmap
def _pair_attention(size: int, tensors: pair.Inputs, options: pair.Options, form: pair.Form) -> pair.Outputs:
    _check_sample("pair_attention", "q", tensors.q, tensors.q.dim() >= 5, "*batch, rows, heads, queries, dim")
    batch = torch.Size([size, *tensors.q.shape[1:-4]])
    return _unfold_batch(pair.forward.through_operator(_fold_into_batch(tensors, batch), options, form), batch)


@_largest_logit.forward.register_vmap
def _largest_logit_of_each(size: int, tensors: pair.Inputs, *options: Any) -> _largest_logit.Outputs:
    batch = torch.Size([size, *tensors.q.shape[1:-4]])
    return _unfold_batch(_largest_logit.forward.through_operator(_fold_into_batch(tensors, batch), *options), batch)


@pair.backward.register_vmap
def _pair_attention_backward(
    size: int, tensors: pair.BackwardInputs, options: pair.Options, wanted: list[str], float32_sums: bool
) -> pair.BackwardOutputs:
    q, keys, bias, mask = tensors.q, tensors.k.shape[-2], tensors.pair_bias, tensors.key_mask
    batch = torch.Size([size, *q.shape[1:-4]])
    if bias is not None and "pair_bias" in wanted:  # or the library would sum its gradient over the samples
        tensors = tensors._replace(pair_bias=_to_rank(bias, q.dim()).expand(*batch, -1, -1, -1, -1))
    grads = _unfold_batch(
        pair.backward.through_operator(_fold_into_batch(tensors, batch), options, wanted, True), batch
    )

    def as_unmapped(grad: Tensor, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        grad = grad.sum_to_size(size, *shape)
        return grad.to(tensor.dtype) if tensor.shape[1:] == shape and not float32_sums else grad

    if bias is not None and grads.pair_bias is not None:
        shape = pair.bias_gradient_shape(q.shape[1:], keys, bias.shape[1:])
        grads = grads._replace(pair_bias=as_unmapped(grads.pair_bias, bias, shape))
    if mask is not None and grads.key_mask is not None:
        grads = grads._replace(key_mask=as_unmapped(grads.key_mask, mask, pair.mask_gradient_shape(q.shape[1:], keys)))
    return grads


# The pair layers: the mapped axis joins the batch. The library has one set of weights for a call, and sums their
# gradients, so samples that have their own weights, or want their own gradients of them, take a call each. What a
# folded call would save cannot be split by sample, so nothing is saved, and the backward pass makes it again.


def _run_layer(each: Any, size: int, tensors: Any, can_fold: bool, *options: Any) -> Any:
    def run(pick: Any) -> Any:
        picked = (None if tensor is None else pick(name, tensor) for name, tensor in tensors._asdict().items())
        return each.through_operator(tensors._make(picked), *options)

    if not can_fold or any(_is_mapped(getattr(tensors, field)) for field in layers.PARAMETERS):
        samples = [run(lambda _, tensor, i=i: _for_all(tensor, size)[i]) for i in range(size)]
        return samples[0]._make(None if x[0] is None else torch.stack(x) for x in zip(*samples, strict=True))

    batch = tensors.z.shape[1]

    def fold(name: str, tensor: Tensor) -> Tensor:
        if name in layers.PARAMETERS:
            return tensor[0]
        tensor = _to_rank(tensor, 4 if name == "mask" else 5)
        return tensor.expand(size, batch, *tensor.shape[2:]).flatten(0, 1)

    return _unfold_batch(run(fold), torch.Size([size, batch]))


@layers.forward.register_vmap
def _pair_layer(size: int, tensors: layers.Inputs, options: layers.Options, saves: bool) -> layers.Outputs:
    return _run_layer(layers.forward, size, tensors, True, options, False)


@layers.backward.register_vmap
def _pair_layer_backward(
    size: int, tensors: layers.BackwardInputs, options: layers.Options, wanted: list[str]
) -> layers.BackwardOutputs:
    return _run_layer(layers.backward, size, tensors._replace(saved=None), wanted == ["z"], options, wanted)


# Softmax: the mapped axis is one more leading axis. It must not stand for the queries' axis of a single row.


@softmax.forward.register_vmap
def _softmax(size: int, tensors: softmax.Inputs, true_hides: bool, options: softmax.Options) -> softmax.Outputs:
    x, mask, sinks = tensors
    shape = (size, *x.shape[1:])
    _check_sample("softmax", "x", x, x.dim() >= 2, "..., queries, keys")
    if mask is not None and mask.dim() > x.dim():
        raise ValueError(f"softmax: mask must broadcast to x's shape = {list(shape[1:])}, got {list(mask.shape[1:])}")
    if sinks is not None:
        _check_sample("softmax", "x", x, x.dim() >= 4, "..., heads, queries, keys")
        _check_sample("softmax", "sinks", sinks, sinks.shape[1:] == (x.shape[-3],), "heads")
    x = _to_rank(_for_all(x, size), 3)
    mask = None if mask is None else _to_rank(mask, x.dim())

    if sinks is None or sinks.shape[0] == 1:
        folded = softmax.Inputs(x, mask, None if sinks is None else sinks[0])
        out, sink_weights = softmax.forward.through_operator(folded, true_hides, options)
        return softmax.Outputs(out.view(shape), sink_weights)

    # Each sample has its own sinks, so the mapped axis joins the heads.
    heads = x.shape[-3]
    if mask is not None:
        mask = mask.movedim(0, -4)
        if mask.shape[-4:-2] != (1, 1):
            mask = mask.expand(*mask.shape[:-4], size, heads, -1, -1)
        mask = mask.flatten(-4, -3)
    folded = softmax.Inputs(x.movedim(0, -4).flatten(-4, -3), mask, sinks.flatten())
    outputs: Any = softmax.forward.through_operator(folded, true_hides, options)
    return softmax.Outputs(*(output.unflatten(-3, (size, heads)).movedim(-4, 0) for output in outputs))


@softmax.backward.register_vmap
def _softmax_backward(size: int, tensors: softmax.BackwardInputs, *options: Any) -> softmax.BackwardOutputs:
    rows: list[Any] = [None if tensor is None else _to_rank(_for_all(tensor, size), 3) for tensor in tensors]
    folded = softmax.BackwardInputs(*rows)
    grads = softmax.backward.through_operator(folded, *options)
    if tensors.out.dim() >= 3:
        return grads
    return softmax.BackwardOutputs(*(None if grad is None else grad.squeeze(1) for grad in grads))


# The residual: the mapped axis is one more axis of rows, along which a weight, a bias or a gate may vary or broadcast.


def _is_mapped(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.shape[0] != 1


def _to_broadcast(tensor: Any, rank: int) -> Any:
    """A tensor, or None, in a shape that broadcasts to a total that has the mapped axis."""
    return None if tensor is None else _to_rank(tensor, rank) if _is_mapped(tensor) else tensor[0]


@residual.forward.register_vmap
def _residual(size: int, tensors: residual.Inputs, options: residual.Options) -> residual.Outputs:
    terms, gates = residual.terms_of(tensors, options), residual.gates_of(tensors, options)
    operation = "residual_add" if options.normed_type is None else "residual_norm"
    full = _for_all(residual.describe(terms)[0], size)

    def broadcast(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is not None:
            check_broadcast(operation, name, tensor.shape[1:], full.shape[1:], "[..., hidden]")
        return _to_broadcast(tensor, full.dim())

    def fold(i: int, term: Tensor) -> Tensor:
        is_full = term.dim() >= 2 and term.shape[1:] == full.shape[1:]
        is_bias = term.shape[1:] == full.shape[-1:]
        _check_sample(operation, f"terms[{i}]", term, is_full or is_bias, "..., hidden] or [hidden")
        if is_full:
            return _for_all(term, size)
        return _to_rank(term, full.dim()).expand_as(full) if _is_mapped(term) else term[0]

    terms = [fold(i, term) for i, term in enumerate(terms)]
    gates = [broadcast(f"scales[{i}]", gate) for i, gate in enumerate(gates)]
    norm = broadcast("weight", tensors.weight), broadcast("bias", tensors.bias)
    return residual.forward.through_operator(residual.Inputs(*norm, *residual.by_term(terms, gates)), options)


@residual.backward.register_vmap
def _residual_backward(
    size: int, tensors: residual.BackwardInputs, options: residual.BackwardOptions
) -> residual.BackwardOutputs:
    whole = {name: _for_all(getattr(tensors, name), size) for name in ("grad_total", "grad_normed", "total", "stats")}
    like = whole["grad_total" if tensors.grad_normed is None else "grad_normed"]
    rank = like.dim()

    def fold(factor: Any, gets_gradient: bool) -> Any:
        """Without the mapped axis, a weight's or a gate's gradient would be summed over the samples."""
        return _for_all(_to_rank(factor, rank), size) if gets_gradient else _to_broadcast(factor, rank)

    def unfold(grad: Tensor | None, shape: Sequence[int]) -> Tensor | None:
        return None if grad is None else grad.view(size, *shape)

    def sum_rows(rows: Tensor, dtype: torch.dtype) -> Tensor:
        return _to_rank(rows, 3).flatten(1, -2).sum(1, dtype=torch.float32).to(dtype)

    terms, gates = residual.terms_of(tensors, options), residual.gates_of(tensors, options)
    read = residual.by_term(
        [None if term is None else _to_rank(term, rank).expand_as(like) for term in terms],
        [fold(gate, term is not None) for gate, term in zip(gates, terms, strict=False)],
    )
    weight = fold(tensors.weight, options.weight_type is not None)
    folded = residual.BackwardInputs(
        whole["grad_total"], whole["grad_normed"], weight, whole["total"], whole["stats"], *read
    )
    # The library has no bias term for each sample, so such a term's gradient is found by row, and summed here.
    summed = [
        is_bias and dtype != residual.UNWANTED for is_bias, dtype in zip(options.are_biases, options.types, strict=True)
    ]
    by_row = options._replace(
        are_biases=[False] * len(summed),
        types=[residual.TYPES.index(torch.float32) if summed[i] else dtype for i, dtype in enumerate(options.types)],
        bias_shape=[size, *[1] * (rank - 1 - len(options.bias_shape)), *options.bias_shape],
    )
    grads = residual.backward.through_operator(folded, by_row)
    grad_terms = [
        sum_rows(grad, residual.TYPES[options.types[i]]) if summed[i] else grad
        for i, grad in enumerate(residual.terms_of(grads, options))
    ]
    grad_gates = [
        None if gate is None else unfold(grad, gate.shape[1:])
        for grad, gate in zip(residual.gates_of(grads, options), gates, strict=False)
    ]
    return residual.BackwardOutputs(
        None if tensors.weight is None else unfold(grads.weight, tensors.weight.shape[1:]),
        unfold(grads.bias, options.bias_shape),
        *residual.by_term(grad_terms, grad_gates),
    )


# Edges: the samples share the edges, and the mapped axis joins the heads. `edge_dot` has one weight for all the heads,
# so where each sample has its own weight or its own gradient of it, the weight is applied here, in float32.


def _fold_into_heads(tensors: Any, size: int) -> Any:
    def fold(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if name == "weight" and tensors.v is not None:  # GAT's or GATv2's, which has heads
            _check_sample("edge_gatv2", "weight", tensor, tensor.dim() == 3, "heads, dim")
            return _for_all(tensor, size).flatten(0, 1)
        if name in ("edges", "weight"):
            return tensor[0]
        folded = _for_all(tensor, size).transpose(0, 1).flatten(1, 2)
        return folded.contiguous() if name == "statistics" else folded

    return tensors._make(map(fold, tensors._fields, tensors))


def _unfold_heads(outputs: Any, size: int, heads: int) -> Any:
    def unfold(name: str, tensor: Tensor | None) -> Tensor | None:
        axis = 0 if name == "weight" else 1
        return None if tensor is None else tensor.unflatten(axis, (size, heads)).transpose(0, axis)

    return outputs._make(map(unfold, outputs._fields, outputs))


def _count_heads(tensors: Any) -> int:
    return next(x for x in (tensors.v, tensors.q, tensors.scores) if x is not None).shape[2]


@edges.forward.register_vmap
def _edge_operation(size: int, tensors: edges.Inputs, options: edges.Options) -> edges.Outputs:
    q, k, weight = tensors.q, tensors.k, tensors.weight
    if (
        options.operation == "edge_dot"
        and q is not None
        and k is not None
        and weight is not None
        and _is_mapped(weight)
    ):
        _check_sample("edge_dot", "weight", weight, weight.shape[1:] == q.shape[-1:], "dim")
        weighted = tensors._replace(q=q.float() * _to_rank(weight, 4), k=k.float(), weight=None)
        return edges.Outputs(_edge_operation(size, weighted, options).out.to(q.dtype), None)
    outputs = edges.forward.through_operator(_fold_into_heads(tensors, size), options)
    return _unfold_heads(outputs, size, _count_heads(tensors))


@edges.backward.register_vmap
def _edge_operation_backward(
    size: int, tensors: edges.BackwardInputs, options: edges.Options, wanted: list[str]
) -> edges.BackwardOutputs:
    q, k, weight = tensors.q, tensors.k, tensors.weight if options.operation == "edge_dot" else None
    if q is None or k is None or weight is None or not (_is_mapped(weight) or "weight" in wanted):
        grads = edges.backward.through_operator(_fold_into_heads(tensors, size), options, wanted)
        return _unfold_heads(grads, size, _count_heads(tensors))

    unweighted = tensors._replace(q=q.float(), k=k.float(), weight=None, grad_out=tensors.grad_out.float())
    needed = sorted({"q" if name == "weight" else name for name in wanted})  # the weight's gradient comes from q's
    found: Any = _edge_operation_backward(size, unweighted, options, needed)
    return found._replace(
        q=(found.q * _to_rank(weight, 4)).to(q.dtype) if "q" in wanted else None,
        k=(found.k * _to_rank(weight, 4)).to(k.dtype) if "k" in wanted else None,
        weight=(found.q * q).sum((1, 2)).to(weight.dtype) if "weight" in wanted else None,
    )
