"""Which calls take a GPU's fused kernels, and those kernels at sizes that fill the device."""

from functools import partial

import pytest
import torch

import sidelong
from support import Backend, relay
from support.layers import LAYERS, check, make_inputs, results, run


def fused_kernels(layer, width):
    """Of both passes."""
    if layer == "bias":
        return {"attention_front", "project_backward"}
    if layer in ("starting", "ending"):
        return {"attention_front", "project_output", "attention_tail_backward", "project_backward"}
    if layer in ("outgoing", "incoming"):
        own = {f"multiplication_{end}{which}" for end in ("front", "tail") for which in ("", "_backward")}
        return own | ({"project_backward"} if width > 128 else set())
    own = {f"{layer}_transition", f"{layer}_transition_backward"}
    return own | ({"project_backward"} if width > 128 else set())


CPU = Backend("cpu", "", torch.bfloat16)


class KernelFor:
    """Stands in for `sidelong`, and gives each call's path in place of its result."""

    def __getattr__(self, name):
        return partial(sidelong.kernel_for, getattr(sidelong, name))


def planned_kernels(layer, inputs, capability, autocast=None):
    """The layer's own fused kernels that such a GPU would start."""
    with sidelong.record_kernels(as_if=capability) as kernels:
        results(layer, inputs, autocast=autocast)
    return {name for name in kernels if "<sm" in name}


