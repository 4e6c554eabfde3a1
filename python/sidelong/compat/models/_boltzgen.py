"""BoltzGen, which has its own copy of Boltz-2's layers."""

from sidelong.compat.models import _boltz_diffusion, _miniformer
from sidelong.compat.models import _boltz_layers as shared
from sidelong.compat.models._diffusion import denoiser, sampler
from sidelong.compat.models._padding import with_one_mask
from sidelong.compat.models._sites import Model, Site

_LAYERS = "boltzgen.model.layers"
_MODULES = "boltzgen.model.modules"
_DIFFUSION = f"{_MODULES}.diffusion"

MODEL = Model(
    "boltzgen",
    "0.3.2",
    [
        *shared.triangle_attention_sites(_LAYERS),
        Site(f"{_LAYERS}.attention:AttentionPairBias.forward", "45bf3f1c", new=shared.single_attention),
        Site(f"{_LAYERS}.triangular:TriangleMultiplicationOutgoing.forward", "a9f1b442", wrap=shared.outgoing),
        Site(f"{_LAYERS}.triangular:TriangleMultiplicationIncoming.forward", "22473aba", wrap=shared.incoming),
        Site(f"{_LAYERS}.transition:Transition.forward", "3f5d9740", wrap=shared.any_transition),
        Site(f"{_LAYERS}.pair_averaging:PairWeightedAveraging.forward", "0318e7a7", new=shared.pair_weighted_averaging),
        Site(f"{_LAYERS}.dropout:get_dropout_mask", "a3b8364b"),
        Site(f"{_LAYERS}.pairformer:PairformerLayer.forward", "7a14b3a3", wrap=shared.block),
        Site(f"{_LAYERS}.pairformer:PairformerNoSeqLayer.forward", "f816a459", wrap=shared.pair_block),
        Site(f"{_LAYERS}.pairformer:PairformerModule.forward", "d25edba7", wrap=with_one_mask),
        Site(f"{_LAYERS}.triangular:MiniTriangularUpdate.forward", "ac4b6efc", wrap=_miniformer.multiplication),
        Site(f"{_LAYERS}.dropout:get_dropout_mask_rowise", "44e94fe8"),
        Site(f"{_LAYERS}.miniformer:MiniformerLayer.forward", "e4e0e9d4", wrap=_miniformer.block),
        Site(f"{_LAYERS}.miniformer:MiniformerNoSeqLayer.forward", "f7361ad3", wrap=_miniformer.pair_block),
        *_boltz_diffusion.sites(f"{_MODULES}.encoders", f"{_MODULES}.transformers", ("1cc9abf4", "4ebfb371")),
        Site(f"{_DIFFUSION}:AtomDiffusion.sample", "ceaba12b", wrap=sampler),
        Site(f"{_DIFFUSION}:DiffusionModule.forward", "e1d4f702", wrap=denoiser("r_noisy", "times")),
    ],
)
