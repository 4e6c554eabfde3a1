"""Tensors as scales, and norms whose weight is absent or broadcasts: the calls that take the modulated kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sidelong
from support import assert_same_bits, differentiate, relay
from support.residual import check, compare, make_gated_inputs, ours, random_grads

NARROW = pytest.mark.reaches("norm_modulated_forward<narrow", "norm_modulated_backward<narrow", unless=torch.float32)
ALIGNED = pytest.mark.reaches("norm_modulated_forward<aligned", "norm_modulated_backward<aligned")
GENERAL = pytest.mark.reaches("norm_modulated_forward<general", "norm_modulated_backward<general")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("shape", "conditioning"),
    [
        pytest.param((3, 50, 768), (3, 50, 768), id="by token", marks=NARROW),
        pytest.param((3, 1100, 136), (3, 1, 136), id="by sample", marks=[NARROW, pytest.mark.reaches("reduction")]),
        pytest.param((5, 70, 384), (1, 70, 384), id="shared by the samples", marks=NARROW),
        pytest.param((2, 3, 7, 128), (2, 1, 7, 128), id="batches of samples", marks=NARROW),
        pytest.param((4, 5, 9, 8), (5, 1, 8), id="two summed axes", marks=NARROW),
        pytest.param((2, 37, 1001), (2, 1, 1001), id="odd", marks=GENERAL),
        pytest.param((2, 3, 5000), (5000,), id="wider than a block"),
        pytest.param((2, 2, 67, 4104), (2, 1, 67, 4104), id="long shared runs of wide rows"),
        pytest.param((3, 4099, 64), (1, 4099, 64), id="long shared runs of short rows", marks=NARROW),
        pytest.param((3, 40_000), (40_000,), id="very wide", marks=pytest.mark.reaches("sums in the workspace")),
    ],
)
def test_adaptive_norm_repeats_bit_for_bit(any_backend, shape, conditioning):
    inputs = make_gated_inputs(any_backend, shape, conditioning)
    grads = random_grads(inputs)
    assert_same_bits(check(inputs, grads), differentiate(ours, inputs, grads))


@ALIGNED
def test_float32_stream_with_slices_of_one_projection(any_backend):
    inputs = make_gated_inputs(any_backend, (2, 9, 64), (2, 9, 64))
    inputs["t0"] = inputs["t0"].float()
    inputs["g1"], inputs["weight"], inputs["bias"] = any_backend.randn(2, 9, 192).chunk(3, -1)
    results = check(inputs)
    assert (results["normed"].dtype, results["total"].dtype) == (any_backend.dtype, torch.float32)


@NARROW
@pytest.mark.parametrize("gate", [(3, 70, 1), (3, 1, 64)])
def test_the_gated_term_may_come_first(any_backend, gate):
    inputs = make_gated_inputs(any_backend, (3, 70, 64), (3, 1, 64)) | {
        "scales": [1, -0.5],
        "g0": any_backend.randn(*gate),
    }
    del inputs["g1"]
    check(inputs, wanted=["t0", "t1", "weight"])


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("terms", [["t0"], ["t0", "t1"]])
def test_no_weight(any_backend, terms, rms, bias):
    inputs = {name: any_backend.randn(7, 200) for name in terms} | {"weight": None, "rms": rms}
    check(inputs | ({"bias": any_backend.randn(200)} if bias else {}))


@pytest.mark.sanitize
@pytest.mark.reaches("add_modulated_forward<narrow", "add_modulated_backward<narrow", unless=torch.float32)
@pytest.mark.parametrize("mask", [(2, 1, 6, 32), (2, 6, 1, 32), (2, 6, 6, 1), (2, 1, 1, 1)])
def test_dropout(any_backend, mask):
    inputs = {name: any_backend.randn(2, 6, 6, 32) for name in ("t0", "t1")}
    kept = (torch.arange(torch.Size(mask).numel(), device=any_backend.device) % 3 != 0).view(mask)
    inputs["g1"] = kept / 0.75  # float32, as the models' masks are
    results = check(inputs, wanted=["t0", "t1"])
    assert results["total"].dtype == any_backend.dtype
    assert torch.equal(results["total"] * ~kept, inputs["t0"] * ~kept)
    assert not (results["t1"] * ~kept).any()


@pytest.mark.reaches("add_modulated_forward<narrow", "add_modulated_backward<narrow", unless=torch.float32)
@pytest.mark.parametrize(
    ("shape", "gate"),
    [((2, 5000, 128), (2, 5000, 128)), ((2, 5000, 128), (1, 5000, 128)), ((2, 9, 5000), (2, 1, 5000))],
)
def test_large_gated_sums(any_backend, shape, gate):
    inputs = {name: any_backend.randn(*shape) for name in ("t0", "t1")}
    check(inputs | {"g1": any_backend.randn(*gate), "sigmoid": True})


def test_saturated_gates(any_backend):
    x = torch.ones(1, 8, dtype=any_backend.dtype, device=any_backend.device)
    logits = x.new_tensor([-torch.inf, -1e4, -200, 0, 0, 200, 1e4, torch.inf])
    found = differentiate(ours, {"t0": x, "g0": logits, "sigmoid": True}, {"total": x})
    assert found["total"].tolist() == [[0, 0, 0, 0.5, 0.5, 1, 1, 1]]
    assert found["g0"].tolist() == [0, 0, 0, 0.25, 0.25, 0, 0, 0]


@pytest.mark.parametrize(("name", "spoiled"), [("g1", 3 * 40), ("weight", 3), ("bias", 3)])
def test_nan_reaches_its_sample_alone(any_backend, name, spoiled):
    inputs = make_gated_inputs(any_backend, (2, 3, 40), (2, 1, 40))
    inputs[name][1, 0, 5] = torch.nan
    assert ours(**inputs)[0].isnan().sum((1, 2)).tolist() == [0, spoiled]


def test_norm_of_rows_with_a_large_mean(any_backend):
    x = 1000 + 0.1 * any_backend.randn(8, 4096, dtype=torch.float32)
    exact = torch.nn.functional.layer_norm(x.double(), [4096])
    assert (sidelong.residual_norm([x])[0] - exact).abs().max() < 1e-3


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("shape", "conditioning"), [((2, 0, 16), (2, 1, 16)), ((0, 3, 16), (3, 16)), ((3, 0), (3, 1))])
def test_empty_tensors(each_device, shape, conditioning):
    inputs = make_gated_inputs(each_device, shape, conditioning)
    for name, result in differentiate(ours, inputs, dict.fromkeys(["normed", "total"], inputs["t0"])).items():
        assert result.shape == inputs.get(name, inputs["t0"]).shape
        assert result.eq(0).all()


@pytest.mark.large
def test_past_two_billion_elements(gpu):
    x = torch.randn(2**22 + 5, 4, 128, device="cuda", dtype=gpu.dtype)
    inputs = {"t0": x, "g0": gpu.randn(len(x), 1, 1), "weight": gpu.randn(len(x), 1, 128)}
    grads = dict.fromkeys(["normed", "total"], torch.randn_like(x))
    results = differentiate(ours, inputs, grads, ["t0", "weight"])
    compare(*({name: y[-40:] for name, y in tensors.items()} for tensors in (results, inputs, grads)))


@pytest.mark.usefixtures("deterministic")
@settings(max_examples=30)
@given(data=st.data())
def test_any_broadcasts_strides_and_types(any_backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = (*draw(st.lists(st.integers(1, 4), max_size=4)), draw(st.sampled_from([8, 13, 64, 100, 520])))

    def tensor(*sizes, dtype=None):
        values = any_backend.randn(*sizes, dtype=dtype or draw(st.sampled_from([None, None, torch.float32])))
        steps = st.sampled_from([0, 0, 0, 1, 8])
        return (
            relay(values, draw(st.none() | st.permutations(range(len(sizes)))), draw(steps), draw(steps))
            if sizes
            else values
        )

    def broadcast():
        return tensor(*[draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]])

    are_full = draw(st.lists(st.booleans(), min_size=1, max_size=5).filter(any))
    inputs = {f"t{i}": tensor(*(shape if is_full else shape[-1:])) for i, is_full in enumerate(are_full)}
    inputs |= {f"g{i}": broadcast() for i in range(len(are_full)) if draw(st.booleans())}
    inputs |= {"scales": [draw(st.sampled_from([1, -0.5])) for _ in are_full], "sigmoid": draw(st.booleans())}
    if draw(st.booleans()):
        inputs |= {"weight": broadcast() if draw(st.booleans()) else None, "rms": draw(st.booleans())}
        inputs |= {"bias": broadcast()} if draw(st.booleans()) else {}
    grads = {name: tensor(*shape, dtype=grad.dtype) for name, grad in random_grads(inputs).items()}
    differentiable = [name for name, x in inputs.items() if isinstance(x, torch.Tensor)]
    # A gradient of a few elements is a few sums, which may cancel: under a norm, that of a row's one gate is nearly 0.
    few = [name for name in differentiable if inputs[name].shape[-1:] != shape[-1:]]
    wanted = draw(st.none() | st.lists(st.sampled_from(differentiable), unique=True))
    check(inputs, grads, wanted, may_vanish=few)
