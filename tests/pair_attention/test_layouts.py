import pytest
import torch

import sidelong
from support import assert_same_bits, differentiate, relay
from support.pair_attention import check, compare, make_inputs, random_grads

LAYOUTS = {
    "heads after length": {"order": (0, 1, 3, 2, 4)},
    "ending node": {"order": (0, 3, 1, 2, 4)},
    "batch inside": {"order": (1, 3, 0, 2, 4)},
    "slice of a packed projection": {"order": (0, 1, 3, 2, 4), "offset": 32, "pad": 64},
    "dim outermost": {"order": (4, 0, 1, 2, 3)},
    "heads last": {"order": (0, 1, 3, 4, 2)},
    "misaligned": {"offset": 1},
    "odd stride": {"pad": 3},
    "every other element": {"step": 2},
}


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_bits_of_the_contiguous_copy(backend, layout):
    inputs = make_inputs(backend, batch=(2,), mask="float", gate=True)
    grads = random_grads(inputs)
    moved = [{name: relay(x, **LAYOUTS[layout]) for name, x in tensors.items()} for tensors in (inputs, grads)]
    results = differentiate(sidelong.pair_attention, *moved)
    assert_same_bits(results, differentiate(sidelong.pair_attention, inputs, grads))
    assert results["out"].stride() == relay(inputs["q"], LAYOUTS[layout].get("order")).stride()


def test_output_order_with_batch_axes_that_cannot_merge(each_device):
    inputs = make_inputs(each_device, batch=(2, 3), queries=9)
    inputs["q"] = relay(inputs["q"], (1, 0, 4, 2, 3, 5))
    assert check(inputs)["out"].permute(0, 1, 4, 2, 3, 5).is_contiguous()


@pytest.mark.parametrize("axis", range(5))
def test_expanded_inputs(each_device, axis):
    inputs = make_inputs(each_device, batch=(2,), gate=True)
    for name in ("q", "v", "gate"):
        inputs[name] = inputs[name].narrow(axis, 0, 1).expand_as(inputs[name])
    # Where all the keys have one value, the weights do not matter.
    check(inputs, ordinary=False, may_vanish=["q", "k", "pair_bias"] if axis == 3 else [])


def test_gradient_of_a_sum(backend):
    inputs = make_inputs(backend)
    check(inputs, {"out": inputs["q"].new_ones(()).expand_as(inputs["q"])})


def test_bias_expanded_over_rows(backend):
    def expanding(pair_bias, **inputs):
        return sidelong.pair_attention(pair_bias=pair_bias.expand(-1, 3, -1, -1, -1), **inputs)

    inputs = make_inputs(backend, batch=(2,))
    assert torch.equal(check(inputs, function=expanding)["out"], sidelong.pair_attention(**inputs))


def test_one_tensor_as_q_k_and_v(each_device):
    inputs = make_inputs(each_device)
    x = inputs["q"].requires_grad_()
    out = sidelong.pair_attention(x, x, x)
    grads = random_grads(inputs)
    separate = differentiate(sidelong.pair_attention, {"q": x, "k": x, "v": x}, grads)
    compare(separate, {"q": x.detach(), "k": x.detach(), "v": x.detach()}, grads, ordinary=False)
    torch.testing.assert_close(
        torch.autograd.grad(out, x, grads["out"])[0], separate["q"] + separate["k"] + separate["v"]
    )


def test_nothing_is_overwritten(backend):
    inputs = make_inputs(backend, mask="float", gate=True)
    grads = random_grads(inputs)
    before = {name: x.clone() for name, x in (inputs | grads).items()}
    differentiate(sidelong.pair_attention, inputs, grads)
    assert_same_bits(inputs | grads, before)
