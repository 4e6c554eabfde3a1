"""Graphs, inputs, and the comparison with the reference, for the operations over edges."""

from functools import partial

import torch

import sidelong
from sidelong import Edges, reference
from support import compare_with, differentiate, with_float32

OPERATIONS = ["edge_dot", "edge_softmax", "edge_sum", "edge_softmax_sum", "edge_attention"]
PIECE = 256  # a point with more edges is a hub


def random_edges(device, count, targets, sources, pads=0.0, hub=0):
    """In no order. `hub` more of them end at target 1, and as many start at source 2."""
    target = torch.cat([torch.randint(targets, (count + hub,)), torch.full((hub,), 1)])
    source = torch.cat([torch.full((hub,), 2), torch.randint(sources, (count + hub,))])
    for end in (target, source):
        end[torch.rand(len(end)) < pads / 2] = -1
    order = torch.randperm(len(target))
    return Edges(target[order].to(device), source[order].to(device), targets, sources)


def make_inputs(backend, operation, edges, heads=3, dim=16, optional=True):
    """With all the optional tensors, or none."""
    q = backend.randn(edges.num_targets, heads, dim)
    k, v = (backend.randn(edges.num_sources, heads, dim) for _ in range(2))
    scores = backend.randn(*edges.shape, heads)
    values = {"edge_value": backend.randn(*edges.shape, heads, dim)} if optional else {}
    kept = {"keep": backend.chance(0.8, *edges.shape, heads), **values} if optional else {}
    if operation == "edge_dot":
        inputs = {"q": q, "k": k} | ({"weight": backend.randn(dim)} if optional else {})
    elif operation == "edge_attention":
        more = {"edge_bias": scores, "edge_key": backend.randn(*edges.shape, heads, dim)} if optional else {}
        inputs = {"q": q, "k": k, "v": v, **more, **kept}
    else:
        inputs = {
            "edge_softmax": {"logits": scores},
            "edge_sum": {"weights": scores, "v": v, **values},
            "edge_softmax_sum": {"logits": scores, "v": v, **kept},
        }[operation]
    return inputs | {"edges": edges}


def _sizes(inputs, names):
    return {name: inputs[name].abs().nan_to_num(0, 0) for name in names if name in inputs}


def _linear_magnitudes(operation, inputs, grad):
    """The terms of a sum of products are those of the same sum over the absolute values."""
    sizes = _sizes(inputs, [name for name in inputs if name != "edges"])
    return differentiate(getattr(reference, operation), inputs | sizes, {"out": grad.abs().nan_to_num(0, 0)})


def _softmax_magnitudes(weights, grad, edges):
    weighted = weights * grad.abs().nan_to_num(0, 0)
    flat, target = weighted.flatten(0, len(edges.shape) - 1), edges.target.flatten() + 1
    totals = flat.new_zeros(max(target.tolist(), default=0) + 1, *flat.shape[1:])
    return weighted + weights * totals.index_add(0, target, flat)[target].view_as(weighted)


def magnitudes(operation, inputs, grads):
    edges, grad = inputs["edges"], grads["out"]
    if operation in ("edge_dot", "edge_sum"):
        return _linear_magnitudes(operation, inputs, grad)
    if operation == "edge_softmax":
        out = reference.edge_softmax(**inputs)
        return {"out": out, "logits": _softmax_magnitudes(out, grad, edges)}

    def by_head(x):
        return x.view(*edges.shape, x.shape[-1] if x.dim() > len(edges.shape) else 1).expand(
            *edges.shape, grad.shape[1]
        )

    name = "logits" if operation == "edge_softmax_sum" else "edge_bias"
    logits = by_head(inputs[name]) if name in inputs else 0
    if operation == "edge_attention":
        scale = inputs.get("scale", grad.shape[2] ** -0.5)
        keys = inputs["k"][edges.source] + inputs.get("edge_key", 0)
        logits = logits + scale * (inputs["q"][edges.target] * keys).sum(-1)
    weights = reference.edge_softmax(logits, edges).nan_to_num(0)
    keep = by_head(inputs["keep"]).double().abs().nan_to_num(0) if "keep" in inputs else 1
    summed = {"weights": weights * keep, **_sizes(inputs, ["v", "edge_value"]), "edges": edges}
    result = _linear_magnitudes("edge_sum", summed, grad)
    scores = _softmax_magnitudes(weights, result["weights"] * keep, edges)
    if name in inputs:
        result[name] = scores.sum(-1).view_as(inputs[name]) if inputs[name].shape != scores.shape else scores
    if operation == "edge_attention":
        scores = abs(scale) * scores
        result = _linear_magnitudes("edge_dot", {each: inputs[each] for each in ("q", "k", "edges")}, scores) | result
        if "edge_key" in inputs:
            result["edge_key"] = scores[..., None] * inputs["q"].abs().nan_to_num(0)[edges.target]
            terms = (scores[..., None] * _sizes(inputs, ["edge_key"])["edge_key"]).flatten(0, -3)
            result["q"] = result["q"].index_add(0, edges.target.flatten().clamp(min=0), terms)
    return result


def float32_logits(operation, **inputs):
    raised = with_float32(getattr(reference, operation), "q", "k", "edge_key", "edge_bias", "logits")
    typed_like = next(inputs[name] for name in ("v", "q", "logits") if name in inputs)
    return raised(**inputs).to(typed_like.dtype)


def run(operation, inputs, grad=None, wanted=None, function=None):
    """Both passes. The default gradient is the same for every call of one shape."""
    function = function or getattr(sidelong, operation)
    if grad is None:
        with torch.no_grad():
            out = getattr(sidelong, operation)(**inputs)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.device, out.dtype)
    if wanted is None:
        wanted = [name for name, x in inputs.items() if torch.is_tensor(x) and name != "keep"]
    return differentiate(function, inputs, {"out": grad}, wanted), grad


def check(operation, inputs, grad=None, wanted=None, ordinary=True, function=None, *, may_vanish=()):
    """Runs both passes, holds every result to the accuracy rules, and returns the results."""
    ours, grad = run(operation, inputs, grad, wanted, function)
    sizes, plain = partial(magnitudes, operation), partial(float32_logits, operation)
    compare_with(getattr(reference, operation), sizes, ours, inputs, {"out": grad}, ordinary, may_vanish, plain)
    return ours
