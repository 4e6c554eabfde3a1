"""The pair layers against the reference, with every weight's gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sidelong
from support import Backend, assert_same_bits, cpu_threads, relay, widen
from support.layers import LAYERS, TRIANGLES, UPDATES, check, learnable, make_inputs, results, run

THROUGH_SCORES = ("query", "key", "pair_bias")


@pytest.mark.memcheck
@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer(any_backend, layer, biases):
    check(layer, make_inputs(any_backend, layer, n=19, width=32, biases=biases))


@pytest.mark.parametrize("n", [1, 7, 77, 129, 301])
@pytest.mark.parametrize("layer", LAYERS)
def test_lengths(each_device, layer, n):
    inputs = make_inputs(each_device, layer, n, each_device.layer_width, batch=(1,), heads=1 if n > 129 else 2)
    if n == 1:  # a softmax over one key has no gradient
        inputs.pop("mask", None)
    check(layer, inputs, ordinary=n > 1, vanishing=THROUGH_SCORES if n == 1 else ())


@pytest.mark.parametrize(
    ("width", "hidden"), [(5, 22), (20, 44), (64, 128), (64, None), (128, None), (256, None), (384, 64)]
)
@pytest.mark.parametrize("layer", LAYERS)
def test_widths(layer_backend, layer, width, hidden):
    """In a norm over fewer hidden channels, a few nearly constant pairs make most of either side's rounding error."""
    check(layer, make_inputs(layer_backend, layer, n=13, width=width, hidden=hidden, biases=width % 3 == 2))


@pytest.mark.parametrize("layer", UPDATES)
def test_batch_with_different_padding(layer_backend, layer):
    inputs = make_inputs(layer_backend, layer, n=21, width=layer_backend.layer_width, batch=(3,))
    real = torch.arange(21, device=layer_backend.device) < torch.tensor([[21], [16], [5]], device=layer_backend.device)
    check(layer, inputs | {"mask": (real[:, :, None] & real[:, None]).float()})


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_share_the_rows_of_few_planes(threads):
    inputs = make_inputs(Backend("cpu", "", torch.float32), "incoming", n=53, width=16, batch=(1,), hidden=3)
    with cpu_threads(threads):  # first, or a recycled workspace could hold the rows that no thread wrote
        shared, grad = results("incoming", inputs, ["z"])
    with cpu_threads(1):
        alone, _ = results("incoming", inputs, ["z"], grad=grad)
    torch.testing.assert_close(shared, alone)


def test_relu_near_its_kink(layer_backend):
    """Rounding moves some inputs across zero, and not the same ones as in plain PyTorch. Each then changes a gradient
    by a whole term, so the two errors compare only over many. The other tests' biases keep every input far from zero.
    """
    inputs = make_inputs(layer_backend, "relu", n=12 if layer_backend.dtype == torch.float32 else 100, width=64)
    del inputs["hidden.bias"]
    check("relu", inputs)


@pytest.mark.parametrize("empty", ["zero", "mean"])
@pytest.mark.parametrize("transpose_bias", [False, True])
def test_attention_options(layer_backend, transpose_bias, empty):
    inputs = make_inputs(layer_backend, "ending", n=19, width=layer_backend.layer_width)
    inputs["mask"][:, :, 3] = False
    check("ending", inputs | {"transpose_bias": transpose_bias, "empty": empty})


@pytest.mark.parametrize("layer", LAYERS)
def test_rms_norm_with_no_parameters(layer_backend, layer):
    inputs = make_inputs(layer_backend, layer, width=layer_backend.layer_width, biases=True)
    inputs = {name: None if "norm" in name else x for name, x in inputs.items()}
    check(layer, inputs | {"z": inputs["z"] + 1, "rms": True, "eps": 0.1})


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("shape", ["B n 1 1", "B 1 n C", "B n 1 C", "B n n C", "C"])
@pytest.mark.parametrize("layer", UPDATES)
def test_dropout(each_device, layer, shape, residual):
    sizes = {"B": 2, "n": 11, "C": each_device.layer_width, "1": 1}
    scale = each_device.chance(0.75, *(sizes[axis] for axis in shape.split())) / 0.75
    inputs = make_inputs(each_device, layer, width=each_device.layer_width)
    check(layer, inputs | {"dropout_scale": scale, "residual": residual})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("z_type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", LAYERS)
def test_autocast(each_device, layer, z_type, dtype):
    inputs = make_inputs(each_device, layer, width=each_device.layer_width, z_type=z_type)
    assert check(layer, inputs, autocast=dtype)["out"].dtype == dtype
    if layer != "bias":
        assert check(layer, inputs | {"residual": True}, autocast=dtype)["out"].dtype == z_type


@pytest.mark.parametrize("layer", LAYERS)
def test_weights_in_the_type_of_z(layer_backend, layer):
    check(layer, make_inputs(layer_backend, layer, width=layer_backend.layer_width, weight_type=layer_backend.dtype))


