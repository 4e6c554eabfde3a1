"""Operations as models write them in plain PyTorch. Unlike `sidelong.reference`, these spend nothing on edge cases."""

import torch
from torch import Tensor


def pair_attention(
    q: Tensor, k: Tensor, v: Tensor, pair_bias: Tensor | None, key_mask: Tensor, *, gate: Tensor | None = None
) -> Tensor:
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    if pair_bias is not None:
        logits += pair_bias
    logits += additive(key_mask, logits.dtype)
    out = logits.softmax(-1, dtype=logits.dtype) @ v
    return out if gate is None else out * gate.sigmoid()


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as a term to add. It is finite, so that a hidden row is not NaN."""
    return torch.where(mask, 0.0, max(-1e9, torch.finfo(dtype).min / 2)).to(dtype)
