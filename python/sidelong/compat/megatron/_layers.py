"""Subclasses of Megatron's `FusedScaleMaskSoftmax`. They are made on demand, as megatron-core may be absent."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

import sidelong


def softmax_as_megatron(layer: Any, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None) -> Tensor:
    """Follows Megatron's unfused path, which applies only the first of these: the window, the mask, causality."""
    if layer.window_size is not None:
        return _softmax(layer, input, None, softmax_offset, causal=False)
    return _softmax(layer, input, mask, softmax_offset, causal=mask is None and layer.attn_mask_type.name == "causal")


def _softmax(layer: Any, input: Tensor, hidden: Tensor | None, offset: Tensor | None, *, causal: bool) -> Tensor:
    if hidden is not None and hidden.dtype not in (torch.bool, torch.uint8):
        raise ValueError(f"FusedScaleMaskSoftmax: mask must be bool or uint8, with 1 hiding a key, got {hidden.dtype}")
    return sidelong.softmax(
        input,
        scale=1.0 if layer.scale is None else layer.scale,
        causal=causal,
        window=layer.window_size,
        mask=None if hidden is None else hidden.logical_not(),
        sinks=None if offset is None else offset.to(input.device).flatten(),
    )


@cache
def make_subclasses(base: type) -> dict[str, type]:
    class FusedScaleMaskSoftmax(base):  # type: ignore[misc]
        """Megatron's module without its limits on shapes and types. It needs no `install()`.

        The causal mask, `window_size`, `mask` and `softmax_offset` all apply together, in one kernel.
        """

        def is_kernel_available(self, *_: object) -> bool:
            return bool(self.scaled_masked_softmax_fusion)

        def forward(self, input: Tensor, mask: Tensor | None, softmax_offset: Tensor | None = None) -> Tensor:
            if not self.is_kernel_available():
                return super().forward(input, mask, softmax_offset)
            return _softmax(self, input, mask, softmax_offset, causal=self.attn_mask_type.name == "causal")

    class InstalledScaleMaskSoftmax(FusedScaleMaskSoftmax):
        """What `install()` gives `DotProductAttention`: the unfused path's results, fused under any config."""

        def is_kernel_available(self, *_: object) -> bool:
            return True

        forward = softmax_as_megatron

    subclasses: list[type] = [FusedScaleMaskSoftmax, InstalledScaleMaskSoftmax]
    for subclass in subclasses:  # where pickle looks for them
        subclass.__module__, subclass.__qualname__ = "sidelong.compat.megatron", subclass.__name__
    return {subclass.__name__: subclass for subclass in subclasses}
