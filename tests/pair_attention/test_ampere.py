"""What only the Ampere family has: TF32, wide heads, and a bias that is read and written in place."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sidelong
from support import assert_same_bits, differentiate, relay
from support.pair_attention import check, compare, make_inputs, random_grads


@pytest.fixture(autouse=True)
def restore_precision():
    yield
    torch.set_float32_matmul_precision("highest")


class AlwaysTf32(TorchDispatchMode):
    """Rounds the operands of float32 products. Left to itself, PyTorch takes TF32 for some sizes only."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and args[0].dtype == torch.float32:
            args = [((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for x in args]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dim", [8, pytest.param(32, marks=pytest.mark.sanitize), 48, 128])
@pytest.mark.parametrize(("keys", "deviation"), [(64, 1), (330, 1), (330, 30)])
@pytest.mark.reaches("forward<tf32", "dq<tf32", "dkv<tf32", on="sm80")
def test_tf32_is_as_accurate_as_pytorchs(float_sm80, dim, keys, deviation):
    inputs = make_inputs(float_sm80, rows=5, queries=136, keys=keys, dim=dim, mask="float", gate=True) | {
        "empty": "mean"
    }
    inputs["key_mask"][0, 2] = -torch.inf
    inputs["q"] *= deviation
    grads = random_grads(inputs)
    torch.set_float32_matmul_precision("high")
    ours = differentiate(sidelong.pair_attention, inputs, grads)
    with AlwaysTf32():
        compare(ours, inputs, grads, ordinary=deviation == 1)


def test_tf32_only_where_it_is_allowed(float_sm80):
    inputs = make_inputs(float_sm80)
    grads = random_grads(inputs)
    exact = differentiate(sidelong.pair_attention, inputs, grads)
    torch.set_float32_matmul_precision("high")
    for name, rounded in differentiate(sidelong.pair_attention, inputs, grads).items():
        assert 5e-5 < (rounded - exact[name]).norm() / exact[name].norm() < 2e-3, name
    inputs["v"][0, 1, 1, 3] = torch.nan
    assert sidelong.pair_attention(**inputs)[0, 1, 1].isnan().all()


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.reaches("forward<float32", on="sm80")
def test_float32_error_does_not_grow_with_the_length(float_sm80, dim):
    inputs = make_inputs(float_sm80, rows=2, heads=1, queries=4000, dim=dim)
    check(inputs | {"v": inputs["v"] + 1})


@pytest.mark.sanitize
@pytest.mark.reaches("forward<.*128", on="sm80")
def test_widest_heads(any_sm80):
    check(make_inputs(any_sm80, rows=2, queries=70, keys=100, dim=120, mask="float", gate=True))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("queries", "keys"), [(32, 128), (9, 72), (150, 37)])
@pytest.mark.reaches("writes dbias", on="sm80")
def test_bias_that_serves_one_block(any_sm80, queries, keys):
    inputs = make_inputs(any_sm80, batch=(3,), rows=1, queries=queries, keys=keys)
    grads = random_grads(inputs)
    check(inputs, grads)
    check(inputs | {"pair_bias": inputs["pair_bias"].float()}, grads)


@pytest.mark.sanitize
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("queries", "keys"), [(32, 128), (9, 72), (150, 37)])
@pytest.mark.reaches("writes dbias", on="sm80")
def test_bias_that_serves_one_block_in_either_layout(any_sm80, queries, keys):
    """With no reference, since racecheck stops in cuBLAS's 16-bit product at some of these sizes."""
    inputs = make_inputs(any_sm80, batch=(3,), rows=1, queries=queries, keys=keys)
    grads = random_grads(inputs)
    heads_last = inputs | {"pair_bias": relay(inputs["pair_bias"], (0, 1, 3, 4, 2))}
    assert_same_bits(*(differentiate(sidelong.pair_attention, each, grads) for each in (inputs, heads_last)))


@pytest.mark.gpu("sm80")
def test_serves_what_hopper_does_not():
    with sidelong.force_kernel(""):
        for dtype, dim in ((torch.float32, 32), (torch.bfloat16, 96)):
            q = torch.ones(2, 2, 4, dim, dtype=dtype, device="cuda")
            assert sidelong.kernel_for(sidelong.pair_attention, q, q, q) == "sm80"
