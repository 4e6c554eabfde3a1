"""The usual eager call of a GAT or GATv2 layer, after its projections, as one node of autograd.

The host bounds these layers, and each call of PyTorch's counts, even a view. So here each pass is one call of the
library, which takes the tensors as the layer has them, and also sums the gradient of the layer's bias.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidelong import Edges, _kernels
from sidelong._arguments import autocast_type
from sidelong._edges_autograd import BackwardInputs, Options, backward
from sidelong._library import call, ops
from sidelong._operators import is_traced, unwrapped

_forward_into = unwrapped(ops._gat_layer_into)
_backward_into = unwrapped(ops._gat_layer_backward_into)


class LayerTensors(NamedTuple):
    q: Tensor | None  # GATv2's, `[targets, heads * dim]`
    v: Tensor  # `[sources, heads * dim]`
    vector: Tensor  # `[1, heads, dim]`: GATv2's, or GAT's for the targets
    source_vector: Tensor | None  # GAT's
    bias: Tensor | None


def attend_in_one_node(layer: Any, edges: Edges, keep: Tensor | None, tensors: LayerTensors) -> Tensor | None:
    """The layer's output. For any other call it is None, and the public operations trace, cast, or name the error."""
    q, v, _, _, bias = tensors
    targets = v if q is None else q
    if (
        is_traced(tensors)
        or autocast_type(v) is not None
        or not layer.concat
        or layer.res is not None
        or bias is None
        or bias.dtype != v.dtype
        or targets.dim() != 2
        or v.dim() != 2
        or edges._counts != (targets.shape[0], v.shape[0])
        or len(edges._shape) != 1
    ):
        return None
    return _GatLayer.apply(*tensors, keep, edges._order, (edges._summary, layer.negative_slope, _kernels.forced))


class _GatLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        q, v, vector, source_vector, bias, keep, order, ctx.options = arguments
        out = torch.empty_like(v if q is None else q)
        statistics = out.new_empty(out.shape[0], vector.shape[1], 2, dtype=torch.float32)
        tensors = (q, v, vector, source_vector, keep, order, out, statistics)
        call(_forward_into, *tensors, *ctx.options)
        ctx.save_for_backward(*tensors, bias)
        return out + bias

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, bias = ctx.saved_tensors
        if torch.is_grad_enabled() or is_traced([grad_out]):
            return *_recorded_gradients(tensors, ctx.options, grad_out), None, None, None
        inputs = zip((*tensors[:4], bias), ctx.needs_input_grad, strict=False)
        grads = [torch.empty_like(x) if is_wanted else None for x, is_wanted in inputs]
        call(_backward_into, *tensors, *ctx.options, grad_out.contiguous(), *grads)
        return *grads, None, None, None


def _recorded_gradients(saved: list[Any], options: tuple[Any, ...], grad_out: Tensor) -> LayerTensors:
    """Through the operator, which has a derivative of its own."""
    q, v, vector, source_vector, keep, order, out, statistics = saved
    summary, negative_slope, kernel = options
    is_gat = q is None
    weight = (torch.cat([vector, source_vector], 2) if is_gat else vector)[0]
    v, out, grad = (x.unflatten(1, vector.shape[1:]) for x in (v, out, grad_out))
    q = None if is_gat else q.unflatten(1, vector.shape[1:])
    grad_q, _, grad_v, _, _, _, grad_weight = backward(
        BackwardInputs(q, None, v, None, None, None, weight, keep, order, out, statistics, grad),
        Options("edge_gat" if is_gat else "edge_gatv2", summary, grad_out.shape[0], None, negative_slope, kernel),
        ["v", "weight"] if is_gat else ["q", "v", "weight"],
    )
    if is_gat:
        of_target, of_source = grad_weight[None].chunk(2, 2)
        return LayerTensors(None, grad_v.flatten(1), of_target, of_source, grad_out.sum(0))
    return LayerTensors(grad_q.flatten(1), grad_v.flatten(1), grad_weight[None], None, grad_out.sum(0))
