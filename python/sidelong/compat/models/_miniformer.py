"""BoltzGen's Miniformer blocks. Their multiplication goes both ways at once, and takes its output gate from the result.

The pair layers' kernels do not have that formula, so it is PyTorch's products with the residual epilogue between them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from sidelong._arguments import autocast_type
from sidelong._residual import residual_add, residual_norm
from sidelong.compat.models._boltz_layers import draw_dropout, transition_of, update_single
from sidelong.compat.models._calls import count
from sidelong.compat.models._layers import add, joined
from sidelong.compat.models._plain import if_plain


def _normed(norm: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    return residual_norm([x], weight=norm.weight, bias=norm.bias, eps=norm.eps, dtype=dtype)[0]


def _gated(projected: Tensor, axis: int) -> Tensor:
    values, gates = projected.chunk(2, axis)
    return residual_add([values], [gates], sigmoid=True)


def _multiplication(self: Any, x: Tensor, mask: Tensor, *, use_kernels: bool = False) -> Tensor:
    count("Miniformer multiplication")
    dtype = autocast_type(x) or x.dtype
    # The pairs are the product's columns, so each channel comes out as one matrix.
    weight = joined([self.p_in, self.g_in])[0].expand(len(x), -1, -1)
    projected = weight.bmm(_normed(self.norm_in, x, dtype).flatten(1, 2).mT).unflatten(-1, x.shape[1:3])
    plane_type = torch.float32 if dtype == torch.float16 else dtype  # the sums could overflow
    a_out, b_out, a_in, b_in = (_gated(projected, 1) * mask[:, None].to(plane_type)).chunk(4, 1)
    with torch.autocast(x.device.type, enabled=False):
        sums = torch.cat([a_out @ b_out.mT, a_in.mT @ b_in], 1).movedim(1, -1).contiguous()
    return _gated(linear(_normed(self.norm_out, sums, dtype), *joined([self.p_out, self.g_out])), -1)


def _update_pairs(block: Any, z: Tensor, mask: Tensor) -> Tensor:
    scale = draw_dropout(block, block.dropout, z)
    z = residual_add([z.to(torch.result_type(z, scale)), _multiplication(block.triangular, z, mask)], [1.0, scale])
    return add(transition_of(block.transition_z), z, owned=True)


def _pair_block(self: Any, z: Tensor, pair_mask: Tensor, *_: Any, **__: Any) -> Tensor:
    return self.z_post_norm(_update_pairs(self, z, pair_mask))


def _block(
    self: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    if self.use_s_to_z:
        z = z + (self.s_to_z_1(s)[:, :, None] + self.s_to_z_2(s)[:, None])
    z = _update_pairs(self, z, pair_mask)
    return update_single(self, s, z, mask), z


multiplication, pair_block, block = if_plain(_multiplication), if_plain(_pair_block), if_plain(_block)
