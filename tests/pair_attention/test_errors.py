import re

import pytest
import torch

import sidelong
from support.pair_attention import make_inputs

# The inputs are [1, 3, 2, 6, 8]. Each case gives the argument, its bad value and a part of the message.
CASES = [
    ("q", lambda x: x[0, 0], "q must have shape [*batch, rows, heads, queries, dim], got [2, 6, 8]"),
    ("q", lambda x: x.sum(), "q must have shape [*batch, rows, heads, queries, dim], got []"),
    ("q", lambda x: x.double(), "q must be float16, bfloat16 or float32, got float64"),
    ("q", lambda x: x.long(), "q must be float16, bfloat16 or float32, got int64"),
    ("q", lambda x: x.to(torch.complex64), "q must be float16, bfloat16 or float32, got another type"),
    ("q", lambda x: x[..., :0], "q must have a dim (its last axis) of 1 to 128, got 0"),
    ("q", lambda x: x.repeat(1, 1, 1, 1, 17), "q must have a dim (its last axis) of 1 to 128, got 136"),
    (
        "q",
        lambda x: x.expand(2, 1, -1, -1, -1, -1),
        "k must have q's batch axes [2, 1] and four more, got [1, 3,",
    ),
    (
        "k",
        lambda x: x[..., :4],
        "k must have shape [*batch, rows, heads, keys, dim] = [1, 3, 2, 6, 8], got [1, 3, 2, 6, 4]",
    ),
    ("k", lambda x: x[:, :1], "= [1, 3, 2, 6, 8], got [1, 1, 2, 6, 8]"),
    ("k", lambda x: x[0], "= [1, 3, 2, 6, 8], got [3, 2, 6, 8]"),
    ("k", lambda x: x[(None,) * 4], "k must have 0 to 8 axes, got 9"),
    ("k", lambda x: x.half(), ", got float16"),
    (
        "k",
        lambda x: x[..., :1, :].expand(-1, -1, -1, 2**31, -1),
        "k must have at most 2^30 tokens, got 2147483648",
    ),
    (
        "v",
        lambda x: x[..., :5, :],
        "v must have shape [*batch, rows, heads, keys, dim] = [1, 3, 2, 6, 8], got",
    ),
    ("v", lambda x: x.to("meta"), "v must be on "),
    (
        "gate",
        lambda x: x[..., :1],
        "gate must have shape [*batch, rows, heads, queries, dim] = [1, 3, 2, 6, 8]",
    ),
    ("pair_bias", lambda x: x.repeat(1, 3, 1, 1, 1), "fold rows into the batch), got [1, 3, 2, 6, 6]"),
    ("pair_bias", lambda x: x.expand(1, 4, -1, -1, -1), "pair_bias must broadcast to"),
    (
        "pair_bias",
        lambda x: x[..., :5],
        "[*batch, 1, heads, queries, keys] = [1, 1, 2, 6, 6], got [1, 1, 2, 6, 5]",
    ),
    ("pair_bias", lambda x: x[None], "pair_bias must broadcast to"),
    ("pair_bias", lambda x: x.half(), "float32, got float16"),
    ("pair_bias", lambda x: x > 0, "float32, got bool"),
    ("key_mask", lambda x: x.long(), "key_mask must be bool, float16, bfloat16 or float32, got int64"),
    ("key_mask", lambda x: x[:, :, 0, 0], "[*batch, rows, 1, 1, keys] = [1, 3, 1, 1, 6], got [1, 3, 6]"),
    ("scale", lambda _: float("nan"), "scale must be a finite number within 2^60 of zero, got nan"),
    ("scale", lambda _: float("inf"), "scale must be a finite number within 2^60 of zero, got inf"),
    ("empty", lambda _: "nan", "empty must be 'zero' or 'mean', got 'nan'"),
]


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(("name", "spoil", "message"), CASES, ids=[f"{i}-{case[0]}" for i, case in enumerate(CASES)])
def test_bad_value(each_device, name, spoil, message, requires_grad):
    inputs = make_inputs(each_device, queries=6, dim=8, gate=True)
    inputs["v"].requires_grad_(requires_grad)
    with pytest.raises(ValueError, match="^pair_attention: .*" + re.escape(message)):
        sidelong.pair_attention(**inputs | {name: spoil(inputs.get(name))})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("k", None, "k must be a tensor, got NoneType"),
        ("key_mask", [True], "key_mask must be a tensor or None, got list"),
        ("scale", torch.tensor(1.0), "scale must be a number, got Tensor"),
    ],
)
def test_bad_python_type(each_device, name, value, message):
    with pytest.raises(TypeError, match=message):
        sidelong.pair_attention(**make_inputs(each_device) | {name: value})


def test_tensors_on_two_devices(gpu):
    inputs = make_inputs(gpu)
    with pytest.raises(ValueError, match="key_mask must be on cuda:0, got cpu"):
        sidelong.pair_attention(**inputs | {"key_mask": inputs["key_mask"].cpu()})
