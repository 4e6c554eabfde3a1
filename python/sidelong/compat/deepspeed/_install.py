"""Puts sidelong under the released DeepSpeed's own operators."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import sidelong
from sidelong.compat.deepspeed._evoformer import attention, attention_bwd
from sidelong.compat.deepspeed._residual import residual_add_bias_bf16, residual_add_bias_fp16, residual_add_bias_fp32

# By the type in DeepSpeed's config. A model with int8 weights has float16 activations.
_RESIDUAL_OPERATORS = {
    torch.float16: residual_add_bias_fp16,
    torch.int8: residual_add_bias_fp16,
    torch.bfloat16: residual_add_bias_bf16,
}


def install() -> None:
    """Makes DeepSpeed's Evoformer attention and its `ResidualAddOp` run on sidelong. Call it before building the model.

    Neither builds DeepSpeed's extensions any more. DeepSpeed's other operators are left alone.
    """
    from deepspeed.ops.deepspeed4science import evoformer_attn
    from deepspeed.ops.transformer.inference.op_binding import ResidualAddOp

    evoformer_attn.kernel_ = SimpleNamespace(attention=attention, attention_bwd=attention_bwd)
    ResidualAddOp.__init__ = _init_residual_add_op


def _init_residual_add_op(self: Any, config: Any) -> None:
    nn.Module.__init__(self)  # not `BaseOp.__init__`, which builds the extension that holds every inference operator
    self.config = config
    self.residual_add_func = _RESIDUAL_OPERATORS.get(config.dtype, residual_add_bias_fp32)
    self.vector_add = _vector_add


def _vector_add(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    """What `ResidualAddOp` calls for a layer with no biases."""
    return sidelong.residual_add([a, b], [gamma, 1.0])
