"""Masked softmax among the rest of PyTorch, in place, and under bad input."""

import re

import pytest
import torch

import sidelong
from support import assert_same_bits, differentiate, relay
from support.softmax import check


def full_inputs(backend, queries=9, keys=20):
    tensors = {"x": backend.randn(2, 3, queries, keys), "mask": backend.randn(2, 1, 1, keys), "sinks": backend.randn(3)}
    return tensors | {"scale": 0.5, "causal": True, "window": (7, None), "softcap": 4.0}


def test_shared_gradient_is_left_intact(any_backend):
    x, other = (any_backend.randn(4, 33).requires_grad_() for _ in range(2))
    grad = any_backend.randn(4, 33)
    before = grad.clone()
    (sidelong.softmax(x) + other).backward(grad)
    assert torch.equal(grad, before)
    assert torch.equal(other.grad, before)


@pytest.mark.parametrize("layout", [{}, {"offset": 3, "pad": 2}, {"order": (1, 0)}])
@pytest.mark.parametrize("keys", [50, 140_001])
def test_in_place(any_backend, layout, keys):
    original = any_backend.randn(3, keys)
    x = relay(original, **layout)
    version = x._version
    assert sidelong.softmax(x, causal=True, out=x) is x
    assert x._version > version
    torch.testing.assert_close(x, sidelong.softmax(original, causal=True))
    assert x._base.isnan().sum() == x._base.numel() - x.numel()


@pytest.mark.parametrize("target", ["x", "a view", "another tensor"])
def test_out_with_gradients(each_device, target):
    def through_out(x, **options):
        scores = x * 1
        if target == "another tensor":
            return sidelong.softmax(x, **options, out=scores)
        view = scores if target == "x" else scores[:]
        sidelong.softmax(view, **options, out=view)
        return scores

    check(full_inputs(each_device) | {"softcap": None}, function=through_out)


def test_compiles_once_for_all_lengths(each_device):
    torch.compiler.reset()
    compiled = torch.compile(sidelong.softmax, fullgraph=True, dynamic=True)
    check(full_inputs(each_device), function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(full_inputs(each_device, 11, 31), function=compiled)


def test_opcheck(each_device):
    inputs = full_inputs(each_device)
    tensors = [inputs[name].requires_grad_() for name in ("x", "mask", "sinks")]
    report = torch.library.opcheck(torch.ops.sidelong._softmax, (*tensors, False, 0.5, 4.0, True, 7, None, False, ""))
    assert set(report.values()) == {"SUCCESS"}


def test_autocast_leaves_the_type_alone(each_device):
    with torch.autocast(each_device.device, torch.float16):
        assert sidelong.softmax(each_device.randn(3, 3)).dtype == each_device.dtype


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast_takes_a_mask_of_the_other_16_bit_type(each_device, dtype, other):
    x, mask = each_device.randn(3, 8, dtype=dtype), each_device.randn(8, dtype=other)
    with torch.autocast(each_device.device, dtype):
        assert torch.equal(sidelong.softmax(x, mask=mask), sidelong.softmax(x, mask=mask.float()))
    with pytest.raises(ValueError, match="mask must be"):
        sidelong.softmax(x, mask=mask)


def test_second_derivative_raises(each_device):
    x = each_device.randn(3, 5).requires_grad_()
    (grad,) = torch.autograd.grad(sidelong.softmax(x)[:, 0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (grad.square().sum() + x.sum()).backward()


def test_cuda_graph(gpu):
    inputs = full_inputs(gpu, keys=30_000)
    grads = {"out": torch.randn_like(inputs["x"])}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = differentiate(sidelong.softmax, inputs, grads)
    inputs["x"].normal_()
    graph.replay()
    assert_same_bits(results, differentiate(sidelong.softmax, inputs, grads))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"x": x.double()}, "x must be float16, bfloat16 or float32, got float64"),
        (lambda x: {"x": x.sum()}, "x must have shape [..., queries, keys], got []"),
        (lambda x: {"mask": x[..., :3] > 0}, "mask must broadcast to x's shape = [2, 4, 6], got [2, 4, 3]"),
        (lambda x: {"mask": x.byte()}, "mask must be bool"),
        (lambda x: {"mask": x.to("meta")}, "mask must be on"),
        (lambda x: {"sinks": x[0, 0]}, "sinks must have shape [heads] = [2], got [6]"),
        (lambda x: {"x": x[0], "sinks": x[0, 0]}, "x must have shape [..., heads, queries, keys] under sinks"),
        (lambda _: {"scale": float("inf")}, "scale must be a finite float32 number, got inf"),
        (lambda _: {"softcap": 0}, "softcap must be positive, got 0"),
        (lambda _: {"window": (-2, 0)}, "window must have sides of 0 or more, or unlimited, got -2"),
        (lambda _: {"window": 5}, "window must be a pair (left, right) of integers or None, got 5"),
        (lambda _: {"align": "left"}, "align must be 'bottom_right' or 'top_left', got 'left'"),
        (lambda x: {"out": x[0]}, "out must have shape [..., queries, keys] = [2, 4, 6], got [4, 6]"),
        (lambda x: {"x": x[..., :5], "out": x[..., 1:]}, "out must be x itself or share no memory with it"),
        (lambda x: {"x": x.clone(), "mask": x, "out": x}, "out must share no memory with mask"),
        (lambda x: {"out": x.requires_grad_()}, "out must not be a leaf that needs a gradient"),
        (lambda x: {"out": x.requires_grad_(), "softcap": 1.0}, "out must not be x under softcap"),
        (lambda x: {"x": x.requires_grad_(), "out": x.detach().half()}, "got torch.float16 [2, 4, 6]"),
    ],
)
def test_bad_input_writes_nothing(each_device, change, message):
    x = each_device.randn(2, 4, 6)
    before = x.clone()
    with pytest.raises((ValueError, TypeError), match="^softmax: .*" + re.escape(message)):
        sidelong.softmax(**{"x": x, **change(x)})
    assert torch.equal(x, before)
