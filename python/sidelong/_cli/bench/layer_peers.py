"""The contenders of `sidelong bench layers`. Each makes a function of `z` from a workload's own module."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sidelong import nn
from sidelong._cli import eager_layers
from sidelong._cli.bench.contest import compile_afresh
from sidelong._cli.eager_layers import PLAIN, Functions

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Workload:
    module: Any  # one of sidelong.nn
    mask: Tensor
    scales: list[Tensor | None]  # the dropout of each of its layers
    inplace: bool = False

    @property
    def layers(self) -> list[Any]:
        return list(self.module.children()) if isinstance(self.module, nn.PairBlock) else [self.module]


def ours(workload: Workload) -> Function:
    def run(z: Tensor) -> Tensor:
        for layer, scale in zip(workload.layers, workload.scales, strict=True):
            mask = None if isinstance(layer, nn.Transition) else workload.mask
            z = layer(z, mask, dropout_scale=scale, residual=True, inplace=workload.inplace)
        return z

    return workload.module if isinstance(workload.module, nn.PairBias) else run


def eager(workload: Workload, functions: Functions = PLAIN) -> Function:
    def run(z: Tensor) -> Tensor:
        if isinstance(workload.module, nn.PairBias):
            return functions[nn.PairBias](z, **workload.module.arguments())
        for layer, scale in zip(workload.layers, workload.scales, strict=True):
            z = eager_layers.add_update(layer, z, workload.mask, scale, functions)
        return z

    return run


def cuequivariance(workload: Workload) -> Function:
    """Its two triangle calls, as the models use them. All else is plain PyTorch."""
    package = import_module("cuequivariance_torch")
    if not any(isinstance(layer, (nn.TriangleMultiplication, nn.TriangleAttention)) for layer in workload.layers):
        raise NotImplementedError("it has no such layer")

    def multiplication(z: Tensor, mask: Tensor, *, direction: str, eps: float, **w: Any) -> Tensor:
        norms = {
            f"{name}_{part}": w[name][i]
            for name in ("norm_in", "norm_out")
            for i, part in enumerate(("weight", "bias"))
        }
        return package.triangle_multiplicative_update(
            z,
            direction,
            mask,
            p_in_weight=torch.cat([w["a"][0], w["b"][0]]),
            g_in_weight=torch.cat([w["a_gate"][0], w["b_gate"][0]]),
            p_out_weight=w["output"][0],
            g_out_weight=w["output_gate"][0],
            eps=eps,
            **norms,
        )

    attention = partial(eager_layers.attention, core=package.triangle_attention)
    return eager(workload, PLAIN | {nn.TriangleMultiplication: multiplication, nn.TriangleAttention: attention})


CONTENDERS: dict[str, Callable[[Workload], Function]] = {
    "sidelong": ours,
    "cuequivariance": cuequivariance,
    "compile": lambda workload: compile_afresh(eager(workload)),
    "eager": eager,
}
