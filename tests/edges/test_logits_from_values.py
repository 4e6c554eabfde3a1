"""GAT and GATv2 as their layers call them: the logits are made from `v`, whose gradient includes that path."""

from functools import partial

import pytest
import torch

import sidelong
from sidelong import Edges, reference
from sidelong._edges import edge_gat_of_values
from support import assert_same_bits, compare_with, differentiate, relay, widen
from support.calls import assert_near
from support.edges import PIECE, derivatives, magnitudes, make_inputs, random_edges

each_operation = pytest.mark.parametrize("operation", ["edge_gat", "edge_gatv2"])


def ours(operation, v, **rest):
    return edge_gat_of_values(v, **rest) if operation == "edge_gat" else sidelong.edge_gatv2(k=v, v=v, **rest)


def spelled_out(operation, v, **rest):
    """The arguments of the public operation."""
    if operation == "edge_gatv2":
        return {"k": v, "v": v, **rest}
    of_target, of_source = ((v * half).sum(-1) for half in rest.pop("weight").chunk(2, -1))
    return {"target_term": of_target, "source_term": of_source, "v": v, **rest}


def plain(operation, **inputs):
    return getattr(reference, operation)(**spelled_out(operation, **inputs))


def magnitudes_of(operation, inputs, grads):
    sizes = magnitudes(operation, spelled_out(operation, **inputs), grads)
    if operation == "edge_gatv2":
        return sizes | {"v": sizes["v"] + sizes["k"]}
    of_terms = torch.stack([sizes["target_term"], sizes["source_term"]], -1)[..., None]
    through_terms = (of_terms * inputs["weight"].abs().unflatten(1, (2, -1))).sum(2)
    return sizes | {
        "v": sizes["v"] + through_terms,
        "weight": (of_terms * inputs["v"].abs()[:, :, None]).sum(0).flatten(1),
    }


def inputs_for(backend, operation, points=40, count=300, heads=3, dim=16, optional=True):
    edges = random_edges(backend.device, count, points, points, pads=0.1, hub=PIECE + 40)
    inputs = make_inputs(backend, operation, edges, heads, dim, optional)
    if operation == "edge_gat":
        inputs["weight"] = backend.randn(heads, 2 * dim) * dim**-0.5
    return {name: x for name, x in inputs.items() if name not in ("k", "target_term", "source_term")}


def run(operation, inputs, wanted=None):
    grads = {"out": torch.randn(inputs["v"].shape, generator=torch.Generator().manual_seed(1)).to(inputs["v"])}
    return differentiate(partial(ours, operation), inputs, grads, wanted), grads


def check(operation, inputs):
    found, grads = run(operation, inputs)
    compare_with(partial(plain, operation), partial(magnitudes_of, operation), found, inputs, grads, True)
    return found


@each_operation
@pytest.mark.parametrize(
    ("heads", "dim", "optional"),
    [
        (8, 16, False),
        (3, 24, True),
        (2, 5, True),
        (2, 600, False),
    ],
)
def test_heads_and_dim(edge_backend, operation, heads, dim, optional):
    check(operation, inputs_for(edge_backend, operation, heads=heads, dim=dim, optional=optional))


@pytest.mark.memcheck
def test_gat_with_several_points_in_a_part(each_device):
    """There are 256 parts here, of 5 points, and the last of those in use has 1."""
    inputs = inputs_for(each_device, "edge_gat", points=1276, count=1500, heads=16, dim=128, optional=False)
    assert_same_bits(check("edge_gat", inputs), run("edge_gat", inputs)[0])


@each_operation
@pytest.mark.parametrize("layout", [lambda x: relay(x, offset=1, pad=3), lambda x: relay(x, reversed(range(x.dim())))])
def test_layouts(edge_backend, operation, layout):
    inputs = inputs_for(edge_backend, operation)
    check(operation, {name: layout(x) if torch.is_tensor(x) else x for name, x in inputs.items()})


@each_operation
def test_each_gradient_alone(each_device, operation):
    inputs = inputs_for(each_device, operation)
    every, _ = run(operation, inputs)
    for name in set(every) - {"out"}:
        assert torch.equal(run(operation, inputs, [name])[0][name], every[name]), name


@each_operation
@pytest.mark.usefixtures("deterministic")
def test_points_beyond_those_that_were_sorted(each_device, operation):
    inputs = inputs_for(each_device, operation, optional=False)
    ends = torch.randint(25, (2, 200), device=each_device.device)
    counted, _ = run(operation, inputs | {"edges": Edges(*ends, 40, 40)})
    torch.testing.assert_close(run(operation, inputs | {"edges": Edges(*ends)})[0], counted)


@each_operation
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("points", [0, 5])
def test_no_edges(each_device, operation, points):
    inputs = inputs_for(each_device, operation, optional=False)
    none = torch.empty(0, dtype=torch.int64, device=each_device.device)
    inputs |= {name: inputs[name][:points] for name in ("q", "v") if name in inputs}
    found, _ = run(operation, inputs | {"edges": Edges(none, none, points, points)})
    assert all(x.eq(0).all() for x in found.values())


@each_operation
def test_second_derivatives(each_device, operation):
    inputs = inputs_for(each_device, operation)
    wide = {name: widen(x) for name, x in inputs.items()}
    for first in (None, ["v"], ["weight"], ["edge_term" if operation == "edge_gat" else "q"]):
        found = derivatives(partial(ours, operation), inputs, first=first)
        assert_near(found, derivatives(partial(plain, operation), wide, first=first))


@each_operation
def test_gradients_for_each_sample(each_device, operation):
    inputs = inputs_for(each_device, operation)
    samples = each_device.randn(2, *inputs["v"].shape)

    def loss(v, weight):
        return ours(operation, **inputs | {"v": v, "weight": weight}).float().square().sum()

    gradients = torch.func.grad(loss, (0, 1))
    mapped = torch.func.vmap(gradients, (0, None))(samples, inputs["weight"])
    assert_near(mapped, map(torch.stack, zip(*(gradients(v, inputs["weight"]) for v in samples), strict=True)))


def test_gat_needs_a_point_for_each_target(each_device):
    inputs = inputs_for(each_device, "edge_gat", optional=False)
    target, source = torch.tensor([[49], [0]], device=each_device.device)
    for edges in (Edges(target, source, 50, 40), Edges(target, source)):
        with pytest.raises(ValueError, match=r"^edge_gat: .* 50 targets"):
            ours("edge_gat", **inputs | {"edges": edges})
    with pytest.raises(ValueError, match=r"weight must have shape \[heads, 2 \* dim\] = \[3, 32\], got \[3, 16\]"):
        ours("edge_gat", **inputs | {"weight": inputs["weight"][:, :16]})
