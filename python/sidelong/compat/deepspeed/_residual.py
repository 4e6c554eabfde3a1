"""DeepSpeed's `residual_add_bias`, which is a table of scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sidelong._residual import residual_add


def residual_add_bias(
    hidden_state: Tensor,
    residual: Tensor,
    attn_output: Tensor | None,
    attn_bias: Tensor | None,
    final_bias: Tensor,
    mp_size: int,
    mlp_after_attn: bool,
    add_attn_bias: bool,
    pre_attn_norm: bool,
) -> Tensor:
    """Replaces DeepSpeed's Triton function, which returns a new tensor.

    `mp_size` is the number of tensor-parallel ranks whose results are summed afterwards. A tensor that the flags
    leave out is not read.
    """
    flags = (mlp_after_attn, add_attn_bias, pre_attn_norm)
    return _add(None, hidden_state, residual, attn_output, attn_bias, final_bias, mp_size, *flags)


def _add(
    out: Tensor | None,
    hidden_state: Tensor,
    residual: Tensor,
    attn_output: Tensor | None,
    attn_bias: Tensor | None,
    final_bias: Tensor,
    mp_size: int,
    mlp_after_attn: bool,
    add_attn_bias: bool,
    pre_attn_norm: bool,
) -> Tensor:
    if not isinstance(mp_size, int) or mp_size < 1:
        raise ValueError(f"residual_add_bias: mp_size must be an integer of 1 or more, got {mp_size!r}")
    share = 1 / mp_size
    # Every row of the table takes a leading part of these.
    terms: list[Any] = [hidden_state, residual, final_bias, attn_output, attn_bias]
    if mlp_after_attn:
        scales = [1.0, share, share, share, share] if pre_attn_norm else [1.0, 1.0, 1.0]
    else:
        scales = [1.0, share, share, 1.0, share] if add_attn_bias else [1.0, share, share, 1.0]
    try:
        return residual_add(terms[: len(scales)], scales, out=out)
    except (TypeError, ValueError) as error:
        message = str(error).replace("residual_add:", "residual_add_bias:").replace(": out must", ": residual must")
        for i, name in enumerate(("hidden_state", "residual", "final_bias", "attn_output", "attn_bias")):
            message = message.replace(f"terms[{i}]", name)
        raise type(error)(message) from None


def _in_place(dtype: torch.dtype) -> Callable[..., Tensor]:
    def operator(hidden_state: Tensor, residual: Tensor, *rest: Any, **named: Any) -> Tensor:
        """Replaces DeepSpeed's CUDA operator: `residual_add_bias`, written into `residual`."""
        if isinstance(residual, Tensor) and residual.dtype != dtype:
            raise ValueError(f"residual_add_bias: residual must be {dtype} for this operator, got {residual.dtype}")
        return _add(residual, hidden_state, residual, *rest, **named)

    return operator


residual_add_bias_fp32 = _in_place(torch.float32)
residual_add_bias_fp16 = _in_place(torch.float16)
residual_add_bias_bf16 = _in_place(torch.bfloat16)