@pytest.mark.parametrize("z_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("capability", "width"), [(90, 64), (90, 128), (90, 256), (80, 64), (86, 128), (100, 128)])
@pytest.mark.parametrize("layer", LAYERS)
def test_models_calls_are_fused(layer, capability, width, z_type):
    inputs = make_inputs(CPU, layer, n=3, width=width, z_type=z_type, biases=True, heads=width // 32)
    inputs["z"] = inputs["z"].transpose(1, 2)
    if layer != "bias":
        inputs |= {"residual": True, "dropout_scale": torch.ones(2, 3, 1, 1 if z_type == torch.float32 else width)}
    family = "sm90" if capability == 90 else "sm80"
    expected = {f"{name}<{family}, bfloat16, {width}>" for name in fused_kernels(layer, width)}
    assert planned_kernels(layer, inputs, capability, torch.bfloat16) == expected


@pytest.mark.parametrize(
    ("layer", "capability", "sizes"),
    [
        ("swiglu", 90, {"width": 384}),
        ("swiglu", 80, {"width": 256}),
        ("swiglu", 90, {"width": 64, "hidden": 96}),
        ("relu", 90, {"width": 64, "hidden": 1088}),
        ("outgoing", 90, {"width": 64, "hidden": 128}),
        ("outgoing", 90, {"width": 64, "z_type": torch.float16}),
        ("starting", 90, {"width": 64, "z_type": torch.float32}),
        ("starting", 90, {"width": 64, "heads": 64}),
        ("bias", 90, {"width": 64, "heads": 33}),
    ],
)
def test_other_calls_take_the_row_kernels(layer, capability, sizes):
    assert planned_kernels(layer, make_inputs(CPU, layer, n=3, **sizes), capability) == set()


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("layer", "width", "sizes"),
    [
        *((layer, width, {}) for layer in LAYERS for width in (64, 128, 256)),
        ("ending", 256, {"hidden": 1024, "heads": 32}),
        ("bias", 128, {"heads": 19}),
        ("relu", 128, {"hidden": 64}),
        ("relu", 256, {"hidden": 64}),
        ("swiglu", 256, {"hidden": 192}),
        ("starting", 128, {"hidden": 64, "heads": 2}),
    ],
)
def test_kernel_for_names_what_runs(gpu, layer, width, sizes):
    inputs = make_inputs(gpu, layer, n=19, width=width, biases=True, **sizes)
    with sidelong.record_kernels() as kernels:
        check(layer, inputs)
    path = "rows" if (gpu.kernel, width) == ("sm80", 256) else gpu.kernel
    assert run(KernelFor(), layer, **inputs) == path
    assert {name.partition("<")[0] for name in kernels if f"<{path}," in name} == set(
        fused_kernels(layer, width) if path != "rows" else ()
    )


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("layer", "width"),
    [
        ("outgoing", 128),
        ("swiglu", 128),
        ("ending", 128),
        ("relu", 64),
        ("bias", 64),
        ("incoming", 256),
        ("swiglu", 256),
    ],
)
def test_kernels_with_no_reference(gpu, layer, width):
    """For racecheck. On sm80 the weights' gradients and width 256 are cuBLAS's work, so they are left out."""
    if (gpu.kernel, width) == ("sm80", 256):
        pytest.skip("it takes the row kernels")
    inputs = make_inputs(gpu, layer, n=19, width=width, biases=layer != "swiglu", heads=4)
    found, _ = results(layer, inputs, None if gpu.kernel == "sm90" else ["z"])
    assert all(x.isfinite().all() and x.any() for x in found.values())


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("layer", LAYERS)
def test_several_tiles_for_each_block(gpu, layer, width):
    inputs = make_inputs(gpu, layer, n=141, width=width, batch=(9,), z_type=torch.float32, heads=width // 32)
    if layer != "bias":
        inputs |= {"residual": True, "dropout_scale": gpu.chance(0.75, 9, 1, 141, width) / 0.75}
    check(layer, inputs, autocast=gpu.dtype)


@pytest.mark.large
@pytest.mark.parametrize(
    ("layer", "width", "copies"),
    [
        ("incoming", 128, 700),
        ("outgoing", 256, 80),
        ("ending", 128, 700),
        ("swiglu", 128, 350),
        ("relu", 128, 90),
        ("outgoing", 96, 200),
    ],
)
def test_several_strips(gpu, layer, width, copies):
    """Copies of one input give copies of its results, and multiples of its weights' gradients."""
    inputs = make_inputs(gpu, layer, n=71, width=width, batch=(1,), biases=layer != "swiglu", heads=4) | {
        "residual": True
    }
    one, grad = results(layer, inputs)
    inputs["z"] = inputs["z"].repeat(copies, 1, 1, 1)
    with sidelong.record_kernels() as kernels:
        many, _ = results(layer, inputs, grad=grad.expand_as(inputs["z"]))
    last_of_a_strip = (
        "project_backward",
        "multiplication_front_backward",
        f"{layer}_transition_b",
        "normalize_backward",
    )
    assert any(sum(name.startswith(last) for name in kernels) > 1 for last in last_of_a_strip)
    for name, x in many.items():
        expected = one[name].expand_as(x) if name in ("out", "z") else copies * one[name]
        assert (x - expected).norm(dtype=torch.float32) < 4e-3 * expected.norm(dtype=torch.float32), name


@pytest.mark.parametrize("shape", [(700, 3, 1), (5, 70, 3), (2, 3, 100)])
@pytest.mark.parametrize("joins", [False, True])
def test_transition_of_short_rows(gpu, shape, joins):
    inputs = make_inputs(gpu, "swiglu", width=64) | {"z": gpu.randn(*shape, 64), "mask": gpu.chance(0.8, *shape)}
    check("swiglu", inputs | {"dropout_scale": gpu.randn(*(shape if joins else (shape[0], 1, shape[2])), 64)})


def test_gradient_of_a_sum_stays_fused(gpu):
    """It comes in with strides of zero."""
    inputs = make_inputs(gpu, "swiglu", width=64)
    with sidelong.record_kernels() as kernels:
        run(sidelong, "swiglu", **inputs | {"z": inputs["z"].requires_grad_()}).sum().backward()
    assert any(name.startswith("swiglu_transition_backward") for name in kernels)


@pytest.mark.memcheck
def test_in_place_on_a_z_that_is_not_aligned(gpu):
    inputs = make_inputs(gpu, "incoming", n=19, width=64)
    expected = run(sidelong, "incoming", **inputs, residual=True)
    inputs |= {"z": relay(inputs["z"], offset=1), "inplace": True}
    assert run(KernelFor(), "incoming", **inputs) == "rows"
    assert (run(sidelong, "incoming", **inputs) - expected).float().norm() < 0.02 * expected.float().norm()


@pytest.mark.large
def test_block_of_8192_tokens_in_place(gpu):
    block = sidelong.nn.PairBlock(128).cuda().eval()
    torch.nn.init.normal_(block.transition.output.weight, std=0.05)
    z = torch.randn(1, 8192, 8192, 128, device="cuda", dtype=gpu.dtype)
    with torch.no_grad():  # the other layers start as the identity
        expected = block.transition(z[:, -2:], residual=True)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        block(z, inplace=True)
    assert torch.cuda.max_memory_allocated() - before <= 1.5 * z.nbytes
    assert torch.equal(z[:, -2:], expected)
