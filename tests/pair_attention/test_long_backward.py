"""With more than 448 keys and no gate, sm90's dQ kernel finds delta, dO . O, for both backward kernels."""

import pytest
import torch

import sidelong
from support import assert_same_bits, differentiate
from support.pair_attention import check, make_inputs, random_grads

KEYS = 520
finds_delta = pytest.mark.reaches("dq<.*finds delta")


@pytest.mark.parametrize("dim", [5, 16, 24, 32, 48, 64])
@pytest.mark.parametrize("bias_type", [None, torch.float32])
@finds_delta
def test_sizes(sm90, dim, bias_type):
    """Rows and queries end part of the way through a work tile, whose second warpgroup has no tile."""
    inputs = make_inputs(sm90, batch=(2,), rows=5, queries=150, keys=KEYS, dim=dim, mask="float")
    check(inputs | {"pair_bias": inputs["pair_bias"].to(bias_type), "return_lse": True})


@pytest.mark.parametrize("dim", [16, 32, 64])
@pytest.mark.parametrize("empty", ["zero", "mean"])
@pytest.mark.reaches("dq<.*finds delta, several rounds")
def test_many_work_tiles_to_a_block_with_rows_and_queries_that_see_nothing(sm90, dim, empty):
    inputs = make_inputs(sm90, rows=450, heads=3, queries=130, keys=KEYS, dim=dim) | {"empty": empty}
    inputs["key_mask"][:, :6] = False
    inputs["key_mask"][:, 100:203, ..., 40:] = False
    inputs["key_mask"][:, 301:402] = False
    inputs["pair_bias"][..., 7::31, :] = -torch.inf
    check(inputs)


@pytest.mark.parametrize(
    "wanted", [["k", "v"], *(pytest.param(x, marks=finds_delta) for x in (["q"], ["pair_bias"], ["q", "v"]))]
)
def test_some_gradients(sm90, wanted):
    check(make_inputs(sm90, keys=KEYS), wanted=wanted)


@finds_delta
def test_layout_of_the_gradient_makes_no_difference(sm90):
    inputs = make_inputs(sm90, rows=9, keys=KEYS)
    grad = random_grads(inputs)["out"][:, :1].expand_as(inputs["q"])
    plain = check(inputs, {"out": grad.contiguous()}, ["q", "k", "v"])
    for laid in grad, grad.transpose(1, 3).contiguous().transpose(1, 3):
        assert_same_bits(differentiate(sidelong.pair_attention, inputs, {"out": laid}, ["q", "k", "v"]), plain)


@pytest.mark.sanitize
@pytest.mark.reaches("dq<.*finds delta, several rounds")
def test_work_tile_does_not_depend_on_the_ones_before(gpu):
    """Its output and gradient come through the slots that their results left by. Few keys keep racecheck quick."""
    inputs = make_inputs(gpu, rows=1100, queries=20, keys=KEYS)
    inputs["key_mask"][..., 60:] = False
    grad = random_grads(inputs)["out"]
    last = inputs | {name: inputs[name][:, -8:] for name in ("q", "k", "v", "key_mask")}
    whole = differentiate(sidelong.pair_attention, inputs, {"out": grad}, ["q"])
    part = differentiate(sidelong.pair_attention, last, {"out": grad[:, -8:]}, ["q"])
    assert torch.equal(whole["q"][:, -8:], part["q"])
