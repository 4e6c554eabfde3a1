"""ESMFold, in Transformers."""

from typing import Any

from torch import Tensor

from sidelong._pair_attention import pair_attention
from sidelong.compat._bias import as_pair_bias
from sidelong.compat.models._attention import chunk_each_sample, ignoring_kernel_choice, join_heads, split_heads
from sidelong.compat.models._sites import Model, Site


def _sequence(
    self: Any, x: Tensor, mask: Tensor | None = None, bias: Tensor | None = None, indices: object = None
) -> tuple[Tensor, None]:
    """The original also returns the attention weights, which the trunk drops."""
    x = x[:, None]  # one row
    q, k, v = split_heads(self.proj(x), self.num_heads).chunk(3, -1)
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


_MODULE = "transformers.models.esm.modeling_esmfold"

MODEL = Model(
    "transformers",
    "4.57 to 5.27",
    [
        Site(f"{_MODULE}:EsmFoldAttention.forward", "28e6ab41", new=ignoring_kernel_choice),
        Site(f"{_MODULE}:EsmFoldAttention._prep_qkv", "42ff12eb"),
        Site(f"{_MODULE}:EsmFoldAttention._wrap_up", "aaa3371e"),
        Site(f"{_MODULE}:EsmFoldTriangleAttention.forward", "635c56c7"),
        Site(f"{_MODULE}:EsmFoldTriangleAttention._chunk", "1e782c8c"),
        Site(f"{_MODULE}:chunk_layer", "3f1103db", wrap=chunk_each_sample),
        Site(f"{_MODULE}:EsmFoldSelfAttention.forward", "81881ca6", new=_sequence),
        Site(f"{_MODULE}:EsmFoldTriangularSelfAttentionBlock.forward", "d3e99ba6"),
    ],
)
