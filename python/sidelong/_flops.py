"""What `FlopCounterMode` counts for our operators: two for each term of a product, as for PyTorch's own attention.

Like PyTorch's softmax and norms, ours count for nothing.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from sidelong import _edges_autograd as edges
from sidelong import _pair_attention_autograd as pair
from sidelong._operators import Pass

_COUNTER = "torch.utils.flop_counter"


def _pair_product(tensors: pair.Inputs | pair.BackwardInputs) -> int:
    return 2 * tensors.q.numel() * tensors.k.shape[-2]


def _pair_attention(tensors: pair.Inputs, *_: object) -> int:
    return 2 * _pair_product(tensors)


def _pair_attention_backward(tensors: pair.BackwardInputs, options: pair.Options, wanted: list[str], _: bool) -> int:
    """The scores again, the weights' gradient, and one product for each of q, k and v."""
    needs_weight_gradient = any(name in wanted for name in ("q", "k", "pair_bias", "key_mask"))
    needs_scores = needs_weight_gradient or "v" in wanted
    return (needs_scores + needs_weight_gradient + sum(name in wanted for name in "qkv")) * _pair_product(tensors)


def _edge_product(tensors: edges.Inputs | edges.BackwardInputs, options: edges.Options) -> int:
    points = tensors.q if tensors.v is None else tensors.v
    return 0 if points is None else 2 * edges.count_edges(options) * points.shape[1] * points.shape[2]


def _edge_operation(tensors: edges.Inputs, options: edges.Options) -> int:
    return ((tensors.q is not None) + (tensors.v is not None)) * _edge_product(tensors, options)


def _edge_operation_backward(tensors: edges.BackwardInputs, options: edges.Options, wanted: list[str]) -> int:
    """The same products as pair attention's, where the operation has them."""
    needs_scores = options.operation == "edge_attention"
    needs_weight_gradient = tensors.v is not None and any(name in wanted for name in ("q", "k", "edge_key", "scores"))
    products = needs_scores + needs_weight_gradient + sum(name in wanted for name in ("q", "k", "v", "weight"))
    return products * _edge_product(tensors, options)


_FORMULAS: dict[Pass[Any], Callable[..., int]] = {
    pair.forward: _pair_attention,
    pair.backward: _pair_attention_backward,
    edges.forward: _edge_operation,
    edges.backward: _edge_operation_backward,
}


def _register(counter: ModuleType) -> None:
    for each, formula in _FORMULAS.items():

        def count(*arguments: Any, each: Pass[Any] = each, formula: Callable[..., int] = formula, **_: object) -> int:
            tensors, options = each.schema.unflatten(arguments)
            return formula(tensors, *options)

        counter.register_flop_formula(each.operator.overloadpacket, get_raw=True)(count)


class _RegisterOnImport:
    """Waits for the counter's module. Importing it here would import Triton, which takes ten times as long as we do."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _COUNTER:
            return None
        spec: Any = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER in sys.modules:
    _register(sys.modules[_COUNTER])
else:
    sys.meta_path.insert(0, _RegisterOnImport())
