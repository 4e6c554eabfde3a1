"""DeepSpeed's Evoformer attention and its residual epilogue."""

from sidelong.compat.deepspeed._evoformer import DS4Sci_EvoformerAttention, attention, attention_bwd
from sidelong.compat.deepspeed._install import install
from sidelong.compat.deepspeed._residual import (
    residual_add_bias,
    residual_add_bias_bf16,
    residual_add_bias_fp16,
    residual_add_bias_fp32,
)

__all__ = [
    "DS4Sci_EvoformerAttention",
    "attention",
    "attention_bwd",
    "install",
    "residual_add_bias",
    "residual_add_bias_bf16",
    "residual_add_bias_fp16",
    "residual_add_bias_fp32",
]
