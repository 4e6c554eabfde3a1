"""The parts of a diffusion step that Boltz-2 and BoltzGen share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from sidelong._arguments import autocast_type
from sidelong.compat.models._boltz_layers import attend_projected, key_mask_of
from sidelong.compat.models._conditioned import Sublayer, in_float32_steps, transform
from sidelong.compat.models._diffusion import is_in_sampler
from sidelong.compat.models._sites import Function, Site

_FLAT = 1e-5  # a singular value of this share of the largest may be rounding alone


def _key_windows(single: Tensor, indexing_matrix: Tensor, W: int, H: int) -> Tensor:
    """The `H` atoms around each window of `W`. The model picks them by a product, at a cost that is quadratic."""
    margin = (H - W) // 2
    windows = pad(single, (0, 0, margin, margin)).unfold(1, H, W).mT
    return windows.to(autocast_type(single) or single.dtype).contiguous()


def aligning_on_host(own: Function) -> Function:
    """For `Site.wrap`. Each step of the sampler has a 3 x 3 SVD, for which a GPU is many launches and several waits."""

    def align(*given: Tensor, **named: Any) -> Tensor:
        if named or not is_in_sampler() or any(x.requires_grad for x in given):
            return own(*given, **named)
        # Up to the SVD, this is queued while the denoiser still runs.
        points, weights = torch.stack(given[:2]), (given[2] * given[3])[..., None]
        centres = (points * weights).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True)
        moving, fixed = points - centres
        covariance = (moving.mT @ (weights * fixed)).float().cpu()
        u, spreads, v = torch.linalg.svd(covariance if covariance.isfinite().all() else torch.zeros_like(covariance))
        if any(least <= _FLAT * most for most, _, least in spreads.view(-1, 3).tolist()):
            return own(*given)  # which may warn that the rotation is not unique, or raise
        u[..., -1] *= (u.det() * v.det()).sign()[..., None]  # no reflection
        return moving @ (u @ v).to(moving.device) + centres[1]

    return align


def _gated_product(projected: Tensor) -> Tensor:
    first, gate, second = projected.chunk(3, -1)
    return silu(gate) * first * second


def _transformer(
    self: Any,
    a: Tensor,
    s: Tensor,
    bias: Tensor,
    mask: Tensor,
    to_keys: Callable[[Tensor], Tensor] | None = None,
    multiplicity: int = 1,
    use_uniform_bias: bool = False,
) -> Tensor:
    if to_keys is not None:
        mask = to_keys(mask[..., None])[..., 0]
    key_mask = key_mask_of(self.layers[0].pair_bias_attn, mask)

    def attention(layer: Any, bias: Tensor, projected: Tensor) -> Tensor:
        of_queries, of_keys = projected.chunk(2, -1)
        if to_keys is not None:  # the maps have no bias, so they commute with picking the keys
            of_keys = to_keys(of_keys)
        (q, gate), (k, v) = of_queries.chunk(2, -1), of_keys.chunk(2, -1)
        return attend_projected(layer, (q, k, v, gate), bias, key_mask, multiplicity)

    def sublayer(adaln: Any, gate: Any, *rest: Any) -> Sublayer:
        return Sublayer(adaln.s_norm, adaln.s_scale, adaln.s_bias, gate[0], *rest)

    sublayers = []
    bias, depth = bias.movedim(-1, 1), len(self.layers)
    for block, own_bias in zip(self.layers, [bias] * depth if use_uniform_bias else bias.chunk(depth, 1), strict=True):
        layer, transition = block.pair_bias_attn, block.transition
        maps, core = (layer.proj_q, layer.proj_g, layer.proj_k, layer.proj_v), partial(attention, layer, own_bias)
        sublayers.append(sublayer(block.adaln, block.output_projection, maps, core, layer.proj_o))
        hidden = transition.swish_gate[0], transition.a_to_b
        sublayers.append(
            sublayer(transition.adaln, transition.output_projection, hidden, _gated_product, transition.b_to_a)
        )
    return transform(a, s, sublayers)


def _has_no_last_norms(transformer: Any, *_: Any, **__: Any) -> bool:
    return all(isinstance(block.post_lnorm, torch.nn.Identity) for block in transformer.layers)


def sites(encoders: str, transformers: str, fingerprints: tuple[str, str]) -> list[Site]:
    """The arguments name the package's two modules, and give the fingerprints of its transformer and its layer."""
    fused = in_float32_steps(_transformer, applies=_has_no_last_norms)
    return [
        Site(f"{encoders}:single_to_keys", "e0c127c3", new=_key_windows),
        Site(f"{encoders}:get_indexing_matrix", "defd065d"),
        Site(f"{transformers}:DiffusionTransformer.forward", fingerprints[0], wrap=fused),
        Site(f"{transformers}:DiffusionTransformerLayer.forward", fingerprints[1]),
        Site(f"{transformers}:ConditionedTransitionBlock.forward", "1e616761"),
        Site(f"{transformers}:AdaLN.forward", "e6b0dc44"),
        Site(f"{transformers}:SwiGLU.forward", "6fb024d4"),
    ]
