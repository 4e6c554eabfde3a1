"""Gives a pass its two forms: a registered operator for tracing, and a cheaper autograd function for eager calls."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from sidelong._arguments import is_traced

Function = Callable[..., Any]


def define_forward(
    name: str, schema: str, run: Function, trace: Function, save: Function, differentiate: Function
) -> type[torch.autograd.Function]:
    """Registers `ops._name`, and returns the eager form. `trace` gives `run`'s results without their values."""
    operator = torch.library.custom_op(f"sidelong::_{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(trace)
    operator.register_autograd(differentiate, setup_context=save)

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)


def define_backward(name: str, schema: str, run: Function, trace: Function) -> None:
    """Registers `ops._name_backward`."""

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(f"{name} has no second derivative; use its form in sidelong.reference for one")

    operator = torch.library.custom_op(f"sidelong::_{name}_backward", run, mutates_args=(), schema=schema)
    operator.register_fake(trace)
    operator.register_autograd(refuse)


def takes_operator(*tensors: Tensor | None) -> bool:
    """For a backward pass. With grad mode on, only the registered operator records that it has no derivative."""
    return torch.is_grad_enabled() or is_traced(*tensors)
