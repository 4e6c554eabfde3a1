"""A small call of every operation, for the tests of what all of them promise, and a record of the library's calls."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

import sidelong
from sidelong import (
    _edges_autograd,
    _largest_logit,
    _library,
    _linear,
    _neighbors,
    _pair_attention_autograd,
    _pair_layers_autograd,
    _residual_autograd,
    _softmax_autograd,
)
from sidelong._cli.bench.contest import check_results
from sidelong._operators import unwrapped
from support import layers

POINTS, NEIGHBORS, HEADS, DIM = 7, 4, 2, 8
POINT, SCORE, EDGE = (POINTS, HEADS, DIM), (POINTS, NEIGHBORS, HEADS), (POINTS, NEIGHBORS, HEADS, DIM)


def _pair(batch, bias):
    q, k = (*batch, 3, HEADS, 5, DIM), (*batch, 3, HEADS, 6, DIM)
    return {"q": q, "k": k, "v": k, "pair_bias": bias, "key_mask": (*batch, 3, 1, 1, 6), "gate": q}


def _terms(*rows):
    return {"x": (*rows, DIM), "y": (*rows, DIM), "offset": (DIM,)}


def _attend(ops, _, **x):
    return ops.pair_attention(**x, return_lse=True)


def _normalize(rms):
    return lambda ops, _, x, y, offset, **norm: ops.residual_norm([x, y, offset], [1.0, 0.5, 2.0], **norm, rms=rms)


def _modulate(ops, _, x, y, offset, gate, **norm):
    return ops.residual_norm([x, y, offset], [1.0, gate, gate], **norm, sigmoid=True)


def _layer(layer):
    def call(ops, _, z, **weights):
        small = {name: x / 4 if x.layout == torch.strided and not x.is_nested else x for name, x in weights.items()}
        return layers.run(ops, layer, z=z, **small)

    return {"z": (2, 5, 5, DIM), **layers.weight_shapes(layer, DIM)}, call


def _over_edges(operation):
    return lambda ops, edges, **x: getattr(ops, operation)(**x, edges=edges)


# The shapes of each call's tensors, and a function of the module, the edges and those tensors.
CALLS = {
    "pair_attention": (_pair((), (1, HEADS, 5, 6)), _attend),
    "pair_attention of a batch": (_pair((2,), (5, 6)), _attend),
    "softmax": (
        {"x": (2, 3, 4, 6), "mask": (2, 1, 1, 6), "sinks": (3,)},
        lambda ops, _, **x: ops.softmax(**x, causal=True, softcap=3.0),
    ),
    "softmax of one row": ({"x": (6,), "mask": (6,)}, lambda ops, _, **x: ops.softmax(**x, window=(3, 0))),
    "residual_add": (_terms(4, 3), lambda ops, _, **x: ops.residual_add(list(x.values()), [1.0, 0.5, 2.0])),
    "residual_norm": (_terms(4, 3) | {"weight": (DIM,), "bias": (DIM,)}, _normalize(rms=False)),
    "residual_norm of one row": (_terms() | {"weight": (DIM,)}, _normalize(rms=True)),
    "residual_norm with gates": (
        _terms(4, 3) | {"gate": (4, 1, DIM), "weight": (3, DIM), "bias": (4, 3, 1)},
        _modulate,
    ),
    "edge_dot": ({"q": POINT, "k": POINT, "weight": (DIM,)}, _over_edges("edge_dot")),
    "edge_softmax": ({"logits": SCORE}, _over_edges("edge_softmax")),
    "edge_sum": ({"weights": SCORE[:2], "v": POINT, "edge_value": EDGE}, _over_edges("edge_sum")),
    "edge_softmax_sum": ({"logits": SCORE, "v": POINT}, _over_edges("edge_softmax_sum")),
    "edge_attention": (
        {"q": POINT, "k": POINT, "v": POINT, "edge_bias": SCORE, "edge_key": EDGE, "edge_value": EDGE},
        _over_edges("edge_attention"),
    ),
    "edge_gat": (
        {"target_term": POINT[:2], "source_term": POINT[:2], "v": POINT, "edge_term": SCORE},
        _over_edges("edge_gat"),
    ),
    "edge_gatv2": (
        {"q": POINT, "k": POINT, "v": POINT, "weight": POINT[1:], "edge_key": EDGE},
        _over_edges("edge_gatv2"),
    ),
}

# Under vmap these take a call for each sample that has weights of its own, so tests/pair_layers has their tests of it.
LAYER_CALLS = {
    "triangle_multiplication": _layer("incoming"),
    "triangle_attention": _layer("ending"),
    "transition": _layer("swiglu"),
    "pair_bias": _layer("bias"),
}
ALL_CALLS = CALLS | LAYER_CALLS


@dataclass
class Case:
    """One of ALL_CALLS on a backend. Its functions take a dict of tensors."""

    name: str
    backend: Any

    def __post_init__(self):
        self.shapes, self.function = ALL_CALLS[self.name]
        self.index = torch.randint(-1, POINTS, (POINTS, NEIGHBORS), device=self.backend.device)
        self.edges = sidelong.Edges.from_neighbors(self.index, POINTS)

    def tensors(self, *leading, requires_grad=False):
        return {
            name: self.backend.randn(*leading, *shape).requires_grad_(requires_grad)
            for name, shape in self.shapes.items()
        }

    def ours(self, tensors):
        return _as_tuple(self.function(sidelong, self.edges, **tensors))

    def exact(self, tensors):
        wide = {name: x.double() for name, x in tensors.items()}
        return _as_tuple(self.function(sidelong.reference, self.edges, **wide))

    def loss(self, tensors):
        return weighted_sum(self.ours(tensors))

    def exact_gradients(self, tensors):
        leaves = {name: x.detach().double().requires_grad_() for name, x in tensors.items()}
        return torch.autograd.grad(weighted_sum(self.exact(leaves)), list(leaves.values()))


def _as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def weighted_sum(outputs):
    """A loss whose gradient differs from element to element."""
    return sum((y.flatten() * torch.arange(y.numel(), device=y.device).cos()).sum() for y in outputs)


def assert_near(ours, exact):
    """Each tensor is the exact one, to the rounding of the first one's type."""
    ours, exact = list(ours), list(exact)
    assert [x.shape for x in ours] == [x.shape for x in exact]
    check_results(ours, exact)


class LibraryCalls(list):
    """The operator and the arguments of each call."""

    def counts(self):
        return Counter("backward" if "backward" in operator.name() else "forward" for operator, _ in self)


@contextmanager
def library_calls(*more_modules):
    """Records the passes that really run. A dispatch mode would change the way that a call takes."""
    calls = LibraryCalls()
    packets = [getattr(_library.ops, name) for name in _library.ops if name.endswith("_into")]
    operators = {unwrapped(packet): packet.default for packet in packets}

    def record(function, *arguments):
        calls.append((operators[function], arguments))
        return _library.call(function, *arguments)

    with ExitStack() as stack:
        for module in (
            _edges_autograd,
            _largest_logit,
            _linear,
            _neighbors,
            _pair_attention_autograd,
            _pair_layers_autograd,
            _residual_autograd,
            _softmax_autograd,
            *more_modules,
        ):
            stack.enter_context(patch.object(module, "call", record))
        yield calls
