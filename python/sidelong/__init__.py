"""The fused attention kernels that FlashAttention leaves out."""

from sidelong._kernels import available_kernels, force_kernel, kernel_for
from sidelong._pair_attention import pair_attention

__all__ = ["available_kernels", "force_kernel", "kernel_for", "pair_attention"]
__version__ = "0.1.0"
