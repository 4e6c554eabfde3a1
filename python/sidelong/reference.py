"""Each operation in plain PyTorch. These are the specification: the kernels are tested against them."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = ["pair_attention"]


def pair_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pair_bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    scale: float | None = None,
    empty: str = "zero",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """What `sidelong.pair_attention` computes."""
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if key_mask is not None and key_mask.dtype == torch.bool:
        key_mask = torch.where(key_mask, 0.0, -math.inf).to(q.dtype)

    # A softmax ignores a constant, but a logit added to -1e9 is rounded away. So take out the mask's largest
    # value, and the bias's where all of a query's are low enough to be a mask.
    offsets = []
    for term, below in ((pair_bias, -8192.0), (key_mask, math.inf)):
        if term is not None:
            largest = pad(torch.atleast_1d(term.detach()), (0, 1), value=-math.inf).amax(-1, keepdim=True)
            offsets.append(torch.where(largest.isfinite() & (largest < below), largest, 0.0))
            logits = logits + (term - offsets[-1])

    sees_nothing = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(sees_nothing, 0.0)
    weights = logits.softmax(-1)
    if empty == "zero":
        weights = weights.masked_fill(sees_nothing, 0.0)
    out = weights.to(v.dtype) @ v
    if gate is not None:
        out = out * gate.sigmoid()
    if not return_lse:
        return out
    lse = logits.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1, keepdim=True)
    return out, sum(offsets, lse).masked_fill(sees_nothing, -math.inf).squeeze(-1)