@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("layer", ["outgoing", "swiglu"])
def test_16_bit_weights_are_not_rounded_again(each_device, layer, width):
    """The same values in float32 are, once the norm's weight is folded into them."""
    stored = make_inputs(each_device, layer, 9, width, (1,), z_type=torch.bfloat16, weight_type=torch.bfloat16)
    widened = {name: x if name in ("z", "mask") else x.float() for name, x in stored.items()}
    exact = run(sidelong.reference, layer, **{name: widen(x) for name, x in stored.items()})
    once, twice = ((run(sidelong, layer, **inputs) - exact).norm() for inputs in (stored, widened))
    assert once < 0.95 * twice


@pytest.mark.parametrize("layer", UPDATES)
def test_mask_of_any_type(each_device, layer):
    inputs = make_inputs(each_device, layer, width=each_device.layer_width)
    expected = run(sidelong, layer, **inputs)
    for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8):
        assert torch.equal(run(sidelong, layer, **inputs | {"mask": inputs["mask"].to(dtype)}), expected)


@pytest.mark.parametrize("layer", UPDATES)
def test_padded_pairs_do_not_reach_real_ones(layer_backend, layer):
    inputs = make_inputs(layer_backend, layer, n=19, width=layer_backend.layer_width)
    inputs["mask"][:, 12:], inputs["mask"][:, :, 12:] = False, False
    inputs["mask"][:, range(12), range(12)] = True
    expected = run(sidelong, layer, **inputs)
    inputs["z"][:, 12:], inputs["z"][:, :, 12:] = 1e4, 1e4
    found = run(sidelong, layer, **inputs)
    assert found.isfinite().all()
    assert torch.equal(found[:, :12, :12], expected[:, :12, :12])


@pytest.mark.parametrize("width", [24, 64])
@pytest.mark.parametrize("layer", LAYERS)
def test_large_mean_and_a_constant_pair(layer_backend, layer, width):
    inputs = make_inputs(layer_backend, layer, width=width, z_type=torch.float32)
    inputs["z"] += 100
    inputs["z"][0, 2, 3] = 100.1
    found = check(layer, inputs, autocast=None if layer_backend.dtype == torch.float32 else layer_backend.dtype)
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.parametrize("layer", ["outgoing", "incoming"])
def test_float16_sum_over_k_does_not_overflow(each_device, layer):
    """Each product of a and b is already past float16's range. The norm of their sum does not depend on their scale."""
    inputs = make_inputs(each_device, layer, n=40, width=each_device.layer_width, z_type=torch.float16)
    del inputs["mask"]
    small, grad = results(layer, inputs)
    large, _ = results(layer, inputs | {"a": inputs["a"] * 512, "b": inputs["b"] * 512}, grad=grad)
    for name in small:
        found = large[name].float() * (512 if name in ("a", "b") else 1)
        assert (found - small[name]).norm() < 2e-3 * small[name].float().norm(), name


@pytest.mark.parametrize("layer", LAYERS)
def test_nan_reaches_what_depends_on_it(layer_backend, layer):
    inputs = make_inputs(layer_backend, layer, width=layer_backend.layer_width)
    inputs.pop("mask", None)
    inputs["z"][1, 2, 3, 4] = torch.nan
    ours, _ = results(layer, inputs)
    assert torch.equal(ours["out"].isnan(), run(sidelong.reference, layer, **inputs).isnan())
    assert ours["z"][0].isfinite().all()
    assert all(x.isnan().any() for name, x in ours.items() if not name.endswith(".bias"))


LAYOUTS = {
    "transposed": {"order": (0, 2, 1, 3)},
    "channels first": {"order": (0, 3, 1, 2)},
    "sliced": {"offset": 3, "pad": 5},
    "strided": {"step": 2},
}


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", LAYERS)
def test_layouts(each_device, layer, layout):
    inputs = make_inputs(each_device, layer, width=each_device.layer_width, biases=True)
    if layer != "bias":
        inputs |= {"dropout_scale": each_device.randn(*inputs["z"].shape), "residual": True}
    expected, grad = results(layer, inputs)

    def moved(x):
        if not isinstance(x, torch.Tensor):
            return x
        return relay(x, **LAYOUTS[layout]) if x.dim() == 4 else relay(x, range(x.dim())[::-1], offset=1, step=2)

    found, _ = results(layer, {name: moved(x) for name, x in inputs.items()}, grad=moved(grad))
    assert_same_bits(found, expected)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("layer", LAYERS)
