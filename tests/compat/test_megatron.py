import importlib
import pickle
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import torch

from sidelong.compat import megatron
from support import differentiate
from support.installs import undoing_megatron_install
from support.softmax import check, compare

pytest.importorskip("megatron")

NAMES = [name for name in megatron.__all__ if name.endswith("_cuda")]
pytestmark = pytest.mark.filterwarnings("ignore:::megatron")


@pytest.fixture(autouse=True)
def clean_imports(monkeypatch):
    # Some megatron-core releases name torch.jit.script on import, and some PyTorch releases lack it.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    importlib.import_module("megatron.core.transformer.dot_product_attention")
    with undoing_megatron_install():
        yield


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


def test_megatrons_autograd_functions_call_the_extension_modules(each_device):
    from megatron.core.fusions.fused_softmax import ScaledMaskedSoftmax, ScaledUpperTriangMaskedSoftmax

    megatron.install()
    inputs = {"x": each_device.randn(3, 33, 33), "scale": 0.25, "causal": True}
    check(inputs, function=lambda x, scale, **_: ScaledUpperTriangMaskedSoftmax.apply(x, scale))
    inputs = {"x": each_device.randn(2, 3, 33, 33), "scale": 0.25, "mask": each_device.chance(0.8, 2, 1, 33, 33)}
    check(inputs, function=lambda x, scale, mask: ScaledMaskedSoftmax.apply(x, ~mask, scale))


def test_subclass_has_no_gate_and_applies_every_mask(each_device, monkeypatch):
    layer = make_layer(megatron.FusedScaleMaskSoftmax, "causal", window_size=(4500, 0))
    layer = pickle.loads(pickle.dumps(layer))
    monkeypatch.setattr(layer, "forward_torch_softmax", lambda *_: pytest.fail("it took its unfused path"))
    inputs = {"x": each_device.randn(1, 3, 5, 5001), "mask": each_device.chance(0.8, 1, 1, 5, 5001)}
    inputs |= {"sinks": each_device.randn(3) + 8, "scale": 0.125, "causal": True, "window": (4500, 0)}
    grad = each_device.randn(1, 3, 5, 5001) + 1  # around zero, it would cancel over the keys in the sinks' gradient
    check(inputs, grad, function=lambda x, mask, sinks, **_: layer(x, ~mask, sinks))


@pytest.fixture
def make_attention(each_device, monkeypatch):
    """Builds Megatron's `DotProductAttention` for one process, with no process group, on either device."""
    from megatron.core import parallel_state
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.transformer_config import TransformerConfig

    device = each_device.device
    buffer = SimpleNamespace(get_tensor=lambda shape, dtype, _: torch.empty(shape, dtype=dtype, device=device))
    monkeypatch.setattr(parallel_state, "get_global_memory_buffer", lambda: buffer)
    ones = torch.ones
    if device == "cpu":  # Megatron makes its masks with device="cuda"
        monkeypatch.setattr(torch, "ones", lambda *shape, **options: ones(*shape, **options | {"device": "cpu"}))

    def make(mask_type, **options):
        config = TransformerConfig(num_layers=3, hidden_size=64, num_attention_heads=4, attention_dropout=0, **options)
        groups = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
        with monkeypatch.context() as patch:
            if device == "cpu":
                patch.setattr(torch.cuda, "current_device", lambda: device)
            layer = DotProductAttention(config, 3, AttnMaskType[mask_type], "self", pg_collection=groups)
        config.sequence_parallel = True  # its dropout then needs no tracker of GPU random states
        return layer

    return make


def make_mask(kind, queries, keys):
    """True hides a key."""
    key, query = torch.arange(keys), torch.arange(keys - queries, keys)[:, None]
    bound = torch.tensor([keys - 9, 7]).view(2, 1, 1, 1)
    masks = {"padding": (key >= bound).expand(-1, -1, queries, -1), "prefix": (key > query) & (key >= bound)}
    return masks.get(kind)


