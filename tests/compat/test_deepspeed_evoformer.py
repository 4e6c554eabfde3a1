from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sidelong.compat.deepspeed import DS4Sci_EvoformerAttention, attention, attention_bwd
from support import relay
from support.calls import library_calls
from support.pair_attention import check, compare, make_inputs, random_grads


def theirs(x):
    return x.transpose(-2, -3).contiguous()


def evoformer_inputs(backend, length, biases):
    """Row 1 is all padding, at the models' -1e9. DeepSpeed's own dv is many times too large there."""
    inputs = make_inputs(backend, batch=(2,), queries=length)
    inputs["key_mask"][:, 1] = False
    inputs["key_mask"] = (1e9 * (inputs["key_mask"].float() - 1)).to(backend.dtype)
    return {name: x for name, x in inputs.items() if name in ("q", "k", "v", *biases)}


BIASES = [(), ("key_mask",), ("pair_bias",), ("key_mask", "pair_bias")]


@pytest.mark.parametrize("biases", BIASES)
@pytest.mark.parametrize("length", [9, 64])
def test_function(each_device, length, biases):
    def through_drop_in(q, k, v, key_mask=None, pair_bias=None):
        given = [key_mask, pair_bias] if pair_bias is not None else [key_mask] * len(biases)
        count = len(given)
        out = DS4Sci_EvoformerAttention(theirs(q), theirs(k), theirs(v), given)
        assert len(given) == count
        assert out.is_contiguous()
        return out.transpose(-2, -3)

    check(evoformer_inputs(each_device, length, biases), function=through_drop_in)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
@pytest.mark.parametrize("order", [(-4, -2, -3, -1), (-3, -4, -2, -1)])
def test_output_is_contiguous_with_no_copy(each_device, batch, order):
    q = each_device.randn(*batch, 3, 20, 2, 16)
    strided = relay(q, [*range(len(batch)), *(q.dim() + axis for axis in order)])
    with library_calls() as calls:
        out = DS4Sci_EvoformerAttention(strided, q, q, [])
    assert out.is_contiguous()
    [(_, arguments)] = calls
    assert out.data_ptr() in [x.data_ptr() for x in arguments if torch.is_tensor(x)]
    torch.testing.assert_close(out, DS4Sci_EvoformerAttention(q, q, q, []))


@pytest.mark.parametrize("mode", [nullcontext, partial(FlopCounterMode, display=False)], ids=["eager", "under a mode"])
@pytest.mark.parametrize("biases", BIASES)
def test_extension_calls(backend, biases, mode):
    inputs = evoformer_inputs(backend, 40, biases)
    grads = random_grads(inputs)
    q, k, v, go = (theirs(x) for x in (inputs["q"], inputs["k"], inputs["v"], grads["out"]))
    bias1, bias2 = (inputs.get(name, q.new_empty(0)) for name in ("key_mask", "pair_bias"))
    o, gq, gk, gv = (torch.full_like(q, torch.nan) for _ in range(4))
    lse = torch.full((2 * 3, 2, 64), torch.nan, device=backend.device)
    gb1, gb2 = (torch.zeros_like(bias, dtype=torch.float32) for bias in (bias1, bias2))

    with mode():
        attention(q, k, v, bias1, bias2, o, lse)
        attention_bwd(go, q, k, v, o, lse, torch.empty_like(lse), bias1, bias2, gq, gk, gv, gb1, gb2)
    results = {name: x.transpose(-2, -3) for name, x in {"out": o, "q": gq, "k": gk, "v": gv}.items()}
    results |= {name: x.to(q.dtype) for name, x in {"key_mask": gb1, "pair_bias": gb2}.items() if name in biases}
    compare(results, inputs, grads)

    again = torch.empty_like(o)
    attention(q, k, v, bias1, bias2, again, lse.new_empty(0))
    assert torch.equal(again, o)


def test_autograd_sees_the_write():
    q = torch.randn(1, 1, 4, 1, 8, requires_grad=True)
    o, none = torch.ones_like(q), torch.empty(0)
    loss = (q * o).sum()
    attention(q, q, q, none, none, o, none)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_errors_write_nothing():
    q, none = torch.randn(1, 2, 4, 1, 8), torch.empty(0)
    o = torch.zeros_like(q)
    with pytest.raises(ValueError, match=r"lse must be float32 .* = \[2, 1, 32\], got torch.float32 \[2, 1, 4\]"):
        attention(q, q, q, none, none, o, torch.empty(2, 1, 4))
    with pytest.raises(ValueError, match="key_mask must broadcast"):
        attention(q, q, q, torch.zeros(1, 2, 1, 1, 5), none, o, none)
    with pytest.raises(ValueError, match="out must not be expanded"):
        attention(q, q, q, none, none, o[:, :1].expand_as(o), none)
    with pytest.raises(ValueError, match="biases must hold at most a key mask and a pair bias, got 3"):
        DS4Sci_EvoformerAttention(q, q, q, [None] * 3)
    with pytest.raises(ValueError, match=r"K must have shape \[B, rows, length, heads, dim\], got \[8\]"):
        DS4Sci_EvoformerAttention(q, q[0, 0, 0, 0], q, [])
    assert o.eq(0).all()
