"""OpenFold3. One layer serves its triangle, single, diffusion, atom and MSA attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sidelong.compat.models._attention import attend, chunk_each_sample, gated_attention
from sidelong.compat.models._sites import Model, Site


def _forward(
    self: Any,
    q_x: Tensor,
    kv_x: Tensor,
    biases: Sequence[Tensor] | None = None,
    *,
    use_high_precision: bool = False,
    **_kernel_choice: Any,
) -> Tensor:
    return gated_attention(self, q_x, kv_x, biases, in_float32=use_high_precision)


def _unchunked(query: Tensor, key: Tensor, value: Tensor, biases: Sequence[Tensor | None], **_chunking: Any) -> Tensor:
    return attend(query, key, value, biases, scale=1.0).transpose(-2, -3)


_PRIMITIVES = "openfold3.core.model.primitives.attention"
_LAYERS = "openfold3.core.model.layers"

MODEL = Model(
    "openfold3",
    "0.5.0 and 0.5.1",
    [
        Site(f"{_PRIMITIVES}:Attention.forward", "cc49e351", new=_forward),
        Site(f"{_PRIMITIVES}:Attention._prep_qkv", "2e1da314"),
        Site(f"{_PRIMITIVES}:Attention._wrap_up", "aaa3371e"),
        Site(f"{_PRIMITIVES}:_attention", "0414398e"),
        Site(f"{_LAYERS}.triangular_attention:TriangleAttention.forward", "c49ca337"),
        Site(f"{_LAYERS}.triangular_attention:TriangleAttention._chunk", "e5976f1b"),
        Site(f"{_LAYERS}.triangular_attention:chunk_layer", "89b7abde", wrap=chunk_each_sample),
        Site(f"{_LAYERS}.attention_pair_bias:AttentionPairBias.forward", "12f475fb"),
        Site(f"{_LAYERS}.attention_pair_bias:CrossAttentionPairBias.forward", "1a686204"),
        Site(f"{_LAYERS}.attention_pair_bias:DiffusionAttentionPairBias.forward", "7ced48de"),
        Site(f"{_LAYERS}.msa:MSAAttention.forward", "fa71aa5a"),
        Site(f"{_LAYERS}.msa:attention_chunked_trainable", "93021a34", new=_unchunked),
    ],
)
