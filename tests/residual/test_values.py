import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sidelong
from support import assert_same_bits, differentiate, relay
from support.residual import check, compare, make_inputs, ours, random_grads

NORMS = [None, "layer", "rms"]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("hidden", [1, 7, 8, 136, 768, 1001, 5000, 16384, 65536])
def test_hidden_sizes(any_backend, hidden, norm):
    # The norm of one value does not depend on its size, and a vector's gradient is then one sum, which may cancel.
    cancelled = ["normed", "t0", "t1", "t2", "weight", "bias"] if hidden == 1 else []
    check(make_inputs(any_backend, 2, 3, hidden, norm=norm), may_vanish=cancelled)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rows", "hidden"),
    [
        pytest.param(4500, 264, marks=pytest.mark.reaches("forward<narrow", "backward<narrow", unless=torch.float32)),
        pytest.param(300, 8200, marks=pytest.mark.reaches("norm_backward<aligned, cluster")),
        pytest.param(2, 40_001, marks=pytest.mark.reaches("residual_row_sums")),
        pytest.param(37, 12, marks=pytest.mark.reaches("norm_forward<general", "norm_backward<general")),
    ],
)
def test_many_rows_repeat_bit_for_bit(any_backend, rows, hidden):
    for norm in (None, "layer", "rms"):
        inputs = make_inputs(any_backend, rows, hidden, norm=norm)
        if norm == "rms":
            inputs["t0"] = inputs["t0"].float()
        grads = random_grads(inputs)
        assert_same_bits(check(inputs, grads), differentiate(ours, inputs, grads))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("shape", [(0, 16), (3, 0)])
def test_empty_tensors(each_device, shape, norm):
    inputs = make_inputs(each_device, *shape, norm=norm)
    grads = dict.fromkeys(["normed", "total"] if norm else ["total"], inputs["t0"])
    for name, result in differentiate(ours, inputs, grads).items():
        assert result.shape == inputs.get(name, inputs["t0"]).shape
        assert result.eq(0).all()


def test_sum_is_rounded_once(any_backend):
    x = torch.full((2, 9), 60_000, dtype=torch.float16, device=any_backend.device)
    assert sidelong.residual_add([x, x, x], [1, 1, -1]).eq(60_000).all()


@pytest.mark.parametrize("hidden", [100, 4096, 20_000])
def test_layer_norm_of_rows_with_a_large_mean(any_backend, hidden):
    x = 1000 + 0.1 * any_backend.randn(8, hidden, dtype=torch.float32)
    normed = check({"t0": x, "weight": torch.ones_like(x[0])}, ordinary=False)["normed"]
    exact = torch.nn.functional.layer_norm(x.double(), [hidden])
    assert (normed - exact).abs().max() < 1e-3  # half a float32 step at 1,000 is 3e-4 deviations


def test_layer_norm_with_an_outlier_first(any_backend):
    inputs = make_inputs(any_backend, 4, 4096, norm="layer")
    inputs["t0"][:, 0] = 3000
    check(inputs, ordinary=False)


def test_float32_stream_with_narrow_terms(any_backend):
    inputs = make_inputs(any_backend, 5, 64, norm="rms")
    inputs["t2"] = any_backend.randn(5, 64, dtype=torch.float32)
    results = check(inputs)
    assert (results["normed"].dtype, results["total"].dtype) == (any_backend.dtype, torch.float32)
    assert check(inputs | {"dtype": torch.float16})["normed"].dtype == torch.float16


def test_float32_bias_does_not_widen_the_total(any_backend):
    x = any_backend.randn(3, 8)
    assert sidelong.residual_add([x[0].float(), x]).dtype == any_backend.dtype


@pytest.mark.parametrize("used", [0, 1])
def test_gradient_of_one_output_alone(each_device, used):
    inputs = make_inputs(each_device, 6, 40, norm="layer")
    grads = random_grads(inputs)
    name = list(grads)[used]
    found = differentiate(lambda **given: ours(**given)[used], inputs, {name: grads[name]}, ["t0", "t1", "t2"])
    compare(found, inputs, {each: grad * (each == name) for each, grad in grads.items()})


def test_nan_fills_its_row_alone(any_backend):
    inputs = make_inputs(any_backend, 3, 40, norm="layer")
    inputs["t2"][1, 5] = torch.nan
    normed, total = ours(**inputs)
    assert total.isnan().nonzero().tolist() == [[1, 5]]
    assert normed.isnan().sum(-1).tolist() == [0, 40, 0]


@pytest.mark.large
@pytest.mark.parametrize("norm", [None, "layer"])
def test_past_two_billion_elements(gpu, norm):
    x = torch.randn(2**27 + 5, 16, device="cuda", dtype=gpu.dtype)
    inputs = {"t0": x, "t1": gpu.randn(16), "scales": [0.5, 1]} | ({"weight": gpu.randn(16)} if norm else {})
    grads = {name: torch.randn_like(x) for name in (["normed", "total"] if norm else ["total"])}
    results = differentiate(ours, inputs, grads, ["t0"])
    results, grads = ({name: y[-40:] for name, y in tensors.items()} for tensors in (results, grads))
    compare(results, inputs | {"t0": x[-40:]}, grads)


@pytest.mark.usefixtures("deterministic")
@settings(max_examples=50)
@given(data=st.data())
def test_any_shapes_strides_and_types(any_backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    shape = (*draw(st.lists(st.integers(1, 5), max_size=3)), draw(st.one_of(st.integers(8, 80), st.integers(8, 5000))))

    def tensor(*sizes, dtype=None):
        values = any_backend.randn(*sizes, dtype=dtype or draw(st.sampled_from([None, None, torch.float32])))
        steps = st.sampled_from([0, 0, 1, 8])
        return relay(values, draw(st.none() | st.permutations(range(len(sizes)))), draw(steps), draw(steps))

    are_full = draw(st.lists(st.booleans(), min_size=1, max_size=5).filter(any))
    inputs = {f"t{i}": tensor(*(shape if is_full else shape[-1:])) for i, is_full in enumerate(are_full)}
    scales = st.lists(st.sampled_from([1, 0.5, -1 / 3, 2.0]), min_size=len(are_full), max_size=len(are_full))
    inputs["scales"] = draw(st.none() | scales)
    if draw(st.booleans()):
        inputs |= {"weight": tensor(shape[-1]), "rms": draw(st.booleans()), "eps": draw(st.sampled_from([1e-5, 0.1]))}
        inputs |= {"bias": tensor(shape[-1])} if draw(st.booleans()) else {}
    grads = {name: tensor(*shape, dtype=grad.dtype) for name, grad in random_grads(inputs).items()}
    differentiable = [name for name, x in inputs.items() if isinstance(x, torch.Tensor)]
    check(inputs, grads, draw(st.none() | st.lists(st.sampled_from(differentiable), unique=True)))
