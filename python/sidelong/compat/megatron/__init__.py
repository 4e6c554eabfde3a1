"""Megatron-LM's `FusedScaleMaskSoftmax`, and the fused softmax extensions that it and Apex call.

Call `install()` before building the model. Unlike the originals, these take any length, type and layout.
"""

import sys
from importlib import import_module
from typing import Any

from sidelong.compat._after_import import after_import
from sidelong.compat.megatron._extensions import (
    _make_modules,
    generic_scaled_masked_softmax_cuda,
    scaled_masked_softmax_cuda,
    scaled_softmax_cuda,
    scaled_upper_triang_masked_softmax_cuda,
)
from sidelong.compat.megatron._layers import make_subclasses, softmax_as_megatron

__all__ = [
    "FusedScaleMaskSoftmax",  # made on first use, as it needs megatron-core
    "generic_scaled_masked_softmax_cuda",
    "install",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
]

_SOFTMAX = "megatron.core.fusions.fused_softmax"
_ATTENTION = "megatron.core.transformer.dot_product_attention"


def install(*, overwrite_grad: bool = False) -> None:
    """Puts sidelong's softmax into Megatron's `DotProductAttention`, now or when Megatron is imported.

    It also makes the four extension modules importable under their own names, ahead of any that Apex has installed.

    Args:
        overwrite_grad: Let the extension modules' `backward` write into `dy`, as the originals do. That saves a tensor
            of memory, and corrupts a gradient that another branch of the graph shares.
    """
    sys.modules.update({module.__name__: module for module in _make_modules(overwrite_grad)})
    after_import(_SOFTMAX, _patch_fused_path)
    after_import(_ATTENTION, _patch_attention)


def _patch_fused_path(module: Any) -> None:
    """For layers of Megatron's own class, whose fused path drops a window, and the mask of a causal layer."""
    module.FusedScaleMaskSoftmax.forward_fused_softmax = softmax_as_megatron


def _patch_attention(module: Any) -> None:
    module.FusedScaleMaskSoftmax = __getattr__("InstalledScaleMaskSoftmax")


def __getattr__(name: str) -> Any:
    if name in ("FusedScaleMaskSoftmax", "InstalledScaleMaskSoftmax"):
        return make_subclasses(import_module(_SOFTMAX).FusedScaleMaskSoftmax)[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
