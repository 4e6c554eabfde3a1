"""What the pair layers refuse, and the words that they use."""

import pytest
import torch

import sidelong
from support.layers import LAYERS, UPDATES, make_inputs, run

ones = torch.ones


@pytest.mark.parametrize(
    ("layer", "changes", "message"),
    [
        ("outgoing", {"z": ones(5, 16)}, r"z must have shape \[\*batch, rows, columns, width\], got \[5, 16\]"),
        ("incoming", {"z": ones(2, 11, 12, 16)}, r"z must have as many rows as columns.*got \[2, 11, 12, 16\]"),
        ("ending", {"z": ones(2, 12, 11, 16)}, "z must have as many rows as columns"),
        ("swiglu", {"z": ones(()), "mask": None}, r"z must have shape \[..., width\], got \[\]"),
        ("swiglu", {"z": ones(2, 11, 11, 0)}, r"z must have a width \(its last axis\) of 1 to 2\^20, got 0"),
        ("bias", {"z": ones(2, 11, 11, 16).double()}, "z must be float16, bfloat16 or float32, got float64"),
        ("outgoing", {"direction": "in"}, "direction must be 'outgoing' or 'incoming', got 'in'"),
        ("starting", {"node": "start"}, "node must be 'starting' or 'ending', got 'start'"),
        ("starting", {"empty": "nan"}, "empty must be 'zero' or 'mean', got 'nan'"),
        ("outgoing", {"mask": ones(2, 11)}, r"mask must have z's axes but the last, \[2, 11, 11\], got \[2, 11\]"),
        ("ending", {"mask": ones(2, 11, 10)}, r"mask must broadcast to .* = \[2, 11, 11\], got \[2, 11, 10\]"),
        ("relu", {"dropout_scale": ones(11)}, r"dropout_scale must broadcast to .* = \[2, 11, 11, 16\], got \[11\]"),
        ("relu", {"dropout_scale": ones(16).bool()}, "dropout_scale must be float16, bfloat16 or float32, got bool"),
        (
            "incoming",
            {"b_gate": ones(16, 15)},
            r"b_gate must have shape \[hidden, width\] = \[16, 16\], got \[16, 15\]",
        ),
        ("outgoing", {"a": ones(16)}, r"a must have shape \[hidden, width\] with 1 to 2\^20 rows, got \[16\]"),
        ("outgoing", {"b": None}, "b must have a weight, got none"),
        ("outgoing", {"norm_out.bias": ones(3)}, r"norm_out's bias must have shape \[hidden\] = \[16\], got \[3\]"),
        (
            "starting",
            {"pair_bias": ones(3, 16)},
            "query must have 1 to 128 rows for each of pair_bias's 3, got 16 rows",
        ),
        ("starting", {"query": ones(258, 16)}, "query must have 1 to 128 rows for each of pair_bias's 2, got 258 rows"),
        ("swiglu", {"output": ones(64, 16)}, r"output must have shape \[width, hidden\] = \[16, 64\], got \[64, 16\]"),
        ("swiglu", {"hidden": ones(64, 16).int()}, "hidden must be float16, bfloat16 or float32, got int32"),
        ("swiglu", {"eps": -1.0}, "eps must not be negative, got -1"),
        ("bias", {"eps": float("nan")}, "eps must be a finite float32 number, got nan"),
    ],
)
def test_bad_value(each_device, layer, changes, message):
    inputs = make_inputs(each_device, layer)
    changes = {name: x.to(each_device.device) if torch.is_tensor(x) else x for name, x in changes.items()}
    with pytest.raises(ValueError, match=f"^{LAYERS[layer][0]}: {message}"):
        run(sidelong, layer, **inputs | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": torch.nn.Linear(16, 64)}, r"hidden must be a weight, or \(weight, bias\), got Linear"),
        ({"output.bias": 0.0}, "output's bias must be a tensor or None, got float"),
        ({"mask": [1]}, "mask must be a tensor or None, got list"),
        ({"eps": None}, "eps must be a number, got NoneType"),
    ],
)
def test_bad_python_type(each_device, changes, message):
    with pytest.raises(TypeError, match=f"^transition: {message}"):
        run(sidelong, "swiglu", **make_inputs(each_device, "swiglu") | changes)


def test_weight_on_another_device(each_device):
    other = "meta" if each_device.device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^transition: gate must be on .*, got {other}"):
        run(sidelong, "swiglu", **make_inputs(each_device, "swiglu") | {"gate": ones(64, 16, device=other)})


@pytest.mark.parametrize("batch", [(2,), (2, 3)])
@pytest.mark.parametrize("layer", UPDATES)
def test_in_place_writes_nothing_when_it_refuses(each_device, layer, batch):
    inputs = make_inputs(each_device, layer, batch=batch) | {"inplace": True}
    z, before = inputs["z"], inputs["z"].clone()
    for changes, message in [
        ({"output": inputs["output"].clone().requires_grad_()}, "inplace must be False while a gradient is wanted"),
        ({"output": inputs["output"][1:]}, "output must have shape"),
        ({"dropout_scale": z}, "z must share no memory with dropout_scale"),
        ({"z": z[..., :1, :].expand_as(z)}, "z must not be expanded"),
        ({"z": z[:1].expand_as(z)}, "z must not be expanded"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(sidelong, layer, **inputs | changes)
    assert torch.equal(z, before)


@pytest.mark.parametrize("name", ["mask", "dropout_scale"])
@pytest.mark.parametrize("layer", UPDATES[::2])
def test_factors_have_no_gradient(each_device, layer, name):
    inputs = make_inputs(each_device, layer)
    inputs |= {"mask": inputs["mask"].float(), "dropout_scale": torch.ones_like(inputs["z"])}
    inputs[name].requires_grad_(), inputs["z"].requires_grad_()
    out = run(sidelong, layer, **inputs)
    if (layer, name) == ("starting", "mask"):  # it is a test for zero there, as in the reference
        out.sum().backward()
        assert inputs[name].grad is None
        return
    with pytest.raises(RuntimeError, match=f"has no gradient for {name}; detach it"):
        out.sum().backward()


def test_sums_in_float16_are_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    inputs = make_inputs(gpu, "swiglu", z_type=torch.float16)
    inputs["output"].requires_grad_()
    with pytest.raises(ValueError, match="allow_fp16_accumulation must be False for the weights' gradients"):
        run(sidelong, "swiglu", **inputs).sum().backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sidelong.nn.PairBlock(0), "width must be a positive whole number, got 0"),
        (lambda: sidelong.nn.PairBlock(16, dim=2.0), "dim must be a positive whole number, got 2.0"),
        (lambda: sidelong.nn.PairBlock(16, dropout=25), "dropout must be from 0 to 1, got 25"),
    ],
)
def test_bad_module(make, message):
    with pytest.raises(ValueError, match=message):
        make()
