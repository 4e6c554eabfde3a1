"""An operator's schema, read from the annotations of a function whose arguments are grouped in NamedTuples."""

from collections.abc import Callable, Sequence
from inspect import getfullargspec
from itertools import islice
from typing import Any

import torch
from torch import Tensor

_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    float: "float",
    float | None: "float?",
    int: "SymInt",
    int | None: "SymInt?",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    Sequence[int]: "SymInt[]",
    list[bool]: "bool[]",
    list[float]: "float[]",
    list[str]: "str[]",
}


class Schema:
    """Of `function(tensors, *options) -> outputs`. The operator takes each field of a NamedTuple as one argument."""

    def __init__(self, function: Callable[..., Any]) -> None:
        spec = getfullargspec(function)
        self._parameters = {name: spec.annotations[name] for name in spec.args}
        self._groups = [kind if hasattr(kind, "_fields") else None for kind in self._parameters.values()]
        self.tensor_names: tuple[str, ...] = spec.annotations["tensors"]._fields
        self.outputs: Any = spec.annotations["return"]

    def __str__(self) -> str:
        fields: dict[str, Any] = {}
        for (name, kind), group in zip(self._parameters.items(), self._groups, strict=True):
            fields |= {name: kind} if group is None else group.__annotations__
        arguments = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in fields.items())
        # As in PyTorch's own backward operators, an absent output is an undefined tensor, which is None in Python.
        return f"({arguments}) -> ({', '.join('Tensor' for _ in self.outputs._fields)})"

    def flatten(self, tensors: tuple[Any, ...], options: Sequence[Any]) -> list[Any]:
        arguments: list[Any] = []
        for value, group in zip((tensors, *options), self._groups, strict=True):
            arguments.extend([value] if group is None else value)
        return arguments

    def unflatten(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        rest = iter(arguments)
        tensors, *options = (
            next(rest) if group is None else group(*islice(rest, len(group._fields))) for group in self._groups
        )
        return tensors, options
