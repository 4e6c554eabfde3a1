import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sidelong
from support import differentiate, relay
from support.softmax import check, compare


def reaching(value, *kernels):
    return pytest.param(value, marks=pytest.mark.reaches(*kernels))


@pytest.mark.parametrize(
    "keys",
    [
        *(1, 3, 17, 4097, 16385),
        reaching(128, "forward<.*short>", "backward<.*direct>"),
        reaching(1023, "forward<.*direct>"),
        reaching(70_001, "forward<.*direct, cluster", "backward<.*direct, cluster"),
        reaching(131073, "forward<.*direct, cluster of 16"),
        reaching(2**20 + 5, "forward<.*general, cluster", "backward<.*general, cluster"),
    ],
)
def test_lengths(any_backend, keys):
    x = any_backend.randn(1, 7 if keys < 2**20 else 2, keys)
    check({"x": x}, may_vanish=["x"] if keys == 1 else [])  # a lone key's weight is constant
    mask = any_backend.chance(0.9, keys)
    mask[:2] = True
    check({"x": x, "causal": True, "scale": 0.1, "mask": mask}, may_vanish=["x"] if keys == 1 else [])


@pytest.mark.parametrize("matrices", [1, 2, 3])
@pytest.mark.parametrize("length", [64, 301])
def test_causal_matrices(any_backend, matrices, length):
    results = check({"x": any_backend.randn(matrices, length, length), "causal": True, "scale": 0.1})
    assert results["out"].triu(1).eq(0).all()
    assert results["x"].triu(1).eq(0).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("keys", [21, 120, 2100, 40_003])
def test_every_feature_at_once(any_backend, keys):
    inputs = {"x": any_backend.randn(2, 3, 5, keys) * 4, "sinks": any_backend.randn(3) + 8}
    inputs["mask"] = any_backend.randn(2, 1, 1, keys).masked_fill(any_backend.chance(0.2, keys), -torch.inf)
    grad = any_backend.randn(2, 3, 5, keys) + 1  # around zero, it would cancel over the keys in the sinks' gradient
    check(inputs | {"scale": -0.7, "softcap": 5.0, "causal": True, "window": (keys // 2, None)}, grad)
    check(inputs | {"mask": inputs["mask"] > 0}, grad)


def test_hidden_keys_get_nothing_when_visible_logits_are_very_low(any_backend):
    x = any_backend.randn(2, 40, 40) - 20_000
    mask = any_backend.chance(0.7, 40) | torch.eye(40, dtype=torch.bool, device=x.device)
    out = check({"x": x, "mask": mask, "causal": True}, ordinary=False)["out"]
    assert out.masked_select(~mask.tril()).eq(0).all()
    torch.testing.assert_close(out.float().sum(-1), torch.ones(2, 40, device=x.device), rtol=0.01, atol=0)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("additive", [False, True])
def test_nan_at_hidden_positions_is_ignored(any_backend, additive, softcap):
    visible = any_backend.chance(0.8, 37, 37)
    visible[5] = False
    mask = torch.where(visible, 0.0, -torch.inf) if additive else visible
    hidden = ~visible.tril()
    x, grad = (any_backend.randn(37, 37).masked_fill(hidden, torch.nan) for _ in range(2))
    for result in check({"x": x, "mask": mask, "causal": True, "softcap": softcap}, grad).values():
        assert result.masked_select(hidden).eq(0).all()
        assert result.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_at_a_visible_position_fills_the_visible_row(any_backend, bad):
    x, mask = any_backend.randn(50, 50), any_backend.chance(0.8, 50, 50)
    x[30, 4], mask[30, 4] = bad, True
    results = differentiate(sidelong.softmax, {"x": x, "mask": mask, "causal": True}, {"out": torch.ones_like(x)})
    expected = torch.zeros_like(mask)
    expected[30] = mask.tril()[30]
    for result in results.values():
        assert torch.equal(result.isnan(), expected)


def test_long_tail_after_one_dominant_key(any_backend):
    x = any_backend.randn(4, 4096) * 0.01
    x[:, 0] = 16
    # The dominant key's gradient cancels, and its terms dwarf the other keys' gradients.
    out = check({"x": x}, ordinary=False, may_vanish=["x"])["out"]
    tail = x.double().softmax(-1)[:, 1:]
    info = torch.finfo(x.dtype)
    torch.testing.assert_close(
        out[:, 1:].double(), tail, rtol=max(info.eps, 1e-5), atol=info.smallest_normal * info.eps
    )


def test_window_and_padding_mask_both_apply(any_backend):
    mask = torch.arange(30, device=any_backend.device) < 20
    out = check({"x": any_backend.randn(30, 30), "window": (3, 2), "mask": mask})["out"]
    assert out[10].nonzero().flatten().tolist() == [7, 8, 9, 10, 11, 12]
    assert out[21].nonzero().flatten().tolist() == [18, 19]
    assert out[25].eq(0).all()


def test_one_query_sees_every_cached_key(any_backend):
    x = any_backend.randn(2, 1, 777)
    assert check({"x": x, "causal": True})["out"].gt(0).all()
    # From the top left it sees one key, whose weight is constant.
    assert check({"x": x, "causal": True, "align": "top_left"}, may_vanish=["x"])["out"].count_nonzero() == 2


@pytest.mark.parametrize("scale", [0, -2, 0.1])
def test_scales(any_backend, scale):
    inputs = {"x": any_backend.randn(20, 100) * 10, "scale": scale, "causal": True}
    check(inputs, ordinary=False, may_vanish=["x"] if scale == 0 else [])  # its gradient is then zero


def test_scale_is_not_rounded_in_either_pass(any_backend):
    """bfloat16 would make 0.1 into 0.1001."""
    x = (any_backend.randn(4096, 4) * 10).requires_grad_()
    grad = any_backend.randn(4096, 4)
    out = sidelong.softmax(x, scale=0.1)
    (found,) = torch.autograd.grad(out, x, grad)
    y = out.detach().double()
    unscaled = y * (grad - (y * grad).sum(-1, keepdim=True))
    assert ((found * unscaled).sum() / unscaled.square().sum()).item() == pytest.approx(0.1, rel=3e-4)


def test_sink_gradient_when_the_sink_takes_almost_nothing(any_backend):
    inputs = {"x": any_backend.randn(1, 2, 64, 100), "sinks": torch.full((2,), -6.0, device=any_backend.device)}
    grad = any_backend.randn(1, 2, 64, 100).abs()
    found = check(inputs, grad)["sinks"]
    exact = differentiate(
        sidelong.reference.softmax, {name: x.double() for name, x in inputs.items()}, {"out": grad.double()}
    )
    torch.testing.assert_close(found.double(), exact["sinks"], rtol=2e-3, atol=0)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)])