def test_only_one_input_wants_a_gradient(each_device, layer):
    inputs = make_inputs(each_device, layer, n=27, width=each_device.layer_width, biases=True)
    for name in learnable(inputs):
        assert list(check(layer, inputs, [name])) == ["out", name]
    check(layer, inputs, learnable(inputs)[3::4])


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
@pytest.mark.parametrize("layer", LAYERS)
def test_any_batch_axes(each_device, layer, batch):
    inputs = make_inputs(each_device, layer, batch=batch)
    if batch and layer != "bias":
        inputs |= {"mask": inputs["mask"][:1], "dropout_scale": each_device.randn(3, 1, 11, 16)}
    check(layer, inputs)


@pytest.mark.parametrize("shape", [(), (9,), (2, 9), (2, 5, 9)])
def test_transition_of_any_tokens(each_device, shape):
    inputs = make_inputs(each_device, "swiglu", width=each_device.layer_width)
    tokens = {"z": each_device.randn(*shape, each_device.layer_width), "mask": each_device.randn(*shape).abs()}
    check("swiglu", inputs | tokens, ordinary=bool(shape))


def test_bias_of_a_band_of_rows(each_device):
    inputs = make_inputs(each_device, "bias", width=each_device.layer_width, heads=16)
    assert check("bias", inputs | {"z": inputs["z"][:, 2:6]})["out"].shape == (2, 16, 4, 11)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(("batch", "n"), [(0, 5), (2, 0)])
@pytest.mark.parametrize("layer", LAYERS)
def test_no_pairs(each_device, layer, batch, n):
    inputs = make_inputs(each_device, layer, n, each_device.layer_width, (batch,), biases=True)
    ours, _ = results(layer, inputs)
    assert ours.pop("out").numel() == 0
    assert all(x.shape == inputs[name].shape and not x.any() for name, x in ours.items())


@pytest.mark.parametrize("layer", LAYERS)
def test_repeatable(each_device, layer):
    """Of attention's, those that come through its bias repeat only in deterministic mode on a GPU."""
    inputs = make_inputs(each_device, layer, n=70, width=each_device.layer_width)
    first, grad = results(layer, inputs)
    second, _ = results(layer, inputs, grad=grad)
    if each_device.device == "cuda" and layer in ("starting", "ending"):
        first, second = (
            {k: x for k, x in each.items() if k not in ("z", "norm", "norm.bias", "pair_bias")}
            for each in (first, second)
        )
    assert_same_bits(first, second)


@pytest.mark.parametrize("n", [5, 37, 130])
@pytest.mark.parametrize("layer", UPDATES)
def test_in_place(layer_backend, layer, n):
    inputs = make_inputs(layer_backend, layer, n, layer_backend.layer_width)
    inputs["dropout_scale"] = layer_backend.chance(0.75, 2, n, 1, 1) / 0.75
    expected = run(sidelong, layer, **inputs, residual=True)
    z = relay(inputs["z"], (0, 2, 1, 3), pad=8)
    version = z._version
    assert run(sidelong, layer, **inputs | {"z": z}, inplace=True) is z
    assert z._version > version
    torch.testing.assert_close(z, expected, rtol=0, atol=8 * torch.finfo(z.dtype).eps * expected.abs().max().item())


@pytest.mark.parametrize("layer", UPDATES)
def test_in_place_on_batch_axes_that_cannot_merge(each_device, layer):
    inputs = make_inputs(each_device, layer, batch=(2, 3))
    expected = run(sidelong, layer, **inputs, residual=True)
    z = relay(inputs["z"], (1, 0, 2, 3, 4))
    run(sidelong, layer, **inputs | {"z": z}, inplace=True)
    torch.testing.assert_close(z, expected)


@pytest.mark.parametrize("layer", TRIANGLES[:2])
def test_bands_out_of_place(each_device, layer):
    """Past 1,024 rows, a call that saves nothing takes several bands."""
    inputs = make_inputs(each_device, layer, n=1030, width=each_device.layer_width, batch=(1,), hidden=None)
    banded = run(sidelong, layer, **inputs)
    whole = run(sidelong, layer, **inputs | {"z": inputs["z"].requires_grad_()}).detach()
    assert (banded - whole).float().norm() <= 4 * torch.finfo(whole.dtype).eps * whole.float().norm()


@settings(max_examples=25)
@given(data=st.data())
def test_random_calls(each_device, data):
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    layer, heads = data.draw(st.sampled_from(list(LAYERS))), data.draw(st.integers(1, 3))
    n, batch = data.draw(st.integers(6, 45)), data.draw(st.integers(1, 3))
    width = data.draw(st.integers(8, 40) | st.sampled_from([64, 128]))
    hidden = data.draw(st.integers(8, 24).map(lambda dim: heads * dim) | st.just(heads * 64))
    inputs = make_inputs(
        each_device, layer, n, width, (batch,), biases=data.draw(st.booleans()), hidden=hidden, heads=heads
    )
    if layer != "bias":
        inputs["residual"] = data.draw(st.booleans())
    check(layer, inputs, data.draw(st.lists(st.sampled_from(learnable(inputs)), min_size=1, unique=True)))
