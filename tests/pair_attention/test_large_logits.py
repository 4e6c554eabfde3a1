"""Logits far beyond what a float32 log-sum-exp resolves. On a GPU, such queries take the exact path."""

import pytest
import torch

import sidelong
from sidelong.compat import deepspeed
from support import assert_same_bits, differentiate
from support.pair_attention import check, compare, make_inputs, random_grads

# Several rows, and the one row that has GPU kernels of its own.
each_layout = pytest.mark.parametrize("sizes", [{"batch": (2,), "rows": 4}, {"batch": (3,), "rows": 1}], ids=str)


@each_layout
def test_squared_distance_bias_with_a_mask(backend, sizes):
    """Where the mask hides a point from itself, its nearest visible neighbour is at -1e5 or so."""
    inputs = make_inputs(backend, queries=150, gate=True, **sizes) | {"return_lse": True}
    points = torch.rand(150, 3, device=backend.device) * 5000
    inputs["pair_bias"] = -(points[:, None] - points).square().sum(-1) + inputs["pair_bias"]
    inputs["key_mask"] = backend.chance(0.5, *inputs["key_mask"].shape)
    inputs["pair_bias"][..., 1::2] = inputs["pair_bias"][..., ::2]  # so that two keys share most queries' weight
    check(inputs, ordinary=False)


@each_layout
@pytest.mark.parametrize("level", [3e4, 1e9, 3e38])
def test_diagonal_forced_by_a_bias(backend, sizes, level):
    inputs = make_inputs(backend, queries=100, mask=None, **sizes)
    inputs["pair_bias"] = torch.eye(100, device=backend.device) * level
    grads = random_grads(inputs)
    results = differentiate(sidelong.pair_attention, inputs, grads)
    assert torch.equal(results["out"], inputs["v"])
    assert torch.equal(results["v"], grads["out"])


@each_layout
@pytest.mark.parametrize("bias_type", [None, torch.float32])
def test_several_keys_raised_alike(backend, sizes, bias_type):
    inputs = make_inputs(backend, queries=70, keys=530, mask="float", **sizes) | {"return_lse": True}
    inputs["pair_bias"] = inputs["pair_bias"].to(bias_type)
    inputs["pair_bias"][..., ::3, 5::7] = 2.0**15
    check(inputs, ordinary=False)


@each_layout
def test_mask_that_cancels_a_large_bias(backend, sizes):
    """Padding at -1e9 under a diagonal at +1e9. Float32 keeps nothing of q . k there, but no weight may pass 1."""
    inputs = make_inputs(backend, queries=100, mask=None, **sizes)
    inputs["pair_bias"] = torch.eye(100, device=backend.device) * 1e9
    inputs["key_mask"] = (torch.arange(100, device=backend.device) >= 70) * -1e9
    check(inputs, wanted=["v"], ordinary=False)


@each_layout
@pytest.mark.parametrize("mask", ["bool", "float"])
@pytest.mark.parametrize("low_type", [None, torch.float32])
def test_causal_bias_with_left_padding_at_the_lowest_value(backend, sizes, mask, low_type):
    """A padded query's keys are all lowered, some by the bias and some by the mask, and must tie."""
    inputs = make_inputs(backend, queries=100, mask=None, **sizes)
    dtype = low_type or backend.dtype
    low = torch.finfo(dtype).min
    inputs["pair_bias"] = torch.full((100, 100), low, dtype=dtype, device=backend.device).triu(1)
    visible = (torch.arange(100, device=backend.device) >= 30).repeat(*inputs["q"].shape[:2], 1, 1, 1)
    inputs["key_mask"] = visible if mask == "bool" else torch.full_like(visible, low, dtype=dtype) * ~visible
    check(inputs, ordinary=False)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 1e-30, 64.0])
def test_any_scale(backend, scale):
    inputs = make_inputs(backend, mask="float") | {"scale": scale}
    inputs["pair_bias"] = inputs["pair_bias"].float()
    inputs["pair_bias"][..., ::2, 3::4] = 1e30
    check(inputs, wanted=["v", "pair_bias"], ordinary=False)


