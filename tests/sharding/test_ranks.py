"""DTensors on two ranks, which are processes on this machine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def torchrun(ranks, *arguments, **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment
    done = subprocess.run(
        [*launcher, *loopback, *arguments], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_two_ranks_give_one_ranks_results():
    printed = torchrun(
        2, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", HERE / "ranks.py", CUDA_VISIBLE_DEVICES=""
    )
    assert len(re.findall(r"\d+ passed", printed)) == 2


@pytest.mark.parametrize(
    ("ranks", "environment"), [(2, {"CUDA_VISIBLE_DEVICES": ""}), pytest.param(1, {}, marks=pytest.mark.gpu("sm90"))]
)
def test_example_learns(ranks, environment):
    printed = torchrun(ranks, HERE.parent.parent / "examples/triangle_by_rows.py", **environment)
    losses = [float(loss) for loss in re.findall(rf"loss (\S+), with {48 // ranks} of 48 rows", printed)]
    assert losses[-1] < 0.7 * losses[0]


def test_import_leaves_dtensor_and_the_compiler_unloaded():
    code = "import sys, sidelong; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"torch.distributed.tensor", "torch._dynamo", "transformers"}.isdisjoint(loaded)
