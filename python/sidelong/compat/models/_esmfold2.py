"""ESMFold2, in Transformers. Its trunk is multiplication and transitions alone."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidelong._pair_layers import transition, triangle_multiplication
from sidelong.compat.models._layers import Layer, add, affine, bias_of, halves, update
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Model, Site


def _multiplication(layer: Any) -> Layer:
    a, b, a_gate, b_gate = layer.proj_bundle.weight.chunk(4)
    return partial(
        triangle_multiplication,
        direction=layer.flow,
        norm_in=affine(layer.norm_start),
        a=a,
        a_gate=a_gate,
        b=b,
        b_gate=b_gate,
        norm_out=affine(layer.norm_mix),
        output=affine(layer.proj_emit),
        output_gate=affine(layer.proj_gate),
        eps=layer.norm_start.eps,
    )


def _transition(layer: Any) -> Layer:
    gate, hidden = halves(layer.mlp.gate_up_proj)
    output = affine(layer.mlp.down_proj)
    return partial(transition, norm=affine(layer.norm), gate=gate, hidden=hidden, output=output, eps=layer.norm.eps)


def _multiply(self: Any, pair_grid: Tensor, visibility: Tensor | None = None) -> Tensor:
    return update(_multiplication(self), pair_grid, visibility)


def _add_transition(self: Any, hidden_states: Tensor) -> Tensor:
    return add(_transition(self), hidden_states, owned=False)


def _block(self: Any, pair_states: Tensor, pair_attention_mask: Tensor | None = None) -> Tensor:
    z = add(_multiplication(self.tri_mul_out), pair_states, pair_attention_mask, owned=False)
    z = add(_multiplication(self.tri_mul_in), z, pair_attention_mask, owned=True)
    return add(_transition(self.pair_transition), z, owned=True)


def _hide(bias: Tensor, visible: Tensor) -> Tensor:
    return bias.masked_fill(~visible, torch.finfo(bias.dtype).min)


def _pair_weighted_averaging(self: Any, msa_states: Tensor, pair_states: Tensor, pair_attention_mask: Tensor) -> Tensor:
    bias = _hide(bias_of(pair_states, self.bias_norm, self.bias_proj), pair_attention_mask[:, None])
    normed = self.norm_single(msa_states)
    values = self.v_proj(normed).unflatten(-1, (self.num_attention_heads, -1))
    averaged = torch.einsum("bhij,bjshd->bishd", bias.softmax(-1, torch.float32).to(bias.dtype), values)
    return self.o_proj(self.gate_proj(normed).sigmoid() * averaged.flatten(-2))


def _diffusion_bias(self: Any, pair_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    bias = bias_of(pair_states, self.pair_norm, self.pair_bias_proj)
    return bias if attention_mask is None else _hide(bias, attention_mask[:, None, None])


_CLASS = "transformers.models.esmfold2.modeling_esmfold2:EsmFold2"

MODEL = Model(
    "transformers",
    "5.17 to 5.27",
    [
        Site(f"{_CLASS}TriangleMultiplicativeUpdate.forward", "d8398437", wrap=if_plain(_multiply)),
        Site(f"{_CLASS}TriangleMultiplicativeUpdate._triangular_contract", "f27df5d7"),
        Site(f"{_CLASS}SwiGLU.forward", "eac4ca9d"),
        Site(f"{_CLASS}Transition.forward", "2db86e1b", wrap=if_plain(_add_transition)),
        Site(f"{_CLASS}PairUpdateLayer.forward", "91857bd0", wrap=if_plain(_block)),
        Site(f"{_CLASS}MSAPairWeightedAveraging.forward", "786d1d78", new=_pair_weighted_averaging),
        Site(f"{_CLASS}DiffusionLayer.compute_pair_bias", "27fffd67", new=_diffusion_bias),
    ],
)