@pytest.mark.sanitize
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("bias_shape", [(2, 1, 2, 40, 70), (1, 1, 2, 40, 70), (2, 1, 1, 40, 70), (1, 70)])
def test_shared_bias_and_repeatable_gradients(each_device, bias_shape):
    inputs = make_inputs(each_device, batch=(2,), queries=40, keys=70, dim=20, mask="float", gate=True)
    inputs["pair_bias"] = each_device.randn(*bias_shape, dtype=torch.float32)
    inputs["pair_bias"][..., ::3, 5::7] += 2.0**15
    inputs["key_mask"][1, 2] = -torch.inf
    inputs |= {"empty": "mean"}
    # Each key's value and the incoming gradient lean one way in every row, or a shared bias's gradient would cancel.
    inputs["v"] += torch.linspace(-2, 2, 70, device=each_device.device)[:, None]
    grads = {"out": random_grads(inputs)["out"] + 1}
    assert_same_bits(check(inputs, grads, ordinary=False), differentiate(sidelong.pair_attention, inputs, grads))


@pytest.mark.parametrize("dim", [16, 32, 64])
@pytest.mark.parametrize(("rows", "queries"), [(700, 130), (3, 1100)])
def test_more_queries_than_a_block_takes_at_once(gpu, dim, rows, queries):
    inputs = make_inputs(gpu, rows=rows, queries=queries, keys=90, dim=dim)
    inputs["pair_bias"][..., 3::4] = 2.0**15
    out = check(inputs, ordinary=False)["out"]
    with torch.no_grad():
        assert torch.equal(sidelong.pair_attention(**inputs), out)


def test_large_heads(each_device):
    inputs = make_inputs(each_device, dim=64 if each_device.kernel == "sm90" else 125)
    inputs["pair_bias"][..., 3::4] = 2.0**15
    check(inputs, ordinary=False)


def test_infinite_key_gets_no_weight(backend):
    inputs = make_inputs(backend, mask=None)
    inputs["q"] = inputs["q"].abs() + 0.1
    without = inputs | {"key_mask": torch.arange(70, device=backend.device) != 7}
    inputs["k"] = inputs["k"].clone()
    inputs["k"][..., 7, 0] = -torch.inf
    grads = random_grads(inputs)
    ours = differentiate(sidelong.pair_attention, inputs, grads, ["k", "v", "pair_bias"])
    if backend.device == "cuda":  # where that key's own gradients are NaN, as q's is in plain PyTorch
        ours["k"][..., 7, :] = ours["v"][..., 7, :] = ours["pair_bias"][..., 7] = 0
    compare(ours, without, grads)


def test_infinite_value_stays_infinite(backend):
    inputs = make_inputs(backend, mask=None)
    inputs["q"] /= 8  # no weight underflows in float16
    inputs["v"][..., 7, 0] = torch.inf
    out = sidelong.pair_attention(**inputs)
    assert out[..., 0].isposinf().all()
    assert out[..., 1:].isfinite().all()


def test_deepspeeds_extension_keeps_one_number_a_query(backend):
    q, k, v, grad = (backend.randn(1, 3, 64, 2, 16) for _ in range(4))
    bias = torch.zeros(1, 1, 2, 64, 64, device=backend.device)
    bias[..., ::4] = 1e30
    out, grad_q, grad_k, grad_v = (torch.empty_like(q) for _ in range(4))
    lse, absent = bias.new_empty(3, 2, 64), bias.new_empty(0)
    deepspeed.attention(q, k, v, absent, bias, out, lse)
    deepspeed.attention_bwd(grad, q, k, v, out, lse, lse, absent, bias, grad_q, grad_k, grad_v, absent, absent)
    share = grad.float().sum(2, keepdim=True).expand(-1, -1, 16, -1, -1) / 16
    torch.testing.assert_close(grad_v[:, :, ::4], share.to(backend.dtype))
