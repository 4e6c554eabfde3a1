"""DTensors on several ranks, which are processes on this machine."""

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


def run_on_ranks(ranks, tests):
    printed = torchrun(
        ranks, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", HERE / tests, CUDA_VISIBLE_DEVICES=""
    )
    assert len(re.findall(r"\d+ passed", printed)) == ranks
    return printed


def test_two_ranks_give_one_ranks_results():
    run_on_ranks(2, "ranks.py")


def test_pair_layers_by_rows_give_one_ranks_results_in_less_memory():
    def peaks(ranks):
        lines = re.findall(r"peaks (\S+) (\S+) (\S+) (\S+)", run_on_ranks(ranks, "layer_ranks.py"))
        assert len(lines) == ranks
        return [max(map(float, column)) for column in zip(*lines, strict=True)]

    (training_1, forward_1, training_2, forward_2), (_, _, training_4, forward_4) = peaks(2), peaks(4)
    assert training_2 < 0.75 * training_1
    assert training_4 < 0.6 * training_2
    assert forward_4 < forward_2 < forward_1  # at this size, a thread's own workspace is much of each


def test_block_example_learns():
    printed = torchrun(2, HERE.parent.parent / "examples/block_by_rows.py", CUDA_VISIBLE_DEVICES="")
    losses = [float(loss) for loss in re.findall(r"loss (\S+), with 19 of 37 rows", printed)]
    assert losses[-1] < 0.7 * losses[0]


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
