"""Each operation in plain PyTorch. These are the specification: the kernels are tested against them."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad, rms_norm

__all__ = ["pair_attention", "residual_add", "residual_norm", "softmax"]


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


def softmax(
    x: Tensor,
    *,
    scale: float = 1.0,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    align: str = "bottom_right",
) -> Tensor:
    """What `sidelong.softmax` computes."""
    queries, keys = (1, *x.shape)[-2:]
    diagonal = torch.arange(queries, device=x.device)[:, None] + (keys - queries if align == "bottom_right" else 0)
    distance = (torch.arange(keys, device=x.device) - diagonal).view(x.shape[-2:])
    left, right = (math.inf if side is None or side == -1 else side for side in window or (None, None))
    hidden = (distance < -left) | (distance > (0 if causal else right))
    if mask is not None:
        hidden = hidden | (~mask if mask.dtype == torch.bool else mask.isneginf())

    logits = x.masked_fill(hidden, 0.0) * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    if mask is not None and mask.dtype != torch.bool:
        logits = (logits + mask).to(x.dtype)
    logits = logits.masked_fill(hidden, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.to(x.dtype)[:, None, None].expand(*x.shape[:-1], 1)], -1)
    sees_nothing = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(sees_nothing, 0.0).softmax(-1)[..., :keys]
    return weights.masked_fill(hidden | sees_nothing, 0.0)


def _full_types(terms: Sequence[Tensor]) -> list[torch.dtype]:
    return [term.dtype for term in terms if term.dim() == max(each.dim() for each in terms)]


def residual_add(terms: Sequence[Tensor], scales: Sequence[float] | None = None) -> Tensor:
    """What `sidelong.residual_add` computes."""
    scaled = terms if scales is None else [scale * term for scale, term in zip(scales, terms, strict=True)]
    return reduce(torch.add, scaled).to(reduce(torch.promote_types, _full_types(terms)))


def residual_norm(
    terms: Sequence[Tensor],
    scales: Sequence[float] | None = None,
    *,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    rms: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """What `sidelong.residual_norm` computes."""
    total = residual_add(terms, scales)
    normed = (rms_norm if rms else layer_norm)(total, total.shape[-1:], eps=eps) * weight
    if bias is not None:
        normed = normed + bias
    return normed.to(dtype or min(_full_types(terms), key=lambda each: each.itemsize)), total
