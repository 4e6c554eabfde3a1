"""The denoisers' transformers, in a recorded diffusion step. Each of their sublayers, attention or transition, is

    b  = sigmoid(scale(norm(s))) * layer_norm(a) + shift(norm(s))
    a += sigmoid(gate(s)) * output(core(projections(b)))

As the models write that, it is many narrow products and passes over `a`. Here, all the maps of one input are one
product, and the residual epilogue does the rest. Joining the weights is costly, but a tape does it only once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, silu

from sidelong._arguments import autocast_type
from sidelong._linear import linear
from sidelong._residual import residual_add, residual_norm
from sidelong.compat.models._calls import count
from sidelong.compat.models._diffusion import is_in_step
from sidelong.compat.models._layers import joined
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Function

CONDITION_ELEMENTS = 2**26  # of the scales, shifts and gates that exist at once: enough for a product at its full rate


class Sublayer(NamedTuple):
    """The model's own modules, but for `core`. All the norms of a transformer have one `eps`, and none a bias."""

    norm: Any
    scale: Any
    shift: Any
    gate: Any
    projections: Sequence[Any]
    core: Callable[[Tensor], Tensor]  # takes the projections' results, side by side
    output: Any


def in_float32_steps(fused: Function, applies: Callable[..., bool]) -> Callable[[Function], Function]:
    """For `Site.wrap` of a transformer's `forward`. `applies` says, from its arguments, if it has that form."""

    def wrap(own: Function) -> Function:
        replacement = if_plain(fused)(own)

        def forward(self: Any, a: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_float32 = a.dtype == torch.float32 and autocast_type(a) in (None, torch.float32)
            is_fused = is_in_step() and is_float32 and applies(self, a, *args, **kwargs)
            return (replacement if is_fused else own)(self, a, *args, **kwargs)

        return forward

    return wrap


def swiglu(projected: Tensor) -> Tensor:
    gate, hidden = projected.chunk(2, -1)
    return silu(gate) * hidden


def transform(a: Tensor, s: Tensor, sublayers: Sequence[Sublayer]) -> Tensor:
    count("diffusion transformer")
    terms: list[Tensor] = [a]
    scales: list[float | Tensor] = [1.0]
    for layer, (scale, shift, gate) in zip(sublayers, _conditions(s, sublayers, a.shape[-1]), strict=True):
        b, a = residual_norm(terms, scales, weight=scale, bias=shift, eps=layer.norm.eps, sigmoid=True)
        update = linear(layer.core(linear(b, *joined(layer.projections))), layer.output.weight, layer.output.bias)
        terms, scales = [a, update], [1.0, gate]
    return residual_add(terms, scales, sigmoid=True)


def _conditions(s: Tensor, sublayers: Sequence[Sublayer], width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each sublayer's scale, shift and gate. The norms of `s` differ only in their weights, which go into the maps."""
    normed = layer_norm(s, s.shape[-1:], eps=sublayers[0].norm.eps)
    most = max(1, CONDITION_ELEMENTS // max(1, 3 * width * s.shape[:-1].numel()))
    for start in range(0, len(sublayers), most):
        group = sublayers[start : start + most]
        weight, bias = joined([each for layer in group for each in (layer.scale, layer.shift)])
        weight.view(len(group), 2 * width, -1).mul_(torch.stack([layer.norm.weight for layer in group])[:, None])
        of_norms = linear(normed, weight, bias).split(width, -1)
        gates = linear(s, *joined([layer.gate for layer in group])).split(width, -1)
        yield from zip(of_norms[::2], of_norms[1::2], gates, strict=True)
