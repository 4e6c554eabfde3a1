"""cuEquivariance's triangle multiplication."""

from typing import Any

import torch
from torch import Tensor

from sidelong._arguments import check_tensors
from sidelong._pair_layers import triangle_multiplication

_NAME = "triangle_multiplicative_update"


def triangle_multiplicative_update(
    x: Tensor,
    direction: Any = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Any = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Any = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Any = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Any = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
) -> Tensor:
    """Replaces the function of this name in `cuequivariance_torch`. The four linear maps' weights are required.

    Args:
        x: `[*batch, n, n, width]`.
        mask: `[*batch, n, n]`. Missing leading axes are added.
        p_in_weight: `[2 * hidden, width]`, with `a`'s rows first. So is `g_in_weight`.
        precision: "bfloat16" makes the products bfloat16. With anything else, they follow PyTorch's settings.
    """
    weights = {"p_in_weight": p_in_weight, "g_in_weight": g_in_weight}
    weights |= {"p_out_weight": p_out_weight, "g_out_weight": g_out_weight}
    check_tensors(_NAME, {"x": x, **weights}, {"mask": mask, "p_in_bias": p_in_bias, "g_in_bias": g_in_bias})
    a, b = zip(_halves("p_in_weight", p_in_weight), _halves("p_in_bias", p_in_bias), strict=True)
    a_gate, b_gate = zip(_halves("g_in_weight", g_in_weight), _halves("g_in_bias", g_in_bias), strict=True)
    return triangle_multiplication(
        x.to(torch.bfloat16) if precision == "bfloat16" else x,
        None if mask is None else mask[(None,) * (x.dim() - 1 - mask.dim())],
        direction=direction,
        norm_in=(norm_in_weight, norm_in_bias),
        a=a,
        a_gate=a_gate,
        b=b,
        b_gate=b_gate,
        norm_out=(norm_out_weight, norm_out_bias),
        output=(p_out_weight, p_out_bias),
        output_gate=(g_out_weight, g_out_bias),
        eps=eps,
    )


def _halves(name: str, tensor: Tensor | None) -> tuple[Any, ...]:
    if tensor is None:
        return None, None
    if tensor.dim() == 0 or tensor.shape[0] % 2 != 0:
        raise ValueError(f"{_NAME}: {name} must have 2 * hidden rows, got shape {list(tensor.shape)}")
    return tensor.chunk(2)