def test_empty_tensors(each_device, shape):
    inputs = {"x": each_device.randn(*shape), "sinks": each_device.randn(2), "mask": each_device.randn(shape[-1])}
    results = differentiate(sidelong.softmax, inputs | {"causal": True}, {"out": inputs["x"]})
    assert results["out"].shape == shape
    assert all(results[name].shape == x.shape and results[name].eq(0).all() for name, x in inputs.items())


def test_transposed_view_and_gradient_of_a_sum(any_backend):
    x = any_backend.randn(3, 50, 70).mT
    check({"x": x, "causal": True})
    # The gradient of a sum is only what the sink takes, so the sink must take much.
    check({"x": x, "sinks": any_backend.randn(3) + 4}, x.new_ones(()).expand_as(x), ordinary=False)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2500, 8, 384, 384), (2**29 + 3, 1, 5)])
def test_past_two_billion_elements(gpu, shape):
    x, grad = (torch.randn(shape, device="cuda", dtype=gpu.dtype) for _ in range(2))
    ours = differentiate(sidelong.softmax, {"x": x, "causal": True}, {"out": grad})
    compare({name: y[-2:] for name, y in ours.items()}, {"x": x[-2:], "causal": True}, {"out": grad[-2:]})


@st.composite
def layouts(draw, rank):
    order = draw(
        st.one_of(st.permutations(range(rank - 1)).map(lambda axes: (*axes, rank - 1)), st.permutations(range(rank)))
    )
    return {"order": order, "offset": draw(st.sampled_from([0, 0, 1, 8])), "pad": draw(st.sampled_from([0, 0, 1, 8]))}


@pytest.mark.usefixtures("deterministic")
@settings(max_examples=50)
@given(data=st.data())
def test_any_shapes_strides_and_masks(any_backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    leading = draw(st.lists(st.integers(1, 4), max_size=4))
    shape = (*leading, draw(st.one_of(st.integers(1, 300), st.integers(1, 5000))))
    sides = st.one_of(st.none(), st.integers(-1, 40))
    inputs = {
        "x": any_backend.randn(*shape),
        "scale": draw(st.sampled_from([1.0, 0.3, -1.5])),
        "causal": draw(st.booleans()),
    }
    inputs |= {
        "window": draw(st.none() | st.tuples(sides, sides)),
        "softcap": draw(st.sampled_from([None, None, 2.0, 50.0])),
    }
    inputs["align"] = draw(st.sampled_from(["bottom_right", "top_left"]))
    if mask_type := draw(st.sampled_from([None, torch.bool, any_backend.dtype, torch.float32])):
        sizes = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, len(shape) - 1)) :]
        visible = any_backend.chance(0.8, *sizes)
        added = any_backend.randn(*sizes).masked_fill(~visible, -torch.inf)
        inputs["mask"] = relay(visible if mask_type == torch.bool else added.to(mask_type), **draw(layouts(len(sizes))))
    if len(shape) >= 3 and draw(st.booleans()):
        inputs["sinks"] = any_backend.randn(shape[-3], dtype=draw(st.sampled_from([None, torch.float32])))
    inputs["x"] = relay(inputs["x"], **draw(layouts(len(shape))))
    differentiable = [name for name, x in inputs.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    wanted = draw(st.none() | st.lists(st.sampled_from(differentiable), unique=True))
    grad = relay(any_backend.randn(*shape), **draw(layouts(len(shape))))
    # A draw may leave a query one key or none, or give all its keys the same mask, which a softmax ignores.
    check(inputs, grad, wanted, may_vanish=["out", *differentiable])
