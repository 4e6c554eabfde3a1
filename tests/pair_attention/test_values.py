import pytest
import torch

import sidelong
from support import differentiate
from support.pair_attention import THROUGH_SCORES, check, make_inputs, random_grads


@pytest.mark.parametrize("shift", [-200, 200])
def test_logits_near_200_from_the_bias(backend, shift):
    inputs = make_inputs(backend, keys=200)
    check(inputs | {"pair_bias": inputs["pair_bias"].float() + shift}, ordinary=False)


@pytest.mark.parametrize("shift", [-200, 200])
def test_logits_near_200_from_the_product(backend, shift):
    inputs = make_inputs(backend, keys=200, dim=16)
    inputs["q"][..., 0], inputs["k"][..., 0] = shift, 4
    check(inputs, ordinary=False)


def test_queries_of_one_tile_at_every_level(backend):
    """In bfloat16, a kernel may take no shift until the weights leave their range, near logits of -42 and 85."""
    inputs = make_inputs(backend, rows=7, queries=260, keys=200, dim=16)
    inputs["k"][..., 0] = 4
    inputs["q"][..., 0] = 0
    inputs["q"][:, 1::3, ..., 0] = torch.linspace(-110, 110, 260)
    check(inputs | {"return_lse": True}, ordinary=False)


@pytest.mark.parametrize(("level", "size"), [(-40, 1e-12), (50, 1e12), (60, 1e12), (80, 1), (80, 1e4), (83, 1e-3)])
def test_extreme_values_at_extreme_logits(each_device, level, size):
    inputs = make_inputs(each_device, keys=200)
    inputs |= {"pair_bias": inputs["pair_bias"].float() / 4 + level, "v": inputs["v"] * size}
    check(inputs, ordinary=False)


@pytest.mark.parametrize("deviation", [10, 70, 1000])
def test_sharp_attention(backend, deviation):
    """Near ties set the errors, and at 1,000 few queries have one. Among 10,000, the largest errors are steady."""
    inputs = make_inputs(backend, batch=(24 if deviation == 1000 else 2,), keys=400)
    check(inputs | {"q": inputs["q"] * deviation}, ordinary=False)


def test_one_key_far_above_the_rest_in_the_last_tile(backend):
    inputs = make_inputs(backend, keys=200, mask=None)
    inputs["pair_bias"][..., 197] += 100
    results = check(inputs, ordinary=False, may_vanish=THROUGH_SCORES)  # that key has all the weight
    torch.testing.assert_close(results["out"], inputs["v"][..., 197:198, :].expand_as(results["out"]))


@pytest.mark.parametrize("slope", [0.05, 0.15, 0.5, -0.5])
def test_logits_that_climb_from_tile_to_tile(backend, slope):
    inputs = make_inputs(backend, queries=20, keys=500)
    ramp = slope * torch.arange(500, device=backend.device)
    check(inputs | {"pair_bias": inputs["pair_bias"] + ramp}, ordinary=False)


def test_float32_bias_is_not_rounded(backend):
    """Near 1,000, bfloat16 has a step of 4 and float16 of 0.5: rounding would wipe out this bias."""
    inputs = make_inputs(backend)
    inputs["pair_bias"] = 1000 + 0.25 * backend.randn(1, 1, 2, 70, 70, dtype=torch.float32)
    out = check(inputs, ordinary=False)["out"].float()
    lowered = sidelong.pair_attention(**inputs | {"pair_bias": inputs["pair_bias"] - 1000}).float()
    assert (out - lowered).norm() / lowered.norm() < max(torch.finfo(backend.dtype).eps, 1e-4)


@pytest.mark.parametrize("scale", [1, -0.3, 0.0, 1e-30])
def test_scales(backend, scale):
    inputs = make_inputs(backend, mask="float") | {"scale": scale}
    # At 1e-30, the gradients of q and k are below float16's range. At 0, they are zero.
    wanted = ["v", "pair_bias", "key_mask"] if scale == 1e-30 else None
    check(inputs, wanted=wanted, may_vanish=["q", "k"] if scale == 0 else [])


def test_saturated_gates(backend):
    inputs = make_inputs(backend, gate=True)
    check(inputs | {"gate": inputs["gate"] * 200}, ordinary=False)


@pytest.mark.parametrize("name", ["q", "k", "v", "pair_bias", "key_mask", "gate", "out"])
def test_nan_reaches_what_depends_on_it(backend, name):
    inputs = make_inputs(backend, batch=(2,), queries=130, mask="float", gate=True)
    inputs["key_mask"].nan_to_num_(neginf=0)
    grads = random_grads(inputs)
    (inputs | grads)[name][1, 0, 0, -1, 7] = torch.nan
    ours = differentiate(sidelong.pair_attention, inputs, grads)
    plain = differentiate(sidelong.reference.pair_attention, inputs, grads)
    assert torch.equal(ours["out"].isnan(), plain["out"].isnan())
    for result in ours:
        assert ours[result][plain[result].isnan()].isnan().all(), result
        assert ours[result][0].isfinite().all(), result


def test_every_16_bit_value_passes_through_unchanged(backend):
    """With one key, the output is v."""
    dtype = torch.bfloat16 if backend.dtype == torch.float32 else backend.dtype
    v = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(backend.device, backend.dtype)
    v = v.where(v.isfinite(), 0).view(1024, 1, 1, 64)
    assert torch.equal(sidelong.pair_attention(torch.zeros_like(v), torch.zeros_like(v), v), v)


@pytest.mark.parametrize(("dim", "bias_type"), [(16, None), (32, None), (32, torch.float32), (64, None)])
@pytest.mark.parametrize("level", [-60, 100])
@pytest.mark.parametrize("row", [0, 300, 699])
@pytest.mark.reaches("forward<.*several rounds")
def test_one_query_out_of_range_among_many(gpu, dim, bias_type, level, row):
    """A block has several work tiles here, and does them again from the first, a middle or the last one."""
    inputs = make_inputs(gpu, rows=700, queries=200, keys=130, dim=dim, gate=True) | {"return_lse": True}
    inputs["pair_bias"] = inputs["pair_bias"].to(bias_type)
    inputs["key_mask"][:, 5::50] = False
    inputs["k"][..., 0], inputs["q"][..., 0] = 8, 0
    inputs["q"][0, row, 1, 199, 0] = level * dim**0.5 / 8
    check(inputs, wanted=["v"], ordinary=False)
