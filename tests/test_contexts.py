"""Calls under a green context, which has a few of the GPU's multiprocessors and must stay current."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch, sidelong
from torch.cuda.green_contexts import GreenContext

def work():
    leaves = [each.detach().requires_grad_() for each in (x, q)]
    outs = [
        sidelong.softmax(leaves[0]) * x.shape[1],
        sidelong.residual_norm([leaves[0][:, :16000]], weight=x[0, :16000])[0],
        sidelong.pair_attention(*[leaves[1].bfloat16()] * 3).float(),
    ]
    return [*outs, *torch.autograd.grad(sum(out.square().sum() for out in outs), leaves)]

torch.manual_seed(0)
x, q = torch.randn(4, 131072, device="cuda"), torch.randn(40, 4, 200, 32, device="cuda")
expected = work()
torch.cuda.synchronize()
context = GreenContext.create(num_sms={multiprocessors}, device_id=0)
context.set_context()
with torch.autograd.set_multithreading_enabled(False):
    results = work()
torch.cuda.synchronize()
context.pop_context()
torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-3)
"""


@pytest.mark.gpu("sm90")
@pytest.mark.parametrize("multiprocessors", [8, 16])
def test_green_context(multiprocessors):
    """In a process of its own, as a context that is left current would spoil every later test."""
    script = SCRIPT.format(multiprocessors=multiprocessors)
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
