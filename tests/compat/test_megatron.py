import importlib
import pickle
import sys

import pytest
import torch

from sidelong.compat import megatron
from support import differentiate
from support.softmax import check, compare

NAMES = [name for name in megatron.__all__ if name.endswith("_cuda")]
pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    # Some megatron-core releases name torch.jit.script on import, and some PyTorch releases lack it.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    yield
    for name in NAMES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_extension_modules(each_device, name, overwrite):
    megatron.install(overwrite_grad=overwrite)
    assert importlib.util.find_spec(name) is not None
    module = importlib.import_module(name)
    x, dy = each_device.randn(2, 3, 33, 33), each_device.randn(2, 3, 33, 33)
    hidden = each_device.chance(0.2, 2, 1, 33, 33)
    scale, inputs = torch.tensor([0.25])[0], {"x": x, "scale": 0.25, "causal": "triang" in name}
    if "scaled_masked" in name:
        inputs["mask"] = ~hidden
        y = module.forward(x, hidden.byte(), scale)
    else:
        y = module.forward(x, scale)
    given = dy.clone()
    dx = module.backward(given, y, scale)
    compare({"out": y, "x": dx}, inputs, {"out": dy})
    assert dx is given if overwrite else torch.equal(given, dy)


def test_float_mask_is_an_error():
    x = torch.ones(1, 1, 2, 2)
    with pytest.raises(ValueError, match=r"mask must be bool or uint8, with 1 hiding a key, got torch\.float32"):
        megatron.scaled_masked_softmax_cuda.forward(x, x, 1.0)


def make_layer(kind, mask_type, fused=True, **options):
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.utils import attention_mask_func

    return kind(False, True, AttnMaskType[mask_type], fused, attention_mask_func, True, 0.125, **options)


@pytest.mark.parametrize("mask_type", ["causal", "padding", "no_mask"])
def test_megatrons_own_module_takes_its_fused_path(each_device, mask_type, monkeypatch):
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax

    x, grad = (each_device.randn(2, 4, 64, 64, dtype=torch.bfloat16) for _ in range(2))
    masks = {"causal": torch.ones(1, 1, 64, 64).triu(1) > 0, "padding": torch.rand(2, 1, 64, 64) < 0.2}
    mask = masks[mask_type].to(x.device) if mask_type in masks else None
    unfused = differentiate(
        make_layer(FusedScaleMaskSoftmax, mask_type, False), {"input": x, "mask": mask}, {"out": grad}
    )

    megatron.install()
    layer = make_layer(FusedScaleMaskSoftmax, mask_type)
    monkeypatch.setattr(layer, "forward_torch_softmax", lambda *_: pytest.fail("it took its unfused path"))
    fused = differentiate(layer, {"input": x, "mask": mask}, {"out": grad})
    torch.testing.assert_close(fused["out"], unfused["out"])
    # The fused backward pass starts from the rounded output, and the unfused one from float32.
    assert (fused["input"] - unfused["input"]).float().norm() < torch.finfo(x.dtype).eps * unfused[
        "input"
    ].float().norm()


def test_subclass_has_no_gate_and_applies_every_mask(each_device, monkeypatch):
    layer = make_layer(megatron.FusedScaleMaskSoftmax, "causal", window_size=(4500, 0))
    layer = pickle.loads(pickle.dumps(layer))
    monkeypatch.setattr(layer, "forward_torch_softmax", lambda *_: pytest.fail("it took its unfused path"))
    inputs = {"x": each_device.randn(1, 3, 5, 5001), "mask": each_device.chance(0.8, 1, 1, 5, 5001)}
    inputs |= {"sinks": each_device.randn(3), "scale": 0.125, "causal": True, "window": (4500, 0)}
    check(inputs, function=lambda x, mask, sinks, **_: layer(x, ~mask, sinks))
