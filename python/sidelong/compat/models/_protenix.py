"""Protenix. One function serves its single, diffusion and atom attention."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._pair_layers import transition
from sidelong.compat.models._attention import attend, attend_side_by_side, chunk_each_sample, ignoring_kernel_choice
from sidelong.compat.models._bands import around_own, by_bands, openfold_outer_product
from sidelong.compat.models._conditioned import Sublayer, in_float32_steps, swiglu, transform
from sidelong.compat.models._diffusion import denoiser, sampler
from sidelong.compat.models._layers import (
    Layer,
    add,
    affine,
    along_node,
    attend_as_openfold,
    bias_of,
    ones_for_dropout,
    openfold_attention,
    openfold_multiplication,
    update,
)
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Function, Model, Site


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Tensor | None = None,
    use_efficient_implementation: bool = True,
    inplace_safe: bool = False,
) -> Tensor:
    """`q` is already scaled. Protenix's efficient form follows autocast, and its other form stays in float32."""
    return attend(q, k, v, [attn_bias], scale=1.0, in_float32=not use_efficient_implementation)


def _overwrites(layer: Any, inplace_safe: bool, kernel: str) -> bool:
    """Whether the model's own multiplication would. Under cuEquivariance, its caller may still hold `z`."""
    return inplace_safe and (kernel == "torch" or layer.c_z != layer.c_hidden)


def _multiply(
    self: Any,
    z: Tensor,
    mask: Tensor | None = None,
    inplace_safe: bool = False,
    _add_with_inplace: bool = False,
    _inplace_chunk_size: int | None = None,
    triangle_multiplicative: str = "torch",
) -> Tensor:
    if inplace_safe and _add_with_inplace:
        return add(openfold_multiplication(self), z, mask, owned=_overwrites(self, True, triangle_multiplicative))
    return update(openfold_multiplication(self), z, mask)


def _transition(layer: Any) -> Layer:
    gate, hidden, output = map(affine, (layer.linear_no_bias_a, layer.linear_no_bias_b, layer.linear_no_bias))
    norm = layer.layernorm1
    return partial(transition, norm=affine(norm), gate=gate, hidden=hidden, output=output, eps=norm.eps)


def _feed_forward(self: Any, x: Tensor) -> Tensor:
    out = update(_transition(self), x)
    return out if self.training else out.to(x.dtype)


def _draws_in_triton(block: Any) -> str | None:
    is_on = block.training and sys.modules[f"{_MODULES}.fused_ops"].TRITON_FUSED_OPS_AVAILABLE
    return "FUSED_DROPOUT_RESIDUAL draws its own random numbers" if is_on else None


def _block(
    self: Any,
    s: Tensor | None,
    z: Tensor,
    pair_mask: Tensor | None,
    triangle_multiplicative: str = "torch",
    triangle_attention: str = "torch",
    inplace_safe: bool = False,
    chunk_size: int | None = None,
) -> tuple[Tensor | None, Tensor]:
    layers = (
        openfold_multiplication(self.tri_mul_out),
        openfold_multiplication(self.tri_mul_in),
        openfold_attention(self.tri_att_start),
        openfold_attention(self.tri_att_end, flipped=True),
    )
    drops = self.training and self.p_drop > 0 and not inplace_safe
    owned = _overwrites(self.tri_mul_out, inplace_safe, triangle_multiplicative)
    for layer in layers:
        scale = torch.nn.functional.dropout(ones_for_dropout(z, -3), self.p_drop) if drops else None
        z, owned = add(layer, z, pair_mask, along_node(layer, scale), owned=owned), True
    z = add(_transition(self.pair_transition), z, owned=True)
    if self.c_s > 0:
        s = add(_transition(self.single_transition), s + self.attention_pair_bias(a=s, s=None, z=z), owned=False)
    return s, z


def _with_fused_bias(own: Function) -> Function:
    def attention(
        self: Any, q: Tensor, kv: Tensor, z: Tensor, inplace_safe: bool = False, enable_efficient_fusion: bool = False
    ) -> Tensor:
        if enable_efficient_fusion:  # z is then normalised already, once for all the layers
            return own(self, q, kv, z, inplace_safe, enable_efficient_fusion)
        bias = bias_of(z, self.layernorm_z, self.linear_nobias_z)
        return self.attention(q_x=q, kv_x=kv, attn_bias=bias, inplace_safe=inplace_safe)

    return attention


def _pair_weighted_averaging(self: Any, m: Tensor, z: Tensor) -> Tensor:
    weights = bias_of(z, self.layernorm_z, self.linear_no_bias_z).softmax(-1)
    normed = self.layernorm_m(m)
    values = self.linear_no_bias_mv(normed).unflatten(-1, (self.n_heads, -1))
    averaged = torch.einsum("...hij,...sjhd->...sihd", weights, values)
    return self.linear_no_bias_out(self.linear_no_bias_mg(normed).sigmoid() * averaged.flatten(-2))


@partial(around_own, reads_weights=False)
def _pair_conditioning(
    own: Function, self: Any, relp_feature: Tensor, z_trunk: Tensor, inplace_safe: bool = False
) -> Tensor:
    def band(rows: slice) -> Tensor:
        return own(self, relp_feature[..., rows, :, :], z_trunk[..., rows, :, :], inplace_safe)

    return by_bands(band, z_trunk.shape[-3], 2 * z_trunk[..., 0, :, :].numel())


