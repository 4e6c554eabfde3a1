"""On a GPU, a bias that serves one row has a forward kernel of its own, whose warps share the keys."""

import pytest
import torch

import sidelong
from support import assert_same_bits, differentiate, relay
from support.pair_attention import check, compare, make_inputs, random_grads

reaches_its_kernel = pytest.mark.reaches("one_row_forward", on="sm80")


def one_row(backend, **sizes):
    return make_inputs(backend, **{"batch": (3,), "rows": 1, "keys": 300, "dim": 24} | sizes) | {"return_lse": True}


@pytest.mark.parametrize("keys", [2, 31, 128, 129, 1024, 1100, 2100])
@pytest.mark.parametrize(("dim", "bias_type"), [(17, None), (24, torch.float32), (32, None)])
@reaches_its_kernel
@pytest.mark.reaches("dq<.*one row", "dkv<.*one row", on="sm80")
def test_sizes(sm80, keys, dim, bias_type):
    """With two keys, the mask leaves some queries one, and the gradient of their scores cancels."""
    inputs = one_row(sm80, queries=45, keys=keys, dim=dim, mask="float", gate=True)
    inputs |= {"pair_bias": inputs["pair_bias"].to(bias_type), "scale": -0.3}
    check(inputs, ordinary=keys > 2, may_vanish=[] if keys > 2 else ["key_mask"])


@pytest.mark.parametrize("shape", [None, (1, 1, 2, 70, 301), (3, 1, 1, 70, 301), (1, 301), (70, 1)])
@pytest.mark.parametrize("mask", ["bool", None])
@reaches_its_kernel
def test_bias_and_mask_broadcast_or_are_absent(sm80, shape, mask):
    inputs = one_row(sm80, keys=301, mask=mask)
    del inputs["pair_bias"]
    check(inputs | ({} if shape is None else {"pair_bias": sm80.randn(*shape)}))


@pytest.mark.parametrize("empty", ["zero", "mean"])
@reaches_its_kernel
def test_hidden_keys_and_queries(sm80, empty):
    inputs = one_row(sm80) | {"empty": empty}
    inputs["key_mask"][0] = False
    inputs["key_mask"][1, ..., :290] = False
    inputs["pair_bias"][2, ..., 3::9, :] = -torch.inf
    inputs["pair_bias"][2, :, 1] += torch.full_like(inputs["pair_bias"][2, :, 1], -torch.inf).triu(1)
    check(inputs)


@pytest.mark.parametrize("keys", [20, 300])
@reaches_its_kernel
def test_large_finite_masks_and_biases_are_constants(sm80, keys):
    inputs = one_row(sm80, keys=keys, mask=None)
    inputs["pair_bias"][..., 5::31, :] = 0
    low = max(-1e9, torch.finfo(sm80.dtype).min)
    lowered = inputs | {"pair_bias": inputs["pair_bias"].clone(), "key_mask": sm80.randn(3, 1, 1, 1, keys) * 0}
    lowered["pair_bias"][..., 5::31, :] = low
    lowered["key_mask"][1] = low
    check(lowered)
    del inputs["return_lse"], lowered["return_lse"]
    grads = random_grads(inputs)
    compare(differentiate(sidelong.pair_attention, lowered, grads, list(inputs)), inputs, grads)


@pytest.mark.parametrize("slope", [0.05, 0.5, -0.5])
@pytest.mark.parametrize("deviation", [1, 70])
@reaches_its_kernel
def test_logits_far_apart(sm80, slope, deviation):
    inputs = one_row(sm80, keys=700)
    ramp = slope * torch.arange(700, device=sm80.device)
    check(inputs | {"pair_bias": inputs["pair_bias"] + ramp, "q": inputs["q"] * deviation}, ordinary=False)


@pytest.mark.parametrize("name", ["q", "k", "v", "pair_bias", "key_mask", "gate"])
@reaches_its_kernel
def test_nan_in_the_last_token_reaches_only_what_depends_on_it(sm80, name):
    """The kernel reads the last token, and the last channels, again in place of those past the end."""
    inputs = make_inputs(sm80, batch=(2,), rows=1, keys=200, dim=24, mask="float", gate=True)
    inputs["key_mask"].nan_to_num_(neginf=0)
    inputs[name][1, 0, 0, -1, -1] = torch.nan
    assert torch.equal(sidelong.pair_attention(**inputs).isnan(), sidelong.reference.pair_attention(**inputs).isnan())


@pytest.mark.sanitize
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("keys", [40, 1112])
@reaches_its_kernel
def test_layouts_give_the_same_bits(sm80, keys):
    inputs = one_row(sm80, keys=keys, mask="float", gate=True)
    relaid = inputs | {name: relay(inputs[name], (0, 1, 3, 2, 4)) for name in ("q", "k", "v", "gate", "pair_bias")}
    grads = random_grads(inputs)
    assert_same_bits(*(differentiate(sidelong.pair_attention, each, grads) for each in (inputs, relaid)))


@pytest.mark.large
def test_keys_too_far_apart_for_32_bits(sm80):
    inputs = one_row(sm80, batch=(1,), heads=1, keys=2)
    apart = inputs["k"].new_empty(2**32 + 32).as_strided(inputs["k"].shape, (0, 0, 0, 2**32 + 8, 1))
    expected = sidelong.pair_attention(**inputs)
    torch.testing.assert_close(
        sidelong.pair_attention(**inputs | {"k": apart.copy_(inputs["k"])}), expected, atol=0.02, rtol=0
    )
