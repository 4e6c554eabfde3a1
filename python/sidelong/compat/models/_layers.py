"""Runs a model's pair layer as one of sidelong's. A `Layer` is such a function, with the model's weights bound."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._arguments import autocast_type
from sidelong._pair_layers import pair_bias, triangle_attention, triangle_multiplication
from sidelong.compat.models._calls import count, count_left_to_model
from sidelong.compat.models._plain import obstacle

Layer = partial[Tensor]

# In place, a layer takes eight times the launches. On a GPU that pays only where memory matters: from 1,024 tokens.
LEAST_IN_PLACE_ON_GPU = 1024 * 1024 * 128


def affine(module: Any) -> tuple[Any, Any]:
    return module.weight, module.bias


def halves(linear: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Of a linear map that is two in one."""
    biases = (None, None) if linear.bias is None else linear.bias.chunk(2)
    return list(zip(linear.weight.chunk(2), biases, strict=True))


def joined(maps: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of one linear map that gives the results of all."""
    weight = torch.cat([each.weight for each in maps])
    if all(each.bias is None for each in maps):
        return weight, None
    zeros = weight.new_zeros(max(each.out_features for each in maps))
    return weight, torch.cat([zeros[: each.out_features] if each.bias is None else each.bias for each in maps])


def update(layer: Layer, z: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    count(layer.func.__name__)
    if mask is not None and mask.dim() < z.dim() - 1:
        mask = mask[(None,) * (z.dim() - 1 - mask.dim())]
    return layer(z, mask, **options)


def add(
    layer: Layer,
    z: Tensor,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
    *,
    owned: bool,
    length: int | None = None,
) -> Tensor:
    """`z` plus the layer's update times `scale`. `owned` says that nothing else will read this `z`."""
    pays = not z.is_cuda or z.numel() >= LEAST_IN_PLACE_ON_GPU
    inplace = owned and pays and not torch.is_grad_enabled()
    return update(layer, z, mask, dropout_scale=scale, residual=True, inplace=inplace, length=length)


def bias_of(z: Tensor, norm: Any, linear: Any) -> Tensor:
    """`linear(norm(z))`, as `[*batch, heads, rows, columns]`."""
    if reason := obstacle((norm, linear)):
        count_left_to_model("a pair bias", reason)
        return linear(norm(z)).movedim(-1, -3)
    count("pair_bias")
    return pair_bias(z, norm=affine(norm), projection=affine(linear), eps=norm.eps)


def ones_for_dropout(z: Tensor, *shared_axes: int) -> Tensor:
    """What the models draw a dropout mask from: ones in the update's type, which decides how its scale is rounded."""
    shape = list(z.shape)
    for axis in shared_axes:
        shape[axis] = 1
    return z.new_ones(shape, dtype=autocast_type(z) or z.dtype)


def shared_dropout(dropout: Any, z: Tensor) -> Tensor | None:
    """The scale that OpenFold's `Dropout` module would draw for an update of `z`."""
    if not dropout.dropout.training or dropout.dropout.p == 0:
        return None
    return dropout.dropout(ones_for_dropout(z, *dropout.batch_dim))


def is_ending_node(layer: Layer) -> bool:
    return bool(layer.keywords.get("node") == "ending")


def along_node(layer: Layer, scale: Tensor | None) -> Tensor | None:
    """For a model that transposes `z` around the ending node, and draws its dropout in between."""
    return scale.transpose(-2, -3) if scale is not None and is_ending_node(layer) else scale


def openfold_multiplication(layer: Any) -> Layer:
    if hasattr(layer, "linear_ab_p"):
        (a, b), (a_gate, b_gate) = halves(layer.linear_ab_p), halves(layer.linear_ab_g)
    else:
        a, b, a_gate, b_gate = map(affine, (layer.linear_a_p, layer.linear_b_p, layer.linear_a_g, layer.linear_b_g))
    return partial(
        triangle_multiplication,
        direction="outgoing" if layer._outgoing else "incoming",
        norm_in=affine(layer.layer_norm_in),
        a=a,
        a_gate=a_gate,
        b=b,
        b_gate=b_gate,
        norm_out=affine(layer.layer_norm_out),
        output=affine(layer.linear_z),
        output_gate=affine(layer.linear_g),
        eps=layer.layer_norm_in.eps,
    )


def multiply_as_openfold(
    self: Any,
    z: Tensor,
    mask: Tensor | None = None,
    inplace_safe: bool = False,
    _add_with_inplace: bool = False,
    _inplace_chunk_size: int | None = None,
) -> Tensor:
    if inplace_safe and _add_with_inplace:
        return add(openfold_multiplication(self), z, mask, owned=True)
    return update(openfold_multiplication(self), z, mask)


def openfold_attention(layer: Any, flipped: bool = False, transpose_bias: bool = True) -> Layer:
    """`flipped` stands for transposing `z` and the mask before the layer, and its result back."""
    mha = layer.mha
    return partial(
        triangle_attention,
        node="starting" if layer.starting != flipped else "ending",
        norm=affine(layer.layer_norm),
        query=affine(mha.linear_q),
        key=affine(mha.linear_k),
        value=affine(mha.linear_v),
        gate=affine(mha.linear_g),
        pair_bias=affine(layer.linear_z if hasattr(layer, "linear_z") else layer.linear),
        output=affine(mha.linear_o),
        transpose_bias=transpose_bias,
        empty="mean",
        eps=layer.layer_norm.eps,
    )


def attend_as_openfold(self: Any, x: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """The other arguments choose among the model's own kernels and chunks."""
    return update(openfold_attention(self), x, mask)
