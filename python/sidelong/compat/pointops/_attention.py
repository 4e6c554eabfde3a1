"""The attention steps of Pointcept's `pointops`, and the four extension calls under them.

The sorted order of the indices is reused for as long as they are unchanged.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import torch
from torch import Tensor

from sidelong._arguments import check_like, check_tensors
from sidelong._edge_order import Edges
from sidelong._edges import edge_dot, edge_sum, prepare
from sidelong._edges_autograd import linear_gradients
from sidelong.compat._edge_cache import edges_for

_RELATION, _FUSION = "attention_relation_step", "attention_fusion_step"

_Parameters = ParamSpec("_Parameters")


def _extension_call(function: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Like a call into C++, it is seen by neither autograd nor autocast."""

    @wraps(function)
    def run(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        with torch.no_grad(), torch._C._DisableAutocast():
            function(*args, **kwargs)

    return run


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """`[edges, heads]`: the sum over the channels of `query[index_target] * key[index_refer] * weight`."""
    return edge_dot(query, key, _edges(_RELATION, {"query": query, "key": key}, index_target, index_refer), weight)


def attention_fusion_step(weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor) -> Tensor:
    """Like `value`: for each target, the sum over its edges of `weight * value[index_refer]`."""
    return edge_sum(weight, value, _edges(_FUSION, {"value": value}, index_target, index_refer))


@_extension_call
def attention_relation_step_forward_cuda(
    m: int, g: int, c: int, query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor,
    output: Tensor,
) -> None:  # fmt: skip
    """Adds into `output`."""
    result = attention_relation_step(query, key, weight, index_target, index_refer)
    _add_into(_RELATION, (m, g, c), index_target, query, {"output": output}, [result])


@_extension_call
def attention_relation_step_backward_cuda(
    m: int, g: int, c: int, query: Tensor, grad_query: Tensor, key: Tensor, grad_key: Tensor, weight: Tensor,
    grad_weight: Tensor, index_target: Tensor, index_refer: Tensor, grad_output: Tensor,
) -> None:  # fmt: skip
    """Adds into the three gradients."""
    edges = _edges(_RELATION, {"query": query, "key": key}, index_target, index_refer)
    check_tensors(_RELATION, {"grad_output": grad_output}, {})
    grads = linear_gradients(*prepare("edge_dot", edges, {"q": query, "k": key, "weight": weight}, {}), grad_output)
    outputs = {"grad_query": grad_query, "grad_key": grad_key, "grad_weight": grad_weight}
    _add_into(_RELATION, (m, g, c), index_target, query, outputs, [grads.q, grads.k, grads.weight])


@_extension_call
def attention_fusion_step_forward_cuda(
    m: int, g: int, c: int, weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor, output: Tensor
) -> None:
    """Adds into `output`."""
    result = attention_fusion_step(weight, value, index_target, index_refer)
    _add_into(_FUSION, (m, g, c), index_target, value, {"output": output}, [result])


@_extension_call
def attention_fusion_step_backward_cuda(
    m: int, g: int, c: int, weight: Tensor, grad_weight: Tensor, value: Tensor, grad_value: Tensor,
    index_target: Tensor, index_refer: Tensor, grad_output: Tensor,
) -> None:  # fmt: skip
    """Adds into the two gradients."""
    edges = _edges(_FUSION, {"value": value}, index_target, index_refer)
    check_tensors(_FUSION, {"grad_output": grad_output}, {})
    grads = linear_gradients(*prepare("edge_sum", edges, {"v": value, "weights": weight}, {}), grad_output)
    outputs = {"grad_value": grad_value, "grad_weight": grad_weight}
    _add_into(_FUSION, (m, g, c), index_target, value, outputs, [grads.v, grads.scores])


def _edges(step: str, features: dict[str, Tensor], index_target: Tensor, index_refer: Tensor) -> Edges:
    """The first of `features` has the targets, and the last the sources."""
    check_tensors(step, {**features, "index_target": index_target, "index_refer": index_refer}, {})
    for name, tensor in features.items():
        if tensor.dim() != 3:
            raise ValueError(f"{step}: {name} must have shape [points, heads, dim], got {list(tensor.shape)}")
    counts = [tensor.shape[0] for tensor in features.values()]
    return edges_for(index_target, index_refer, counts[0], counts[-1])


def _add_into(
    step: str, sizes: tuple[int, ...], index: Tensor, model: Tensor, outputs: dict[str, Tensor], results: list[Any]
) -> None:
    if sizes != (actual := (index.numel(), *model.shape[1:])):
        raise ValueError(f"{step}: m, g and c must be the tensors' edges, heads and channels {actual}, got {sizes}")
    check_tensors(step, {**outputs}, {})
    for (name, output), result in zip(outputs.items(), results, strict=True):
        check_like(step, name, output, result.shape, result.dtype, result.device)
    torch._foreach_add_(list(outputs.values()), results)
