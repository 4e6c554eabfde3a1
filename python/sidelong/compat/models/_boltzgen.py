"""BoltzGen, which has its own copy of Boltz-2's layers."""

from sidelong.compat.models import _boltz_layers as shared
from sidelong.compat.models._attention import chunk_each_sample
from sidelong.compat.models._diffusion import denoiser, sampler
from sidelong.compat.models._layers import attend_as_openfold
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Model, Site

_LAYERS = "boltzgen.model.layers"
_TRIANGLE = f"{_LAYERS}.triangular_attention"
_DIFFUSION = "boltzgen.model.modules.diffusion"

MODEL = Model(
    "boltzgen",
    "0.3.2",
    [
        Site(f"{_TRIANGLE}.primitives:Attention.forward", "446859de", new=shared.triangle),
        Site(f"{_TRIANGLE}.primitives:Attention._prep_qkv", "2e1da314"),
        Site(f"{_TRIANGLE}.primitives:Attention._wrap_up", "aaa3371e"),
        Site(f"{_TRIANGLE}.primitives:_attention", "cd3b6e3b"),
        Site(f"{_TRIANGLE}.attention:TriangleAttention.forward", "3447daad", wrap=if_plain(attend_as_openfold)),
        Site(f"{_TRIANGLE}.attention:TriangleAttention._chunk", "b4a28a10"),
        Site(f"{_TRIANGLE}.attention:chunk_layer", "4d10d673", wrap=chunk_each_sample),
        Site(f"{_LAYERS}.attention:AttentionPairBias.forward", "45bf3f1c", new=shared.single_attention),
        Site(f"{_LAYERS}.triangular:TriangleMultiplicationOutgoing.forward", "a9f1b442", wrap=shared.outgoing),
        Site(f"{_LAYERS}.triangular:TriangleMultiplicationIncoming.forward", "22473aba", wrap=shared.incoming),
        Site(f"{_LAYERS}.transition:Transition.forward", "3f5d9740", wrap=shared.any_transition),
        Site(f"{_LAYERS}.pair_averaging:PairWeightedAveraging.forward", "0318e7a7", new=shared.pair_weighted_averaging),
        Site(f"{_LAYERS}.dropout:get_dropout_mask", "a3b8364b"),
        Site(f"{_LAYERS}.pairformer:PairformerLayer.forward", "7a14b3a3", wrap=shared.block),
        Site(f"{_LAYERS}.pairformer:PairformerNoSeqLayer.forward", "f816a459", wrap=shared.pair_block),
        Site(f"{_DIFFUSION}:AtomDiffusion.sample", "ceaba12b", wrap=sampler),
        Site(f"{_DIFFUSION}:DiffusionModule.forward", "e1d4f702", wrap=denoiser("r_noisy", "times")),
    ],
)
