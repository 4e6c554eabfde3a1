"""`attn_implementation="sidelong"` for Hugging Face Transformers 5.

Call `install()` before loading a model.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask

import sidelong
from sidelong import _kernels
from sidelong._arguments import autocast_type, needs_grad
from sidelong.compat._bias import as_pair_bias
from sidelong.compat._transformers_models import check_calls_interface, refuse_in_tables, upcasts_scores

__all__ = ["calls", "install"]

calls: Counter[str] = Counter()
"""How many attention layers each operation has run, by its name. Compiled code is not counted."""

# Keywords that change the result, and that neither operation can express.
_REFUSED = {"sinks": "a sink for each query", "indices": "sparse attention", "block_indices": "sparse attention"}

# The masks that hold causality and nothing else, each with the version counter that it had when it was made.
_causal_masks = WeakIdKeyDictionary()

_constant_when_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.assume_constant_result


def install() -> None:
    """Makes "sidelong" a value of `attn_implementation`."""
    AttentionInterface.register("sidelong", _attend)
    AttentionMaskInterface.register("sidelong", _make_mask)
    refuse_in_tables()


def _make_mask(*, config: Any, q_length: int, **arguments: Any) -> Tensor | None:
    """Eager attention's mask, which every model understands: it may slice it, add to it, or attend with it itself."""
    _check_model(type(config))
    arguments["config"] = config
    if arguments.get("mask_function") is bidirectional_mask_function:
        # A mask of padding alone is one query's, expanded. Its stride of 0 tells `_attend` so.
        mask = eager_mask(q_length=1, **arguments)
        return None if mask is None else mask.expand(-1, -1, q_length, -1)
    arguments["q_length"] = q_length
    if torch.compiler.is_compiling():
        return eager_mask(**arguments)

    with torch.inference_mode(False):  # or the mask would have no version counter
        mask = eager_mask(**arguments)
    # SDPA's mask is None where a causal flag can stand for it.
    if mask is not None and q_length > 1 and q_length == arguments["kv_length"] and sdpa_mask(**arguments) is None:
        _causal_masks[mask] = mask._version
    return mask


def _is_only_causal(mask: Tensor) -> bool:
    """Whether this is a causal mask that the model has passed on untouched. The kernel then need not read it."""
    return not torch.compiler.is_compiling() and mask in _causal_masks and _causal_masks[mask] == mask._version


@_constant_when_compiled
def _check_model(config_class: type) -> None:
    check_calls_interface(config_class)


@_constant_when_compiled
def _upcasts(layer_class: type) -> bool:
    return upcasts_scores(layer_class)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, length, dim]`. Returns `[batch, queries, heads, dim]`, and the weights if it made them."""
    if attention_mask is None:  # a layer that is called by itself, with no model to make its mask
        causal = query.shape[2] > 1 and bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    else:
        causal = _is_only_causal(attention_mask) and attention_mask.shape[2:] == (query.shape[2], key.shape[2])
        attention_mask = None if causal else attention_mask
    _refuse_unsupported(query, key, attention_mask, others)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    dropout = dropout if module.training else 0.0

    config = getattr(module, "config", None)
    wants_weights = others.get("output_attentions") or getattr(config, "output_attentions", False)
    plain = not (causal or dropout or wants_weights) and softcap is None and s_aux is None
    if plain and position_bias is not None and _fits_pair_attention(query, key, value, position_bias, attention_mask):
        _count("pair_attention")
        key_mask = None if attention_mask is None else attention_mask[:, :, :1]
        out = sidelong.pair_attention(query, key, value, as_pair_bias(position_bias, query), key_mask, scale=scale)
        return out.transpose(1, 2).contiguous(), None

    _count("softmax")
    scores, scale = _scores(module, query, key, scale)
    mask = _join(attention_mask, position_bias)
    weights = sidelong.softmax(
        scores,
        scale=scale,
        causal=causal,
        mask=None if mask is None else _addable(mask, scores),
        softcap=softcap,
        sinks=s_aux,
        out=None if needs_grad(scores, mask, s_aux) else scores,
    )
    weights = nn.functional.dropout(weights.to(autocast_type(value) or value.dtype), dropout)
    return _multiply_by_groups(weights, value).transpose(1, 2).contiguous(), weights


def _scores(module: nn.Module, query: Tensor, key: Tensor, scale: float) -> tuple[Tensor, float]:
    """The scores, finite wherever eager attention's are, and the part of the scale that is still to be applied."""
    dtype = autocast_type(query) or query.dtype
    if dtype.itemsize == 2 and (_upcasts(type(module)) or getattr(module, "reorder_and_upcast_attn", False)):
        with torch.autocast(query.device.type, enabled=False):
            return _multiply_by_groups(query.float(), key.float().mT), scale
    if dtype == torch.float16 and 0 < scale < 1:
        # Eager attention may scale before it multiplies. A power of two does as much against overflow, unrounded.
        power = 2.0 ** math.floor(math.log2(scale))
        query, scale = query * power, scale / power
    return _multiply_by_groups(query, key.mT), scale


def _refuse_unsupported(query: Tensor, key: Tensor, mask: Tensor | None, others: dict[str, Any]) -> None:
    for name, meaning in _REFUSED.items():
        if others.get(name) is not None:
            raise ValueError(f"attn_implementation='sidelong': {name} must be None, got a request for {meaning}")
    bounds = others.get("cu_seq_lens_q")
    if bounds is not None and mask is None and (len(bounds) > 2 or query.shape[2] != key.shape[2]):
        raise ValueError(
            "attn_implementation='sidelong': packed sequences must come with a mask, or with position_ids and "
            "use_cache=False, got only cu_seq_lens_q"
        )


def _count(operation: str) -> None:
    if not torch.compiler.is_compiling():  # the compiler would make a graph for each count
        calls[operation] += 1


def _fits_pair_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor | None) -> bool:
    """The batch becomes the rows. One query, as in decoding, would leave the kernel's tiles nearly empty."""
    if bias.dim() != 4 or bias.shape[0] != 1 or query.shape[2] == 1:
        return False
    if key.shape != value.shape or key.shape[:2] != query.shape[:2]:
        return False
    if mask is not None and (mask.dim() != 4 or mask.shape[1] != 1 or (mask.shape[2] != 1 and mask.stride(2) != 0)):
        return False
    return _has_pair_kernel(query.device, query.dtype, int(query.shape[3]))


@_constant_when_compiled
def _has_pair_kernel(device: torch.device, dtype: torch.dtype, dim: int) -> bool:
    return _probe_pair_kernel(device, dtype, dim, _kernels.forced, torch.is_autocast_enabled("cuda"))


@cache
def _probe_pair_kernel(device: torch.device, dtype: torch.dtype, dim: int, *_settings: object) -> bool:
    """The settings are those that change the answer."""
    probe = torch.empty(1, 1, 1, dim, dtype=dtype, device=device)
    try:
        sidelong.kernel_for(sidelong.pair_attention, probe, probe, probe)
    except ValueError:
        return False
    return True


def _multiply_by_groups(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where several heads of `left` share each head of `right`, which is not repeated."""
    batch, heads, queries, inner = left.shape
    product = left.reshape(batch, right.shape[1], heads // right.shape[1] * queries, inner) @ right
    return product.view(product.shape[0], heads, queries, right.shape[3])


def _join(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _addable(mask: Tensor, scores: Tensor) -> Tensor:
    """The softmax adds float32 or the scores' own type. Under autocast, a model may hold a third."""
    return mask if mask.dtype in (torch.bool, scores.dtype) else mask.float()
