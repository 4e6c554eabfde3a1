import subprocess
import sys

import pytest
import torch

from sidelong.compat import deepspeed

# The flags (mlp_after_attn, add_attn_bias, pre_attn_norm), and the scales of the five tensors on two ranks.
TABLE = [
    ((True, True, True), (1, 0.5, 0.5, 0.5, 0.5)),
    ((True, False, True), (1, 0.5, 0.5, 0.5, 0.5)),
    ((True, True, False), (1, 1, None, None, 1)),
    ((False, True, True), (1, 0.5, 1, 0.5, 0.5)),
    ((False, True, False), (1, 0.5, 1, 0.5, 0.5)),
    ((False, False, True), (1, 0.5, 1, None, 0.5)),
]
IN_PLACE = {
    torch.float32: deepspeed.residual_add_bias_fp32,
    torch.float16: deepspeed.residual_add_bias_fp16,
    torch.bfloat16: deepspeed.residual_add_bias_bf16,
}


@pytest.mark.parametrize(("flags", "scales"), TABLE)
def test_table(any_backend, flags, scales):
    tensors = [any_backend.randn(*shape) for shape in [(2, 3, 40)] * 3 + [(40,)] * 2]
    expected = sum(scale * x.double() for scale, x in zip(scales, tensors, strict=True) if scale).to(any_backend.dtype)
    tensors = [x if scale else x.fill_(torch.nan) for scale, x in zip(scales, tensors, strict=True)]
    residual = tensors[1].clone()
    result = deepspeed.residual_add_bias(*tensors, 2, *flags)
    torch.testing.assert_close(result, expected)
    assert torch.equal(tensors[1], residual)
    assert IN_PLACE[any_backend.dtype](*tensors, 2, *flags) is tensors[1]
    assert torch.equal(tensors[1], result)


def test_all_ones(any_backend):
    ones = torch.ones(1, 1, 8, dtype=any_backend.dtype, device=any_backend.device)
    assert deepspeed.residual_add_bias(ones, ones, ones, ones[0, 0], ones[0, 0], 2, False, True, True).eq(3.5).all()


def test_errors_use_deepspeeds_names():
    x, bias = torch.ones(2, 8), torch.ones(8)
    with pytest.raises(ValueError, match="mp_size must be an integer of 1 or more, got 0"):
        deepspeed.residual_add_bias(x, x, x, bias, bias, 0, True, True, True)
    with pytest.raises(ValueError, match=r"residual_add_bias: attn_bias must have shape \[hidden\] = \[8\], got \[4\]"):
        deepspeed.residual_add_bias(x, x, x, bias[:4], bias, 1, True, True, True)
    with pytest.raises(ValueError, match=r"residual must be torch\.float16 for this operator, got torch\.float32"):
        deepspeed.residual_add_bias_fp16(x, x, x, bias, bias, 1, True, True, True)


RANK = """
import sys, torch, torch.distributed as distributed
from sidelong.compat.deepspeed import residual_add_bias

rank = int(sys.argv[1])
distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
mlp_parts, attention_parts = torch.randn(2, 2, 3, 16)
residual, attn_bias, final_bias = torch.randn(3, 16), torch.randn(16), torch.randn(16)
part = residual_add_bias(mlp_parts[rank], residual, attention_parts[rank], attn_bias, final_bias, 2, False, True, True)
distributed.all_reduce(part)
mlp, attention = mlp_parts.sum(0), attention_parts.sum(0)
whole = residual_add_bias(mlp, residual, attention, attn_bias, final_bias, 1, False, True, True)
torch.testing.assert_close(part, whole)
distributed.destroy_process_group()
"""


def test_two_ranks_summed_equal_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), store]) for rank in range(2)]
    assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
