"""Megatron-LM's and Apex's fused softmax extensions.

Call `install()` before the first forward pass. Unlike the originals, these take any length, type and layout.
"""

import sys
from functools import cache
from typing import Any

from torch import Tensor

from sidelong._softmax import make_options
from sidelong._softmax_autograd import apply_softmax
from sidelong.compat.megatron._extensions import (
    _as_flags,
    _make_modules,
    generic_scaled_masked_softmax_cuda,
    scaled_masked_softmax_cuda,
    scaled_softmax_cuda,
    scaled_upper_triang_masked_softmax_cuda,
)

__all__ = [
    "FusedScaleMaskSoftmax",  # noqa: F822 - made on first use, as it needs megatron-core
    "generic_scaled_masked_softmax_cuda",
    "install",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
]


def install(*, overwrite_grad: bool = False) -> None:
    """Makes the four modules importable under their own names, ahead of any that Apex has installed.

    Args:
        overwrite_grad: Let `backward` write into `dy`, as the originals do. That saves a tensor of memory, and
            corrupts a gradient that another branch of the graph shares.
    """
    sys.modules.update({module.__name__: module for module in _make_modules(overwrite_grad)})


@cache
def _make_subclass() -> type:
    from megatron.core.fusions import fused_softmax

    class FusedScaleMaskSoftmax(fused_softmax.FusedScaleMaskSoftmax):  # type: ignore[misc]
        """Megatron's module without its limits on shapes and types. It needs no `install()`.

        The causal mask, `window_size`, `mask` and `softmax_offset` all apply together, in one kernel.
        """

        def is_kernel_available(self, *_: object) -> bool:
            return bool(self.scaled_masked_softmax_fusion)

        def forward(self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None) -> Tensor:
            if not self.is_kernel_available():
                return super().forward(input, mask, softmax_offset)
            scale = 1.0 if self.scale is None else self.scale
            options = make_options(scale, self.attn_mask_type.name == "causal", self.window_size)
            sinks = None if softmax_offset is None else softmax_offset.to(input.device).flatten()
            return apply_softmax(input, _as_flags(mask), sinks, True, options)

    FusedScaleMaskSoftmax.__qualname__ = FusedScaleMaskSoftmax.__name__  # where pickle looks for it
    return FusedScaleMaskSoftmax


def __getattr__(name: str) -> Any:
    if name == "FusedScaleMaskSoftmax":
        return _make_subclass()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