def attend(layer, inputs, grad):
    leaves = [x.clone().requires_grad_() for x in inputs[:3]]
    out = layer(*leaves, inputs[3])
    return out, *torch.autograd.grad(out, [*leaves, *layer.parameters()], grad)


@pytest.mark.parametrize("queries", [32, 1])
@pytest.mark.parametrize(
    ("mask_type", "mask", "options"),
    [
        ("causal", None, {}),
        ("causal", None, {"window_size": (4, 0)}),
        ("causal", None, {"window_size": (4, 2)}),
        ("causal", "prefix", {"window_size": (4, 0)}),
        ("causal", "prefix", {}),
        ("causal", None, {"softmax_type": "off-by-one"}),
        ("causal", "prefix", {"softmax_type": "learnable", "init_method_std": 2.0}),
        ("causal", None, {"apply_query_key_layer_scaling": True}),
        ("padding", "padding", {}),
        ("no_mask", None, {}),
    ],
)
def test_dot_product_attention_equals_its_unfused_path(
    each_device, make_attention, monkeypatch, mask_type, mask, options, queries
):
    unfused = make_attention(mask_type, **options)
    megatron.install()
    ours = make_attention(mask_type, **options)
    ours.load_state_dict(unfused.state_dict())
    assert isinstance(ours.scale_mask_softmax, megatron.FusedScaleMaskSoftmax)
    assert not isinstance(unfused.scale_mask_softmax, megatron.FusedScaleMaskSoftmax)
    ours.scale_mask_softmax = pickle.loads(pickle.dumps(ours.scale_mask_softmax))
    monkeypatch.setattr(ours.scale_mask_softmax, "forward_torch_softmax", lambda *_: pytest.fail("it is unfused"))

    q, k, v = (each_device.randn(length, 2, 4, 16, dtype=torch.float32) for length in (queries, 32, 32))
    inputs = (q, k, v, None if mask is None else make_mask(mask, queries, 32).to(q.device))
    grad = torch.randn_like(q).flatten(2)
    torch.testing.assert_close(attend(ours, inputs, grad), attend(unfused, inputs, grad), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("mask", "options"), [(None, {"window_size": (4, 0)}), ("prefix", {})])
def test_a_layer_built_before_install_keeps_its_window_and_its_mask(
    each_device, make_attention, monkeypatch, mask, options
):
    fused, unfused = (
        make_attention("causal", bf16=True, masked_softmax_fusion=each, **options).scale_mask_softmax
        for each in (True, False)
    )
    megatron.install()
    monkeypatch.setattr(fused, "forward_torch_softmax", lambda *_: pytest.fail("it is unfused"))
    if "window_size" in options and not version("megatron-core").startswith("0.16."):  # 0.21's gate refuses a window
        monkeypatch.setattr(fused, "is_kernel_available", lambda *_: True)
    x = each_device.randn(2, 4, 32, 32, dtype=torch.bfloat16)
    mask = None if mask is None else make_mask(mask, 32, 32).to(x.device)
    torch.testing.assert_close(fused(x, mask), unfused(x, mask))


INSTALL_FIRST = """
import sys, torch
from sidelong.compat import megatron

megatron.install()
megatron.install()
assert "megatron" not in sys.modules  # so it may be absent, or not yet importable
import scaled_softmax_cuda
assert scaled_softmax_cuda.forward(torch.zeros(1, 1, 1, 4), 1.0).eq(0.25).all()

vars(torch.jit).setdefault("script", lambda function: function)
ours = megatron.FusedScaleMaskSoftmax
from megatron.core.transformer.dot_product_attention import FusedScaleMaskSoftmax
assert issubclass(FusedScaleMaskSoftmax, ours)
"""


def test_install_before_megatron_is_imported():
    subprocess.run([sys.executable, "-c", INSTALL_FIRST], check=True)
