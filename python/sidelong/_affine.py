"""How a layer is given a linear map or a norm: as its weight, or as its weight and its bias."""

from typing import Any

from torch import Tensor

Affine = Tensor | tuple[Tensor, Tensor | None]
Norm = Tensor | tuple[Tensor | None, Tensor | None] | None  # a norm need not have a weight


def split_affine(affine: Affine | Norm) -> tuple[Any, Any]:
    if isinstance(affine, (tuple, list)) and len(affine) == 2:
        return affine[0], affine[1]
    return affine, None
