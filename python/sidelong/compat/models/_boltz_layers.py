"""The layers and blocks that Boltz-1, Boltz-2 and BoltzGen share."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sidelong._pair_layers import Direction, transition, triangle_multiplication
from sidelong.compat.models._attention import attend, chunk_each_sample, gated_attention
from sidelong.compat.models._layers import (
    Layer,
    add,
    affine,
    attend_as_openfold,
    bias_of,
    halves,
    is_ending_node,
    joined,
    openfold_attention,
    update,
)
from sidelong.compat.models._padding import real_length
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Function, Site, fingerprint

# Pair-weighted averaging takes this many elements of the MSA at once, where the model asks for chunks.
_MSA_CHUNK = 2**26

# The fingerprint of Boltz 2.2.1's `get_dropout_mask`, which gives ones in inference. That of 2.2.0 and of BoltzGen
# still drops a row whose random number is exactly 0.
DROPOUT_OF_ONES = "2ff1cd85"


def _multiplication(layer: Any, direction: Direction) -> Layer:
    (a, b), (a_gate, b_gate) = halves(layer.p_in), halves(layer.g_in)
    return partial(
        triangle_multiplication,
        direction=direction,
        norm_in=affine(layer.norm_in),
        a=a,
        a_gate=a_gate,
        b=b,
        b_gate=b_gate,
        norm_out=affine(layer.norm_out),
        output=affine(layer.p_out),
        output_gate=affine(layer.g_out),
        eps=layer.norm_in.eps,
    )


def transition_of(layer: Any) -> Layer:
    gate, hidden, output = map(affine, (layer.fc1, layer.fc2, layer.fc3))
    return partial(transition, norm=affine(layer.norm), gate=gate, hidden=hidden, output=output, eps=layer.norm.eps)


def _outgoing(self: Any, x: Tensor, mask: Tensor, use_kernels: bool = False) -> Tensor:
    return update(_multiplication(self, "outgoing"), x, mask)


def _incoming(self: Any, x: Tensor, mask: Tensor, use_kernels: bool = False) -> Tensor:
    return update(_multiplication(self, "incoming"), x, mask)


def _transition(self: Any, x: Tensor, chunk_size: int | None = None) -> Tensor:
    return update(transition_of(self), x)


def _changes_width(layer: Any) -> str | None:
    return "it changes the width" if layer.fc3.out_features != layer.fc1.in_features else None


outgoing = if_plain(_outgoing, without="use_kernels")
incoming = if_plain(_incoming, without="use_kernels")
any_transition = if_plain(_transition, unless=_changes_width)


def _dropout_of(block: Any) -> Function:
    package = type(block.transition_z if hasattr(block, "transition_z") else block.msa_transition).__module__
    return sys.modules[package.removesuffix("transition") + "dropout"].get_dropout_mask


def draw_dropout(block: Any, rate: float, x: Tensor, columnwise: bool = False) -> Tensor:
    """With the model's own function, which draws random numbers in inference too."""
    return _dropout_of(block)(rate, x, block.training, columnwise)


@cache
def _gives_ones_in_inference(dropout: Function) -> bool:
    return fingerprint(dropout) == DROPOUT_OF_ONES


def _pair_dropout(block: Any, rate: float, z: Tensor, columnwise: bool) -> Tensor | None:
    """None for a scale of ones, whose random numbers are drawn all the same."""
    if block.training or torch.compiler.is_compiling() or not _gives_ones_in_inference(_dropout_of(block)):
        return draw_dropout(block, rate, z, columnwise)
    torch.rand(z.shape[:2], dtype=torch.float32, device=z.device)
    return None


def _triangle_layers(block: Any) -> Iterator[Layer]:
    """One at a time, so that a GPU has the first to work on while the others are bound."""
    yield _multiplication(block.tri_mul_out, "outgoing")
    yield _multiplication(block.tri_mul_in, "incoming")
    yield openfold_attention(block.tri_att_start)
    yield openfold_attention(block.tri_att_end)


def update_pairs(block: Any, z: Tensor, mask: Tensor, rate: float, feed_forward: Any, owned: bool = False) -> Tensor:
    length = real_length(mask, z)
    if (promoted := torch.promote_types(z.dtype, torch.get_default_dtype())) != z.dtype:  # by the dropout's scale
        z, owned = z.to(promoted), True
    for layer in _triangle_layers(block):
        scale = _pair_dropout(block, rate, z, columnwise=is_ending_node(layer))
        z, owned = add(layer, z, mask, scale, owned=owned, length=length), True
    return add(transition_of(feed_forward), z, owned=True, length=length)


def _pair_block(self: Any, z: Tensor, pair_mask: Tensor, *_: Any, **__: Any) -> Tensor:
    return update_pairs(self, z, pair_mask, self.dropout, self.transition_z)