def _confidence_of_a_sample(own: Function) -> Function:
    """With `inplace_safe` these pairs are the sample's own copy. Naming PyTorch's kernel lets them be overwritten."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return own(self, *args, **kwargs | {"triangle_multiplicative": "torch"})

    return forward


def _diffusion_transformer(
    self: Any, a: Tensor, s: Tensor, z: Tensor, *, enable_efficient_fusion: bool = False, **_: Any
) -> Tensor:
    def attention(layer: Any, projected: Tensor) -> Tensor:
        norm, linear = layer.layernorm_z, layer.linear_nobias_z
        if enable_efficient_fusion:  # z is then normalised already, with its channels first
            bias = ((linear.weight * norm.weight) @ z.flatten(-2)).unflatten(-1, z.shape[-2:])
        else:
            bias = bias_of(z, norm, linear)
        return attend_side_by_side(projected, layer.attention.num_heads, [bias])

    def sublayer(adaln: Any, *rest: Any) -> Sublayer:
        return Sublayer(adaln.layernorm_s, adaln.linear_s, adaln.linear_nobias_s, *rest)

    sublayers = []
    for block in self.blocks:
        layer, mha, ff = (
            block.attention_pair_bias,
            block.attention_pair_bias.attention,
            block.conditioned_transition_block,
        )
        maps = mha.linear_q, mha.linear_k, mha.linear_v, mha.linear_g
        sublayers += [
            sublayer(layer.layernorm_a, layer.linear_a_last, maps, partial(attention, layer), mha.linear_o),
            sublayer(ff.adaln, ff.linear_s, (ff.linear_nobias_a1, ff.linear_nobias_a2), swiglu, ff.linear_nobias_b),
        ]
    return transform(a, s, sublayers)


def _is_over_tokens(transformer: Any, *_: Any, n_queries: int | None = None, **__: Any) -> bool:
    return n_queries is None and not transformer.blocks[0].attention_pair_bias.cross_attention_mode


_TRIANGLE = "protenix.model.triangular"
_MODULES = "protenix.model.modules"
_multiplication = if_plain(_multiply, without="triangle_multiplicative")

MODEL = Model(
    "protenix",
    "1.1.0 and 2.0.0",
    [
        Site(f"{_TRIANGLE}.layers:Attention.forward", "6af8e905", new=ignoring_kernel_choice),
        Site(f"{_TRIANGLE}.layers:Attention._prep_qkv", "2e1da314"),
        Site(f"{_TRIANGLE}.layers:Attention._wrap_up", "aaa3371e"),
        Site(f"{_TRIANGLE}.layers:_attention", "cd3b6e3b"),
        Site(f"{_TRIANGLE}.triangular:TriangleAttention.forward", "5e23d075", wrap=if_plain(attend_as_openfold)),
        Site(f"{_TRIANGLE}.triangular:TriangleAttention._chunk", "e954af3c"),
        Site(f"{_TRIANGLE}.triangular:chunk_layer", "4d10d673", wrap=chunk_each_sample),
        Site(f"{_TRIANGLE}.triangular:TriangleMultiplicativeUpdate.forward", "3feea461", wrap=_multiplication),
        Site(f"{_MODULES}.primitives:_attention", "a530f2fc", new=_attention),
        Site(f"{_MODULES}.primitives:_local_attention", "250c7bee"),
        Site(f"{_MODULES}.primitives:Attention.forward", "53cc42cd"),
        Site(f"{_MODULES}.primitives:Transition.forward", "e4161dd8", wrap=if_plain(_feed_forward)),
        Site(
            f"{_MODULES}.transformer:AttentionPairBias.standard_multihead_attention", "23c4089a", wrap=_with_fused_bias
        ),
        Site(f"{_MODULES}.pairformer:MSAPairWeightedAveraging.forward", "85250181", new=_pair_weighted_averaging),
        Site(
            f"{_MODULES}.pairformer:PairformerBlock.forward", "fe1b4c41", wrap=if_plain(_block, unless=_draws_in_triton)
        ),
        Site(f"{_TRIANGLE}.layers:OuterProductMean._opm", "6f7b94e8", wrap=openfold_outer_product),
        Site(f"{_MODULES}.diffusion:DiffusionConditioning.prepare_cache", "6acc3637", wrap=_pair_conditioning),
        Site(f"{_MODULES}.confidence:ConfidenceHead.forward", "f0281cb7"),
        Site(
            f"{_MODULES}.confidence:ConfidenceHead.memory_efficient_forward", "50a17291", wrap=_confidence_of_a_sample
        ),
        Site(f"{_MODULES}.fused_ops:dropout_add_rowwise", "0305148c"),
        Site(
            f"{_MODULES}.transformer:DiffusionTransformer.forward",
            "e62da98d",
            wrap=in_float32_steps(_diffusion_transformer, applies=_is_over_tokens),
        ),
        Site(f"{_MODULES}.transformer:DiffusionTransformerBlock.forward", "47899289"),
        Site(f"{_MODULES}.transformer:AttentionPairBias.forward", "6e6940c0"),
        Site(f"{_MODULES}.transformer:ConditionedTransitionBlock.forward", "d105dde5"),
        Site(f"{_MODULES}.primitives:AdaptiveLayerNorm.forward", "aa59d19a"),
        Site("protenix.model.protenix:sample_diffusion", "16ad15e1 dfa49560", wrap=sampler),
        Site(
            f"{_MODULES}.diffusion:DiffusionModule.forward", "54f706fb", wrap=denoiser("x_noisy", "t_hat_noise_level")
        ),
    ],
    # Its own LayerNorm compiles on import, as C++17, which new PyTorch refuses. A tape could not record it either.
    environment={"LAYERNORM_TYPE": "torch"},
)
