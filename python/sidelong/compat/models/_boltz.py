"""Boltz-1 and Boltz-2. Each has its own layer for single, diffusion and atom attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from sidelong.compat.models._attention import (
    attend,
    chunk_each_sample,
    gated_attention,
    join_heads,
    spare_cuequivariance,
    split_heads,
)
from sidelong.compat.models._sites import Model, Site


def _triangle(
    self: Any, q_x: Tensor, kv_x: Tensor, tri_bias: Tensor, mask_bias: Tensor, mask: Tensor, use_kernels: bool = False
) -> Tensor:
    return gated_attention(self, q_x, kv_x, [mask_bias, tri_bias])


def _attend_samples(layer: Any, queries: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, samples: int) -> Tensor:
    """The first axis is batch times samples, except in the bias. A batch's samples become rows that share it."""
    projected = layer.proj_q(queries), layer.proj_k(keys), layer.proj_v(keys), layer.proj_g(queries)
    q, k, v, gate = (split_heads(x, layer.num_heads).unflatten(0, (-1, samples)) for x in projected)
    key_mask = (layer.inf * (mask.float() - 1)).expand(len(queries), -1).unflatten(0, (-1, samples))
    out = attend(q, k, v, [bias[:, None], key_mask[:, :, None, None]], gate, in_float32=True)
    return layer.proj_o(join_heads(out.flatten(0, 1)))


def _boltz2(self: Any, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor, multiplicity: int = 1) -> Tensor:
    return _attend_samples(self, s, k_in, self.proj_z(z), mask, multiplicity)


def _boltz1(
    self: Any,
    s: Tensor,
    z: Tensor,
    mask: Tensor,
    multiplicity: int = 1,
    to_keys: Callable[[Tensor], Tensor] | None = None,
    model_cache: dict[str, Tensor] | None = None,
) -> Tensor:
    queries = keys = self.norm_s(s) if self.initial_norm else s
    if to_keys is not None:
        keys, mask = to_keys(queries), to_keys(mask[..., None])[..., 0]
    cache = {} if model_cache is None else model_cache
    if "z" not in cache:
        cache["z"] = self.proj_z(z)
    return _attend_samples(self, queries, keys, cache["z"], mask, multiplicity)


_LAYERS = "boltz.model.layers"
_TRIANGLE = f"{_LAYERS}.triangular_attention"
_multiplication = partial(spare_cuequivariance, argument="use_kernels", asked=True, plain=False)

MODEL = Model(
    "boltz",
    "2.2.0 and 2.2.1",
    [
        Site(f"{_TRIANGLE}.primitives:Attention.forward", "446859de", new=_triangle),
        Site(f"{_TRIANGLE}.primitives:Attention._prep_qkv", "2e1da314"),
        Site(f"{_TRIANGLE}.primitives:Attention._wrap_up", "aaa3371e"),
        Site(f"{_TRIANGLE}.primitives:_attention", "cd3b6e3b"),
        Site(f"{_TRIANGLE}.attention:TriangleAttention.forward", "3447daad"),
        Site(f"{_TRIANGLE}.attention:TriangleAttention._chunk", "b4a28a10"),
        Site(f"{_TRIANGLE}.attention:chunk_layer", "4d10d673", wrap=chunk_each_sample),
        Site(f"{_LAYERS}.attention:AttentionPairBias.forward", "dd37bacd", new=_boltz1),
        Site(f"{_LAYERS}.attentionv2:AttentionPairBias.forward", "d8b10926", new=_boltz2),
        Site(f"{_LAYERS}.triangular_mult:TriangleMultiplicationOutgoing.forward", "f5fa0d84", wrap=_multiplication),
        Site(f"{_LAYERS}.triangular_mult:TriangleMultiplicationIncoming.forward", "fb4cf266", wrap=_multiplication),
    ],
)