def _block(
    self: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    return update_block(self, s, z, mask, pair_mask, owned=False)


def update_block(
    self: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, owned: bool
) -> tuple[Tensor, Tensor]:
    z = update_pairs(self, z, pair_mask, self.dropout, self.transition_z, owned)
    return update_single(self, s, z, mask), z


def update_single(block: Any, s: Tensor, z: Tensor, mask: Tensor) -> Tensor:
    with torch.autocast("cuda", enabled=False):
        s = s.float()
        layer = block.attention
        maps = layer.proj_q, layer.proj_k, layer.proj_v, layer.proj_g
        projected = linear(block.pre_norm_s(s), *joined(maps)).chunk(4, -1)
        s = s + layer.proj_o(attend_projected(layer, projected, project_bias(layer, z), key_mask_of(layer, mask), 1))
        return block.s_post_norm(add(transition_of(block.transition_s), s, owned=False))


pair_block, block = if_plain(_pair_block), if_plain(_block)


def _triangle(
    self: Any, q_x: Tensor, kv_x: Tensor, tri_bias: Tensor, mask_bias: Tensor, mask: Tensor, use_kernels: bool = False
) -> Tensor:
    return gated_attention(self, q_x, kv_x, [mask_bias, tri_bias])


def triangle_attention_sites(layers: str) -> list[Site]:
    """The same code in both packages. `layers` names the subpackage."""
    package = f"{layers}.triangular_attention"
    return [
        Site(f"{package}.primitives:Attention.forward", "446859de", new=_triangle),
        Site(f"{package}.primitives:Attention._prep_qkv", "2e1da314"),
        Site(f"{package}.primitives:Attention._wrap_up", "aaa3371e"),
        Site(f"{package}.primitives:_attention", "cd3b6e3b"),
        Site(f"{package}.attention:TriangleAttention.forward", "3447daad", wrap=if_plain(attend_as_openfold)),
        Site(f"{package}.attention:TriangleAttention._chunk", "b4a28a10"),
        Site(f"{package}.attention:chunk_layer", "4d10d673", wrap=chunk_each_sample),
    ]


def project_bias(layer: Any, z: Tensor) -> Tensor:
    """Boltz-2's diffusion layers are given their bias, and only move its heads."""
    projection = layer.proj_z
    return bias_of(z, projection[0], projection[1]) if type(projection) is torch.nn.Sequential else projection(z)


def key_mask_of(layer: Any, mask: Tensor) -> Tensor:
    return layer.inf * (mask.float() - 1)


def attend_projected(layer: Any, projected: Sequence[Tensor], bias: Tensor, key_mask: Tensor, samples: int) -> Tensor:
    """The first axis is batch times samples, except in the bias. A batch's samples become rows that share it."""
    batch, heads = len(projected[0]) // samples, (layer.num_heads, layer.head_dim)
    q, k, v, gate = (x.view(batch, samples, x.shape[1], *heads).transpose(2, 3) for x in projected)
    if getattr(layer, "use_qk_norm", False):
        q, k = layer.q_norm(q), layer.k_norm(k)
    key_mask = key_mask.expand(batch * samples, -1).view(batch, samples, 1, 1, -1)
    out = attend(q, k, v, [bias.unsqueeze(1), key_mask], gate, in_float32=True)
    return out.transpose(2, 3).reshape(projected[0].shape)


def attend_samples(layer: Any, queries: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, samples: int) -> Tensor:
    projected = layer.proj_q(queries), layer.proj_k(keys), layer.proj_v(keys), layer.proj_g(queries)
    return layer.proj_o(attend_projected(layer, projected, bias, key_mask_of(layer, mask), samples))


def single_attention(self: Any, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor, multiplicity: int = 1) -> Tensor:
    return attend_samples(self, s, k_in, project_bias(self, z), mask, multiplicity)


def pair_weighted_averaging(self: Any, m: Tensor, z: Tensor, mask: Tensor, chunk_heads: object = True) -> Tensor:
    """Where the model would take one head at a time, this takes some rows of the MSA at a time."""
    weights = (bias_of(z, self.norm_z, self.proj_z) + self.inf * (mask[:, None] - 1)).softmax(-1)

    def average(rows: Tensor) -> Tensor:
        rows = self.norm_m(rows)
        values = self.proj_m(rows).unflatten(-1, (self.num_heads, -1))
        averaged = torch.einsum("bhij,bsjhd->bsihd", weights.to(values.dtype), values)
        return self.proj_o((self.proj_g(rows).sigmoid().view_as(values) * averaged).flatten(-2))

    if not chunk_heads or self.training:
        return average(m)
    return torch.cat([average(rows) for rows in m.split(max(1, _MSA_CHUNK // m[:, 0].numel()), 1)], 1)
