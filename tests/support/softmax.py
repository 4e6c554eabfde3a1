"""Masked softmax's comparison with the reference."""

import torch

import sidelong
from sidelong import reference
from support import compare_with, differentiate


def magnitudes(inputs, grads):
    out = reference.softmax(**inputs)
    weighted = out * grads["out"].abs().nan_to_num(0, 0)
    row = weighted.sum(-1, keepdim=True)
    logits = weighted + out * row
    result = {"out": out, "x": abs(inputs.get("scale", 1)) * logits}
    if "mask" in inputs:
        result["mask"] = logits.sum_to_size(inputs["mask"].shape)
    if "sinks" in inputs:
        result["sinks"] = ((1 - out.sum(-1, keepdim=True)) * row).sum_to_size(out.shape[-3], 1, 1).flatten()
    return result


def float32_logits(x, **others):
    return reference.softmax(x.float(), **others).to(x.dtype)


def compare(ours, inputs, grads, ordinary=True, *, may_vanish=()):
    compare_with(reference.softmax, magnitudes, ours, inputs, grads, ordinary, may_vanish, float32_logits)


def check(inputs, grad=None, wanted=None, ordinary=True, function=sidelong.softmax, *, may_vanish=()):
    """Runs both passes, holds every result to the accuracy rules, and returns the results."""
    x = inputs["x"]
    grads = {"out": torch.randn(x.shape, device=x.device).to(x.dtype) if grad is None else grad}
    ours = differentiate(function, inputs, grads, wanted)
    compare(ours, inputs, grads, ordinary, may_vanish=may_vanish)
    return ours
