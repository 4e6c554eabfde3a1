"""Inputs for the pair layers, and their comparison with the reference.

Inputs are a flat dict. A map's weight has the map's name, and its bias that name and `.bias`.
"""

from functools import partial

import torch

import sidelong
from sidelong import reference
from support import assert_accurate, differentiate, is_floating, widen

# A function, and the options that make it this layer.
LAYERS = {
    "outgoing": ("triangle_multiplication", {"direction": "outgoing"}),
    "incoming": ("triangle_multiplication", {"direction": "incoming"}),
    "starting": ("triangle_attention", {"node": "starting"}),
    "ending": ("triangle_attention", {"node": "ending"}),
    "swiglu": ("transition", {}),
    "relu": ("transition", {"gate": None}),
    "bias": ("pair_bias", {}),
}
UPDATES = [layer for layer in LAYERS if layer != "bias"]
TRIANGLES = UPDATES[:4]


def weight_shapes(layer, width, hidden=None, heads=2):
    """A norm's has one axis."""
    function = LAYERS[layer][0]
    hidden = hidden or (4 * width if function == "transition" else width)
    norm, up, down = (width,), (hidden, width), (width, hidden)
    if function == "triangle_multiplication":
        front = dict.fromkeys(["a", "a_gate", "b", "b_gate"], up)
        return {"norm_in": norm, **front, "norm_out": (hidden,), "output": down, "output_gate": (width, width)}
    if function == "triangle_attention":
        front = dict.fromkeys(["query", "key", "value", "gate"], up)
        return {"norm": norm, **front, "pair_bias": (heads, width), "output": down}
    if function == "transition":
        return {"norm": norm, "hidden": up, **({"gate": up} if layer == "swiglu" else {}), "output": down}
    return {"norm": norm, "projection": (heads, width)}


def make_inputs(backend, layer, n=11, width=16, batch=(2,), *, biases=False, z_type=None, weight_type=None, **sizes):
    """With float32 weights, and a mask that is not symmetric. A key's or pair bias's bias would cancel."""
    weight = partial(backend.randn, dtype=weight_type or torch.float32)
    inputs = {"z": backend.randn(*batch, n, n, width, dtype=z_type)}
    if layer != "bias":
        inputs["mask"] = backend.chance(0.8, *batch, n, n)
    for name, shape in weight_shapes(layer, width, **sizes).items():
        inputs[name] = 1 + 0.2 * weight(*shape) if len(shape) == 1 else weight(*shape) * shape[1] ** -0.5
        if len(shape) == 1 or (biases and name not in ("key", "pair_bias")):
            inputs[f"{name}.bias"] = 0.2 * weight(shape[0])
    if layer == "relu":  # see test_relu_near_its_kink
        inputs["hidden.bias"] = 8 * weight(len(inputs["hidden"])).sign()
    return inputs


def run(ops, layer, autocast=None, /, **inputs):
    """The layer's function in the module `ops`."""
    function, options = LAYERS[layer]
    arguments = {name: x for name, x in inputs.items() if not name.endswith(".bias")}
    arguments |= {name[:-5]: (arguments.get(name[:-5]), x) for name, x in inputs.items() if name.endswith(".bias")}
    with torch.autocast(inputs["z"].device.type, autocast, enabled=autocast is not None):
        return getattr(ops, function)(**options | arguments)


def learnable(inputs):
    return [name for name, x in inputs.items() if is_floating(x) and name not in ("mask", "dropout_scale")]


def results(layer, inputs, wanted=None, autocast=None, grad=None):
    """Ours, and the incoming gradient."""
    ours = partial(run, sidelong, layer, autocast)
    if grad is None:
        with torch.no_grad():
            grad = torch.randn_like(ours(**inputs))
    return differentiate(ours, inputs, {"out": grad}, learnable(inputs) if wanted is None else wanted), grad


def check(layer, inputs, wanted=None, autocast=None, ordinary=True, grad=None, vanishing=()):
    """Runs both passes, holds every result to the accuracy rules, and returns the results.

    In place of the sum of its terms' magnitudes, each result has its own largest element, which is smaller. Those that
    are `vanishing` have the largest of any result.
    """
    ours, grad = results(layer, inputs, wanted, autocast, grad)
    wanted = [name for name in ours if name != "out"]
    plain = differentiate(partial(run, reference, layer, autocast), inputs, {"out": grad}, wanted)
    wide = {name: widen(x) for name, x in inputs.items()}
    exact = differentiate(partial(run, reference, layer), wide, {"out": grad.double()}, wanted)
    largest = max((x.nan_to_num(0, 0, 0).abs().max() for x in exact.values() if x.numel()), default=0)
    for name in ours:
        magnitude = torch.full_like(exact[name], largest) if name in vanishing else exact[name].abs()
        rounding = max(autocast or inputs["z"].dtype, ours[name].dtype, key=lambda each: torch.finfo(each).eps)
        vanishes = name in vanishing
        assert_accurate(
            name, ours[name], plain[name], exact[name], magnitude, rounding, ordinary and not vanishes, vanishes
        )
    return ours
