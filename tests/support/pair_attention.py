"""Inputs for pair attention, and its comparison with the reference."""

import torch

import sidelong
from sidelong import reference
from support import compare_with, differentiate, with_float32

# The gradients that come through the scores. They cancel for a query that gives one key all its weight.
THROUGH_SCORES = ("q", "k", "pair_bias", "key_mask")


def make_inputs(backend, batch=(1,), rows=3, heads=2, queries=70, keys=None, dim=32, mask="bool", gate=False):
    """Random inputs with a pair bias, and a key mask that is "bool", "float" or None."""
    keys = queries if keys is None else keys
    inputs = {
        "q": backend.randn(*batch, rows, heads, queries, dim),
        "k": backend.randn(*batch, rows, heads, keys, dim),
        "v": backend.randn(*batch, rows, heads, keys, dim),
        "pair_bias": backend.randn(*batch, 1, heads, queries, keys),
    }
    visible = backend.chance(0.9, *batch, rows, 1, 1, keys)
    if mask == "bool":
        inputs["key_mask"] = visible
    elif mask == "float":
        inputs["key_mask"] = backend.randn(*visible.shape).masked_fill(~visible, -torch.inf)
    if gate:
        inputs["gate"] = backend.randn(*inputs["q"].shape)
    return inputs


def random_grads(inputs):
    q = inputs["q"]
    grads = {"out": torch.randn(q.shape, device=q.device).to(q.dtype)}
    if inputs.get("return_lse"):
        grads["lse"] = torch.randn(q.shape[:-1], device=q.device)
    return grads


def magnitudes(inputs, grads):
    """For the output and each gradient, the sum of the magnitudes of the terms that make each element."""
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    scale = q.shape[-1] ** -0.5 if inputs.get("scale") is None else inputs["scale"]
    identity = torch.eye(k.shape[-2], dtype=q.dtype, device=q.device)
    weights, lse = reference.pair_attention(**{**inputs, "v": identity, "gate": None, "return_lse": True})
    gate = inputs["gate"].sigmoid() if "gate" in inputs else 1
    out = gate * (weights @ v.abs())
    grad = grads["out"].abs()
    delta = (grad * out).sum(-1) + (grads["lse"].abs() if "lse" in grads else 0)
    scores = weights * ((grad * gate) @ v.abs().mT + delta[..., None])
    result = {
        "out": out,
        "lse": lse.abs() + 1,
        "q": abs(scale) * scores @ k.abs(),
        "k": abs(scale) * scores.mT @ q.abs(),
        "v": weights.mT @ (grad * gate),
        "gate": grad * out * (1 - gate),
    }
    return result | {
        name: scores.sum_to_size(inputs[name].shape) for name in ("pair_bias", "key_mask") if name in inputs
    }


def compare(ours, inputs, grads, ordinary=True, *, may_vanish=()):
    float32_logits = with_float32(reference.pair_attention, *THROUGH_SCORES)
    compare_with(reference.pair_attention, magnitudes, ours, inputs, grads, ordinary, may_vanish, float32_logits)


def check(inputs, grads=None, wanted=None, ordinary=True, function=sidelong.pair_attention, *, may_vanish=()):
    """Runs both passes, holds every result to the accuracy rules, and returns the results."""
    grads = grads or random_grads(inputs)
    ours = differentiate(function, inputs, grads, wanted)
    compare(ours, inputs, grads, ordinary, may_vanish=may_vanish)
    return ours
