import pytest
import torch

import sidelong
from support import assert_same_bits, differentiate
from support.pair_attention import check, compare, make_inputs, random_grads


def hide_row(inputs, row):
    mask = inputs["key_mask"]
    mask[:, row] = False if mask.dtype == torch.bool else -torch.inf


@pytest.mark.parametrize("mask", ["bool", "float"])
def test_hidden_row_is_zero(backend, mask):
    inputs = make_inputs(backend, mask=mask, gate=True) | {"return_lse": True}
    hide_row(inputs, 1)
    results = check(inputs)
    assert results["lse"][:, 1].isneginf().all()
    for name in {"out", "q", "k", "v", "gate", "key_mask"} & results.keys():
        assert results[name][:, 1].eq(0).all(), name


@pytest.mark.parametrize("mask", ["bool", "float"])
def test_hidden_row_is_the_mean_on_request(backend, mask):
    inputs = make_inputs(backend, mask=mask, gate=True) | {"empty": "mean", "return_lse": True}
    hide_row(inputs, 1)
    results = check(inputs)
    assert results["lse"][:, 1].isneginf().all()
    mean = inputs["v"][:, 1].float().mean(-2, keepdim=True) * inputs["gate"][:, 1].float().sigmoid()
    torch.testing.assert_close(results["out"][:, 1], mean.to(backend.dtype))
    for name in {"q", "k", "key_mask"} & results.keys():
        assert results[name][:, 1].eq(0).all(), name
    assert results["v"][:, 1].ne(0).any()
    assert results["gate"][:, 1].ne(0).any()
    with torch.no_grad():
        assert torch.equal(sidelong.pair_attention(**inputs)[0], results["out"])


@pytest.mark.parametrize("empty", ["zero", "mean"])
def test_bias_can_hide_every_key_from_a_query(backend, empty):
    inputs = make_inputs(backend) | {"empty": empty, "return_lse": True}
    inputs["pair_bias"][..., 3::9, :] = -torch.inf
    check(inputs)


def low_values(dtype):
    return [value for value in (-1e4, -1e9, torch.finfo(dtype).min) if value >= torch.finfo(dtype).min]


@pytest.mark.parametrize("mask_type", [None, torch.float32])
def test_row_at_a_large_finite_value_is_unmasked(backend, mask_type):
    inputs = make_inputs(backend, queries=64, mask=None)
    grads = random_grads(inputs)
    for value in low_values(mask_type or backend.dtype):
        mask = torch.zeros(1, 3, 1, 1, 64, dtype=mask_type or backend.dtype, device=backend.device)
        mask[:, 1] = value
        masked = inputs | {"key_mask": mask}
        compare(differentiate(sidelong.pair_attention, masked, grads, list(inputs)), inputs, grads)
        lse = sidelong.pair_attention(**masked, return_lse=True)[1]
        torch.testing.assert_close(lse, sidelong.pair_attention(**inputs, return_lse=True)[1] + mask[..., 0])


def test_bias_line_at_a_large_finite_value_is_unbiased(backend):
    inputs = make_inputs(backend)
    inputs["pair_bias"][..., 5, :] = 0
    grads = random_grads(inputs)
    for value in low_values(backend.dtype):
        lowered = inputs | {"pair_bias": inputs["pair_bias"].clone()}
        lowered["pair_bias"][..., 5, :] = value
        compare(differentiate(sidelong.pair_attention, lowered, grads), inputs, grads)
        check(lowered | {"return_lse": True})


