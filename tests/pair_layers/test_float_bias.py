"""The pair bias's own kernels for float32."""

import pytest
import torch

import sidelong
from support import Backend
from support.layers import check, make_inputs, results

both_kernels = pytest.mark.reaches("float_bias$", "float_bias_backward", on="sm80")


def bias_inputs(backend, n, heads=16, **options):
    return make_inputs(backend, "bias", n=n, width=128, heads=heads, biases=True, **options)


@both_kernels
@pytest.mark.memcheck
@pytest.mark.parametrize(("n", "heads", "rms"), [(1, 16, False), (19, 5, False), (41, 12, True), (150, 16, False)])
def test_values(float_sm80, n, heads, rms):
    inputs = bias_inputs(float_sm80, n, heads)
    check("bias", inputs | {"rms": rms})


@both_kernels
@pytest.mark.sanitize
@pytest.mark.parametrize("wanted", [["z"], ["projection"], ["norm.bias"]])
def test_strided_pairs_and_some_gradients(float_sm80, wanted):
    inputs = bias_inputs(float_sm80, 21)
    inputs["z"] = inputs["z"].transpose(1, 2)[:, 2:, :13]
    check("bias", inputs, wanted, grad=float_sm80.randn(2, 13, 19, 16).permute(0, 3, 2, 1))


@both_kernels
def test_a_large_mean_and_no_eps(float_sm80):
    """The lanes past a row's end have zeros, whose variance is zero."""
    inputs = bias_inputs(float_sm80, 11)
    check("bias", inputs | {"z": inputs["z"] + 1000, "eps": 0.0})


@both_kernels
def test_gradients_repeat(float_sm80):
    inputs = bias_inputs(float_sm80, 70)
    first, grad = results("bias", inputs)
    second, _ = results("bias", inputs, grad=grad)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.sanitize
@pytest.mark.reaches("unfold", on="sm80")
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_no_pairs(float_sm80, axis):
    inputs = bias_inputs(float_sm80, 5)
    inputs["z"] = inputs["z"].narrow(axis, 1, 0)
    found, _ = results("bias", inputs)
    assert not any(x.any() for x in found.values())


@both_kernels
def test_a_nan_reaches_only_its_pair(float_sm80):
    inputs = bias_inputs(float_sm80, 19)
    inputs["z"][1, 3, 17, 5] = torch.nan
    found, _ = results("bias", inputs)
    is_reached = inputs["z"].isnan().any(-1, keepdim=True)
    assert torch.equal(found["out"].isnan().movedim(1, -1), is_reached.expand(-1, -1, -1, 16))
    assert torch.equal(found["z"].isnan(), is_reached.expand(-1, -1, -1, 128))


@pytest.mark.parametrize("sizes", [{"width": 64}, {"width": 128, "heads": 17}])
def test_other_sizes_take_the_row_kernels(sizes):
    inputs = make_inputs(Backend("cpu", "", torch.float32), "bias", n=3, **sizes)
    with sidelong.record_kernels(as_if=90) as kernels:
        results("bias", inputs)
    assert "matrix_product" in kernels
    assert not any(name.startswith("float_bias") for name in kernels)
