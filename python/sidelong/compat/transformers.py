"""`attn_implementation="sidelong"` for Hugging Face Transformers 5.

Call `install()` before loading a model.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask

import sidelong
from sidelong import _kernels
from sidelong._arguments import needs_grad
from sidelong.compat._bias import as_pair_bias

__all__ = ["calls", "install"]

calls: Counter[str] = Counter()
"""How many attention layers each operation has run, by its name. Compiled code is not counted."""

# Keywords that change the result, and that neither operation can express.
_REFUSED = {"sinks": "a sink for each query", "indices": "sparse attention", "block_indices": "sparse attention"}

_constant_when_compiled: Callable[[Callable[..., bool]], Callable[..., bool]] = torch.compiler.assume_constant_result


def install() -> None:
    """Makes "sidelong" a value of `attn_implementation`."""
    AttentionInterface.register("sidelong", _attend)
    AttentionMaskInterface.register("sidelong", _make_mask)


def _make_mask(*, config: Any, q_length: int, **arguments: Any) -> Tensor | None:
    make = sdpa_mask if _is_written_for_sdpa(type(config).__module__) else eager_mask
    # A mask of padding alone is one query's, expanded. Its stride of 0 tells `_attend` so.
    same_for_all = arguments.get("mask_function") is bidirectional_mask_function
    mask = make(config=config, q_length=1 if same_for_all else q_length, **arguments)
    return None if mask is None else mask.expand(-1, -1, q_length, -1)


@_constant_when_compiled
def _is_written_for_sdpa(module_name: str) -> bool:
    """Whether a model takes boolean masks, and no mask for a causal one. Any other would misread both."""
    return _inspect_model(module_name.replace(".configuration_", ".modeling_"))


@cache
def _inspect_model(module_name: str) -> bool:
    names = vars(sys.modules[module_name]) if module_name in sys.modules else {}
    classes = [each for each in names.values() if isinstance(each, type) and each.__module__ == module_name]
    layers = [each.__name__ for each in classes if issubclass(each, nn.Module) and "Attention" in each.__name__]
    if layers and "ALL_ATTENTION_FUNCTIONS" not in names:
        raise ValueError(
            f"attn_implementation='sidelong': the model must call Transformers' attention interface, got {layers[0]}, "
            "which computes attention itself"
        )
    models: list[Any] = [each for each in classes if issubclass(each, PreTrainedModel)]
    return bool(models) and all(model._supports_sdpa for model in models)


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
    _refuse_unsupported(query, key, attention_mask, others)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", _is_written_for_sdpa(type(module).__module__))
    # A mask holds all of causality and any window. It is left out only where the diagonal starts at the top left.
    causal = attention_mask is None and query.shape[2] > 1 and bool(is_causal)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    dropout = dropout if module.training else 0.0

    config = getattr(module, "config", None)
    wants_weights = others.get("output_attentions") or getattr(config, "output_attentions", False)
    plain = not (causal or dropout or wants_weights) and softcap is None and s_aux is None
    if plain and position_bias is not None and _fits_pair_attention(query, key, value, position_bias, attention_mask):
        _count("pair_attention")
        key_mask = None if attention_mask is None else attention_mask[:, :, :1]
        out = sidelong.pair_attention(query, key, value, _addable(position_bias, query), key_mask, scale=scale)
        return out.transpose(1, 2).contiguous(), None

    _count("softmax")
    scores = _multiply_by_groups(query, key.mT)
    mask = _join(attention_mask, position_bias)
    weights = sidelong.softmax(
        scores,
        scale=scale,
        causal=causal,
        align="top_left",
        mask=None if mask is None else _addable(mask, query),
        softcap=softcap,
        sinks=s_aux,
        out=None if needs_grad(scores, mask, s_aux) else scores,
    )
    weights = nn.functional.dropout(weights, dropout)
    return _multiply_by_groups(weights, value).transpose(1, 2).contiguous(), weights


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


def _addable(term: Tensor, query: Tensor) -> Tensor:
    """The operations add float32 or the logits' own type. Under autocast, a model may hold a third."""
    return term if term.dtype == torch.bool else as_pair_bias(term, query)
