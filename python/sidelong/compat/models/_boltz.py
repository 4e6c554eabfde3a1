"""Boltz-1 and Boltz-2. Each has its own blocks, and its own layer for single, diffusion and atom attention."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sidelong.compat.models import _boltz_diffusion
from sidelong.compat.models import _boltz_layers as shared
from sidelong.compat.models import _boltz_memory as lean
from sidelong.compat.models._diffusion import denoiser, sampler
from sidelong.compat.models._layers import add
from sidelong.compat.models._padding import with_one_mask
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Model, Site


def _boltz1_attention(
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
        cache["z"] = shared.project_bias(self, z)
    return shared.attend_samples(self, queries, keys, cache["z"], mask, multiplicity)


def _boltz1_block(
    self: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    z = shared.update_pairs(self, z, pair_mask, self.dropout, self.transition_z)
    if not self.no_update_s:
        s = add(shared.transition_of(self.transition_s), s + self.attention(s, z, mask), owned=False)
    return s, z


def _boltz1_msa_block(
    self: Any,
    z: Tensor,
    m: Tensor,
    token_mask: Tensor,
    msa_mask: Tensor,
    chunk_heads_pwa: bool = False,
    chunk_size_transition_z: int | None = None,
    chunk_size_transition_msa: int | None = None,
    chunk_size_outer_product: int | None = None,
    *_: Any,
    **__: Any,
) -> tuple[Tensor, Tensor]:
    scale = shared.draw_dropout(self, self.msa_dropout, m)
    m = m.addcmul(scale, self.pair_weighted_averaging(m, z, token_mask, chunk_heads_pwa))
    m = add(shared.transition_of(self.msa_transition), m, owned=True)
    z = z + self.outer_product_mean(m, msa_mask, chunk_size_outer_product)
    return shared.update_pairs(self, z, token_mask, self.z_dropout, self.z_transition, owned=True), m


_denoiser = denoiser("r_noisy", "times")
_LAYERS = "boltz.model.layers"
_MODULES = "boltz.model.modules"

MODEL = Model(
    "boltz",
    "2.2.0 and 2.2.1",
    [
        *shared.triangle_attention_sites(_LAYERS),
        Site(f"{_LAYERS}.attention:AttentionPairBias.forward", "dd37bacd", new=_boltz1_attention),
        Site(f"{_LAYERS}.attentionv2:AttentionPairBias.forward", "d8b10926", new=shared.single_attention),
        Site(f"{_LAYERS}.triangular_mult:TriangleMultiplicationOutgoing.forward", "f5fa0d84", wrap=shared.outgoing),
        Site(f"{_LAYERS}.triangular_mult:TriangleMultiplicationIncoming.forward", "fb4cf266", wrap=shared.incoming),
        Site(f"{_LAYERS}.transition:Transition.forward", "3f5d9740", wrap=shared.any_transition),
        Site(f"{_LAYERS}.pair_averaging:PairWeightedAveraging.forward", "dbc3b9c9", new=shared.pair_weighted_averaging),
        Site(f"{_LAYERS}.dropout:get_dropout_mask", f"{shared.DROPOUT_OF_ONES} a3b8364b"),
        Site(f"{_LAYERS}.pairformer:PairformerLayer.forward", "a2ccbde4", wrap=shared.block),
        Site(f"{_LAYERS}.pairformer:PairformerNoSeqLayer.forward", "a619e62f", wrap=shared.pair_block),
        Site(f"{_MODULES}.trunk:PairformerLayer.forward", "42aefb07", wrap=if_plain(_boltz1_block)),
        Site(f"{_MODULES}.trunk:PairformerModule.forward", "e5f2bf06", wrap=with_one_mask),
        Site(f"{_MODULES}.trunk:MSALayer.forward", "68983bf1", wrap=if_plain(_boltz1_msa_block)),
        Site(f"{_MODULES}.diffusion:AtomDiffusion.sample", "90f48a39", wrap=sampler),
        Site(f"{_MODULES}.diffusion:weighted_rigid_align", "9297cb5d", wrap=_boltz_diffusion.aligning_on_host),
        Site(f"{_MODULES}.diffusion:DiffusionModule.forward", "a958d16d", wrap=_denoiser),
        Site(f"{_MODULES}.diffusionv2:AtomDiffusion.sample", "71be7d96", wrap=sampler),
        Site(f"{_MODULES}.diffusionv2:weighted_rigid_align", "9ee6e098", wrap=_boltz_diffusion.aligning_on_host),
        Site(
            f"{_MODULES}.diffusionv2:DiffusionModule.forward",
            "a4c5db7e",
            wrap=lambda own: _denoiser(lean.converting_biases_by_layer(own)),
        ),
        *_boltz_diffusion.sites(f"{_MODULES}.encodersv2", f"{_MODULES}.transformersv2", ("2de2e59c", "0e6aab92")),
        Site(f"{_LAYERS}.pairformer:PairformerModule.forward", "32a822de", wrap=lean.pairformer),
        Site(f"{_LAYERS}.outer_product_mean:OuterProductMean.forward", "062c7c65", wrap=lean.outer_product_mean),
        Site(f"{_MODULES}.encodersv2:RelativePositionEncoder.forward", "096ecff9", wrap=lean.relative_positions),
        Site(f"{_MODULES}.encodersv2:PairwiseConditioning.forward", "4cf0bbef", wrap=lean.pairwise_conditioning),
        Site(f"{_MODULES}.trunkv2:ContactConditioning.forward", "13cedbfb", wrap=lean.contact_conditioning),
        Site(
            f"{_MODULES}.diffusion_conditioning:DiffusionConditioning.forward",
            "ead1dd9c",
            wrap=lean.diffusion_conditioning,
        ),
        Site(f"{_MODULES}.confidencev2:ConfidenceModule.forward", "bae23c15", wrap=lean.confidence),
        Site(f"{_MODULES}.confidencev2:ConfidenceHeads.forward", "22fa35a4"),
    ],
)
