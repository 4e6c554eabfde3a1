"""ESMFold, in Transformers."""

from functools import partial
from typing import Any

from torch import Tensor

from sidelong._pair_attention import pair_attention
from sidelong._pair_layers import transition
from sidelong.compat._bias import as_pair_bias
from sidelong.compat.models._attention import chunk_each_sample, ignoring_kernel_choice, join_heads, split_heads
from sidelong.compat.models._calls import count
from sidelong.compat.models._layers import (
    add,
    affine,
    attend_as_openfold,
    bias_of,
    multiply_as_openfold,
    ones_for_dropout,
    openfold_attention,
    openfold_multiplication,
    shared_dropout,
)
from sidelong.compat.models._plain import if_plain
from sidelong.compat.models._sites import Model, Site


def _sequence(
    self: Any, x: Tensor, mask: Tensor | None = None, bias: Tensor | None = None, indices: object = None
) -> tuple[Tensor, None]:
    """The original also returns the attention weights, which the trunk drops."""
    x = x[:, None]  # one row
    q, k, v = split_heads(self.proj(x), self.num_heads).chunk(3, -1)
    count("pair_attention")
    out = pair_attention(
        q,
        k,
        v,
        None if bias is None else as_pair_bias(bias.movedim(-1, 1)[:, None], q),
        None if mask is None else mask.bool()[:, None, None, None],
        gate=split_heads(self.g_proj(x), self.num_heads) if self.gated else None,
        scale=self.rescale_factor,
    )
    return self.o_proj(join_heads(out[:, 0])), None


def _add_transition(self: Any, x: Tensor, owned: bool = False) -> Tensor:
    norm, hidden, _, output, dropout = self.mlp
    layer = partial(
        transition, norm=affine(norm), hidden=affine(hidden), gate=None, output=affine(output), eps=norm.eps
    )
    scale = dropout(ones_for_dropout(x)) if dropout.training and dropout.p > 0 else None
    return add(layer, x, scale=scale, owned=owned)


def _pair_to_sequence(self: Any, pairwise_state: Tensor) -> Tensor:
    return bias_of(pairwise_state, self.layernorm, self.linear).movedim(1, -1)


def _block(
    self: Any, sequence_state: Tensor, pairwise_state: Tensor, mask: Tensor | None = None, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    bias = self.pair_to_sequence(pairwise_state)
    attended = self.seq_attention(self.layernorm_1(sequence_state), mask=mask, bias=bias)[0]
    s = self.mlp_seq(sequence_state + self.drop(attended))
    z = pairwise_state + self.sequence_to_pair(s)
    pair_mask = None if mask is None else mask[:, :, None] * mask[:, None]
    for layer, dropout in (
        (openfold_multiplication(self.tri_mul_out), self.row_drop),
        (openfold_multiplication(self.tri_mul_in), self.col_drop),
        (openfold_attention(self.tri_att_start), self.row_drop),
        (openfold_attention(self.tri_att_end), self.col_drop),
    ):
        z = add(layer, z, pair_mask, shared_dropout(dropout, z), owned=True)
    return s, _add_transition(self.mlp_pair, z, owned=True)


_MODULE = "transformers.models.esm.modeling_esmfold"

MODEL = Model(
    "transformers",
    "4.57 to 5.27",
    [
        Site(f"{_MODULE}:EsmFoldAttention.forward", "28e6ab41", new=ignoring_kernel_choice),
        Site(f"{_MODULE}:EsmFoldAttention._prep_qkv", "42ff12eb"),
        Site(f"{_MODULE}:EsmFoldAttention._wrap_up", "aaa3371e"),
        Site(f"{_MODULE}:EsmFoldTriangleAttention.forward", "635c56c7", wrap=if_plain(attend_as_openfold)),
        Site(f"{_MODULE}:EsmFoldTriangleAttention._chunk", "1e782c8c"),
        Site(f"{_MODULE}:chunk_layer", "3f1103db", wrap=chunk_each_sample),
        Site(f"{_MODULE}:EsmFoldSelfAttention.forward", "81881ca6", new=_sequence),
        Site(f"{_MODULE}:EsmFoldTriangularSelfAttentionBlock.forward", "d3e99ba6", wrap=if_plain(_block)),
        Site(
            f"{_MODULE}:EsmFoldTriangleMultiplicativeUpdate.forward",
            "e533dfde c86615f5 cf065cc8",
            wrap=if_plain(multiply_as_openfold),
        ),
        Site(f"{_MODULE}:EsmFoldResidueMLP.forward", "cf5b3ed9", wrap=if_plain(_add_transition)),
        Site(f"{_MODULE}:EsmFoldPairToSequence.forward", "f9484fcf", new=_pair_to_sequence),
        Site(f"{_MODULE}:EsmFoldDropout.forward", "a14a3e5b"),
    ],
)
