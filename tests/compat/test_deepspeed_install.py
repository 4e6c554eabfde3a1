"""The released DeepSpeed's own operators, after `install()`. None of its extensions is built."""

import pytest
import torch

from sidelong.compat.deepspeed import install
from support import differentiate

deepspeed = pytest.importorskip("deepspeed", exc_type=ModuleNotFoundError)

from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention, evoformer_attn  # noqa: E402
from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig  # noqa: E402
from deepspeed.ops.transformer.inference.op_binding import ResidualAddOp  # noqa: E402
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp  # noqa: E402


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    for owner, name in ((evoformer_attn, "kernel_"), (ResidualAddOp, "__init__")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to be restored
    install()
    yield
    assert BaseOp.inference_module is None  # DeepSpeed's other operators still load the real one


def plain_attention(q, k, v, mask, bias):
    q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
    logits = sum((x for x in (mask, bias) if x is not None), q @ k.mT * q.shape[-1] ** -0.5)
    return (logits.softmax(-1) @ v).transpose(-2, -3)


@pytest.mark.parametrize("biases", [(), ("mask",), ("bias",), ("mask", "bias")])
def test_evoformer_attention(each_device, biases):
    if each_device.device != deepspeed.get_accelerator().device_name():
        pytest.skip("DeepSpeed takes only tensors on its accelerator")
    inputs = {name: each_device.randn(2, 3, 41, 4, 32) for name in "qkv"}
    mask = each_device.randn(2, 3, 1, 1, 41).masked_fill(each_device.chance(0.2, 2, 3, 1, 1, 41), -1e9)
    inputs["mask"] = mask if "mask" in biases else None
    inputs["bias"] = each_device.randn(2, 1, 4, 41, 41) if "bias" in biases else None
    grads = {"out": each_device.randn(2, 3, 41, 4, 32)}

    ours = differentiate(lambda q, k, v, mask, bias: DS4Sci_EvoformerAttention(q, k, v, [mask, bias]), inputs, grads)
    plain = differentiate(plain_attention, inputs, grads)
    wide = [{name: None if x is None else x.double() for name, x in each.items()} for each in (inputs, grads)]
    for name, exact in differentiate(plain_attention, *wide).items():
        assert ours[name].dtype == each_device.dtype
        assert (ours[name] - exact).norm() <= max(2 * (plain[name] - exact).norm(), 2e-6 * exact.norm()), name


def make_operator(dtype, **options):
    return ResidualAddOp(DeepSpeedInferenceConfig(hidden_size=40, dtype=dtype, mp_size=2, **options))


@pytest.mark.parametrize("add_bias", [False, True])
@pytest.mark.parametrize("pre_layer_norm", [False, True])
@pytest.mark.parametrize("mlp_after_attn", [False, True])
def test_residual_add_op_equals_deepspeeds_formula(any_backend, mlp_after_attn, pre_layer_norm, add_bias):
    hidden, residual, attention, normed = any_backend.randn(4, 2, 3, 40)
    attention_bias, final_bias = any_backend.randn(2, 40)
    written = residual if pre_layer_norm else normed
    terms = (x.to(torch.float32, copy=True) for x in (hidden, written, attention, attention_bias, final_bias))
    expected = ResidualAddOp.residual_add_fallback(*terms, 2, mlp_after_attn, add_bias, pre_layer_norm)

    operator = make_operator(any_backend.dtype, mlp_after_attn=mlp_after_attn, pre_layer_norm=pre_layer_norm)
    assert operator(hidden, residual, add_bias, attention, normed, attention_bias, final_bias) is written
    torch.testing.assert_close(written, expected.to(any_backend.dtype))


def test_residual_add_op_without_biases(any_backend):
    hidden, residual, attention = any_backend.randn(3, 2, 3, 40)
    expected = (residual + attention).float() / 2 + hidden.float()
    out = make_operator(any_backend.dtype)(hidden, residual, False, attention)
    torch.testing.assert_close(out, expected.to(any_backend.dtype))


def test_int8_weights_mean_float16_activations():
    x, bias = torch.ones(1, 1, 40, dtype=torch.float16), torch.ones(40, dtype=torch.float16)
    assert make_operator(torch.int8)(x, x.clone(), True, x, None, bias, bias).eq(3).all()
