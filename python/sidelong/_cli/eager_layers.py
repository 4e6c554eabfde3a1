"""The pair layers as models write them in plain PyTorch, with the arguments of sidelong's functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, silu

from sidelong import nn
from sidelong._cli import eager

# A layer's function, by its module's class.
Functions = dict[type, Callable[..., Tensor]]


def _norm(x: Tensor, weights: Any, eps: float) -> Tensor:
    return layer_norm(x, x.shape[-1:], weights[0], weights[1], eps)


def multiplication(z: Tensor, mask: Tensor, *, direction: str, eps: float, **w: Any) -> Tensor:
    x = _norm(z, w["norm_in"], eps)
    a, b = (linear(x, *w[side]) * linear(x, *w[f"{side}_gate"]).sigmoid() * mask[..., None] for side in "ab")
    y = torch.einsum("bikc,bjkc->bijc" if direction == "outgoing" else "bkic,bkjc->bijc", a, b)
    return linear(_norm(y, w["norm_out"], eps), *w["output"]) * linear(x, *w["output_gate"]).sigmoid()


def attention(
    z: Tensor, mask: Tensor, *, node: str, eps: float, core: Callable[..., Tensor] = eager.pair_attention, **w: Any
) -> Tensor:
    """`core` is the attention between the projections."""
    if node == "ending":
        z, mask = z.transpose(1, 2), mask.mT
    x = _norm(z, w["norm"], eps)
    bias = linear(x, *w["pair_bias"]).movedim(-1, 1)[:, None]
    q, k, v = (
        linear(x, *w[name]).unflatten(-1, (bias.shape[2], -1)).transpose(2, 3) for name in ("query", "key", "value")
    )
    attended = core(q, k, v, bias, mask[:, :, None, None]).transpose(2, 3).flatten(-2)
    update = linear(attended * linear(x, *w["gate"]).sigmoid(), *w["output"])
    return update.transpose(1, 2) if node == "ending" else update


def transition(z: Tensor, *, eps: float, **w: Any) -> Tensor:
    x = _norm(z, w["norm"], eps)
    return linear(silu(linear(x, *w["gate"])) * linear(x, *w["hidden"]), *w["output"])


def pair_bias(z: Tensor, *, eps: float, **w: Any) -> Tensor:
    return linear(_norm(z, w["norm"], eps), *w["projection"]).movedim(-1, 1)


PLAIN: Functions = {
    nn.TriangleMultiplication: multiplication,
    nn.TriangleAttention: attention,
    nn.Transition: transition,
    nn.PairBias: pair_bias,
}


def add_update(layer: Any, z: Tensor, mask: Tensor, scale: Tensor | None, functions: Functions = PLAIN) -> Tensor:
    """`z` plus a layer's update."""
    inputs = (z,) if isinstance(layer, nn.Transition) else (z, mask)
    update = functions[type(layer)](*inputs, **layer.arguments())
    return z + (update if scale is None else update * scale.to(z.dtype))


def run_block(block: nn.PairBlock, z: Tensor, mask: Tensor, functions: Functions = PLAIN) -> Tensor:
    for layer, scale in zip(block.children(), [*block.dropout_scales(z), None], strict=True):
        z = add_update(layer, z, mask, scale, functions)
    return z
