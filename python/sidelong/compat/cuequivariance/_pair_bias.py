"""cuEquivariance's attention of tokens under a bias from their pairs."""

from typing import Any

from torch import Tensor
from torch.nn.functional import layer_norm, linear, rms_norm

from sidelong._arguments import check_tensors
from sidelong._pair_attention import pair_attention
from sidelong._pair_layers import pair_bias
from sidelong.compat._bias import as_pair_bias

_NAME = "attention_pair_bias"


def attention_pair_bias(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_ln_a: Tensor,
    b_ln_a: Tensor | None,
    w_proj_q: Tensor,
    b_proj_q: Tensor | None,
    w_proj_k: Tensor,
    w_proj_v: Tensor,
    w_proj_g: Tensor,
    w_proj_o: Tensor,
    w_proj_z: Any = None,
    b_proj_o: Tensor | None = None,
    b_proj_z: Tensor | None = None,
    w_ln_z: Tensor | None = None,
    b_ln_z: Tensor | None = None,
    inf: float = 1e6,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
    *,
    b_proj_k: Tensor | None = None,
    b_proj_v: Tensor | None = None,
    w_ln_q: Tensor | None = None,
    b_ln_q: Tensor | None = None,
    w_ln_k: Tensor | None = None,
    b_ln_k: Tensor | None = None,
    b_proj_g: Tensor | None = None,
    norm_kind: str = "layer_norm",
) -> tuple[Tensor, Tensor | None]:
    """Replaces the function of this name in `cuequivariance_torch`.

    Args:
        single_repr: `[B * M, N, D]`. The `M` samples of an entry are adjacent, and share its pairs.
        pair_repr: `[B, N, N, width]`; or, if `is_cached_z_proj`, the bias itself, `[B, heads, N, N]`.
        mask: `[B, N]` or `[B * M, N]`. A key where it is 0 has `inf` taken off its logit.

    Returns:
        `[B * M, N, D]`, and the bias if `return_z_proj`, or else None.
    """
    required: dict[str, object] = {} if is_cached_z_proj else {"w_proj_z": w_proj_z}
    check_tensors(_NAME, {"single_repr": single_repr, "pair_repr": pair_repr, **required}, {"mask": mask})
    if norm_kind not in ("layer_norm", "rms_norm"):
        raise ValueError(f"{_NAME}: norm_kind must be 'layer_norm' or 'rms_norm', got {norm_kind!r}")
    rms = norm_kind == "rms_norm"
    if rms and any(bias is not None for bias in (b_ln_a, b_ln_z, b_ln_q, b_ln_k)):
        raise ValueError(f"{_NAME}: the norms' biases must be None with 'rms_norm', got a tensor")
    batch = _check_shapes(single_repr, pair_repr, mask, num_heads, w_proj_q)

    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight, bias = (None if each is None else each.to(x.dtype) for each in (weight, bias))
        return rms_norm(x, x.shape[-1:], weight, eps) if rms else layer_norm(x, x.shape[-1:], weight, bias, eps)

    def by_heads(x: Tensor, norm_weight: Tensor | None = None, norm_bias: Tensor | None = None) -> Tensor:
        if norm_weight is not None or norm_bias is not None:
            x = norm(x, norm_weight, norm_bias)
        return x.unflatten(0, (batch, -1)).unflatten(-1, (num_heads, -1)).transpose(-2, -3)

    bias = pair_repr
    if not is_cached_z_proj:
        bias = pair_bias(pair_repr, norm=(w_ln_z, b_ln_z), projection=(w_proj_z, b_proj_z), eps=eps, rms=rms)
    x = norm(single_repr, w_ln_a, b_ln_a)
    q = by_heads(linear(x, w_proj_q, b_proj_q), w_ln_q, b_ln_q)
    k = by_heads(linear(x, w_proj_k, b_proj_k), w_ln_k, b_ln_k)
    v, gate = by_heads(linear(x, w_proj_v, b_proj_v)), by_heads(linear(x, w_proj_g, b_proj_g))
    key_mask = None if mask is None else ((mask.float() - 1) * inf).unflatten(0, (batch, -1))[:, :, None, None]
    out = pair_attention(q, k, v, as_pair_bias(bias[:, None], q), key_mask, gate=gate, scale=attn_scale)
    return linear(out.transpose(-2, -3).flatten(-2).flatten(0, 1), w_proj_o, b_proj_o), bias if return_z_proj else None


def _check_shapes(single: Tensor, pair: Tensor, mask: Tensor | None, heads: int, query: Tensor) -> int:
    """Returns B."""
    if pair.dim() != 4 or pair.shape[0] == 0:
        raise ValueError(f"{_NAME}: pair_repr must have four axes and a batch of at least 1, got {list(pair.shape)}")
    batch, tokens = pair.shape[0], pair.shape[2]
    if single.dim() != 3 or single.shape[0] % batch != 0 or single.shape[1] != tokens:
        raise ValueError(f"{_NAME}: single_repr must have shape [{batch} * M, {tokens}, D], got {list(single.shape)}")
    if mask is not None and mask.shape not in ((batch, tokens), single.shape[:2]):
        raise ValueError(
            f"{_NAME}: mask must have shape {[batch, tokens]} or {list(single.shape[:2])}, got {list(mask.shape)}"
        )
    if heads < 1 or query.shape[0] % heads != 0:
        raise ValueError(f"{_NAME}: num_heads must divide w_proj_q's {query.shape[0]} rows, got {heads}")
    return batch