def test_bias_and_mask_that_together_lower_every_key(backend):
    """A causal bias with left padding. The padded queries' gradients must stay the size of the others'."""
    inputs = make_inputs(backend, queries=100, mask=None)
    low = max(-1e9, torch.finfo(backend.dtype).min)
    inputs["pair_bias"] += torch.full_like(inputs["pair_bias"], low).triu(1)
    inputs["pair_bias"].clamp_(min=low)
    inputs["key_mask"] = torch.zeros(1, 3, 1, 1, 100, dtype=backend.dtype, device=backend.device)
    inputs["key_mask"][..., :30] = low
    grads = {"out": torch.ones_like(inputs["q"])}
    results = differentiate(sidelong.pair_attention, inputs, grads)
    assert all(result.isfinite().all() for result in results.values())
    total_weight = results["v"].float().sum(-2)  # one for each query
    torch.testing.assert_close(total_weight, torch.full_like(total_weight, 100), rtol=0.02, atol=0)

    grads = random_grads(inputs)
    grads["out"][..., :30, :] = 0
    results = differentiate(sidelong.pair_attention, inputs, grads)
    del results["key_mask"]

    def unpadded(tensors):
        return {name: x[..., 30:, :] if name in ("q", "pair_bias", "out") else x for name, x in tensors.items()}

    visible = inputs | {"key_mask": inputs["key_mask"] == 0}
    compare(unpadded(results), unpadded(visible), unpadded(grads), ordinary=False)


@pytest.mark.parametrize("low", [-torch.inf, -1e9, -1e4])
def test_first_tiles_masked_and_later_ones_not(backend, low):
    inputs = make_inputs(backend, queries=40, keys=300, mask=None)
    inputs["key_mask"] = backend.randn(1, 3, 1, 1, 300, dtype=torch.float32)
    inputs["key_mask"][..., :200] = low
    check(inputs)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    "seen", [slice(100), pytest.param(slice(200, 330), marks=pytest.mark.sanitize), slice(329, 330)]
)
def test_padding_that_covers_whole_tiles(backend, seen):
    """Kernels skip such tiles, and must still write their zeros. One row of the first block sees a tile more."""
    inputs = make_inputs(backend, rows=13, queries=70, keys=330, mask="float") | {"return_lse": True}
    mask = torch.full_like(inputs["key_mask"], -torch.inf)
    mask[:, :5, ..., seen] = 0
    mask[:, 1, ..., 70] = 1
    # A row that sees one key gives it all the weight, so the gradient of its mask cancels.
    results = check(inputs | {"key_mask": mask}, may_vanish=["key_mask"] if seen == slice(329, 330) else [])
    hidden = mask[:, :, 0, 0].isneginf()
    for name in ("k", "v"):
        assert results[name].transpose(2, 3)[hidden].eq(0).all(), name


@pytest.mark.parametrize("key", [0, 64, 191, 255])
def test_one_masked_key_among_whole_tiles(backend, key):
    inputs = make_inputs(backend, rows=7, keys=256, mask=None)
    inputs["pair_bias"][..., key] += 5
    inputs["key_mask"] = torch.ones(1, 7, 1, 1, 256, dtype=torch.bool, device=backend.device)
    inputs["key_mask"][:, 2::4, ..., key] = False
    check(inputs)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("hide_a_row", [False, True])
def test_models_additive_mask_acts_as_a_boolean_one(backend, hide_a_row):
    inputs = make_inputs(backend)
    if hide_a_row:
        hide_row(inputs, 2)
    additive = 1e9 * (inputs["key_mask"].float() - 1)
    additive = additive.half() if hide_a_row else additive  # in float16, -1e9 is -inf
    grads, wanted = random_grads(inputs), ["q", "k", "v", "pair_bias"]
    assert_same_bits(
        differentiate(sidelong.pair_attention, inputs | {"key_mask": additive}, grads, wanted),
        differentiate(sidelong.pair_attention, inputs, grads, wanted),
    )


@pytest.mark.parametrize("low", [-torch.inf, -1e4])
@pytest.mark.parametrize("row", [0, 300, 699])
@pytest.mark.reaches("forward<.*several rounds")
def test_row_with_one_key_among_many_gives_its_value(gpu, low, row):
    inputs = make_inputs(gpu, rows=700, queries=200, keys=130, mask="float")
    inputs["key_mask"][:, row] = low
    inputs["key_mask"][:, row, ..., 77] = 0
    out = check(inputs, wanted=["v"])["out"]
    assert torch.equal(out[:, row], inputs["v"][:, row, :, 77:78].expand_as(out[:, row]))
