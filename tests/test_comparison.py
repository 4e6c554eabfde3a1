"""The comparison that the other tests rely on accepts right results, and refuses wrong ones."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from support import Backend, assert_accurate, edges, pair_attention, residual, softmax

each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def pair_case(backend, deviation):
    inputs = pair_attention.make_inputs(backend, batch=(4,), rows=2, queries=30, keys=100, mask="float", gate=True)
    return partial(pair_attention.check, inputs | {"q": inputs["q"] * deviation})


def softmax_case(backend, deviation):
    inputs = {"x": backend.randn(1000, 100) * deviation, "mask": backend.randn(1000, 100), "scale": 0.7}
    return partial(softmax.check, inputs)


def residual_case(backend, deviation):
    inputs = residual.make_inputs(backend, 8, 300, norm="layer")
    return partial(residual.check, inputs | {"t0": inputs["t0"] * deviation})


def edges_case(backend, deviation):
    inputs = edges.make_inputs(backend, "edge_attention", edges.random_edges("cpu", 5000, 500, 500))
    return partial(edges.check, "edge_attention", inputs | {"q": inputs["q"] * deviation})


@each_type
@pytest.mark.parametrize("deviation", [1, 100])
@pytest.mark.parametrize("case", [pair_case, softmax_case, residual_case, edges_case])
def test_each_result_is_refused_when_halved_or_zero(case, deviation, dtype, monkeypatch):
    def also_spoiled(name, ours, *others):
        assert_accurate(name, ours, *others)
        for factor in (0.5, 0):
            with pytest.raises(AssertionError, match=f"{name}: .* error"):
                assert_accurate(name, ours * factor, *others)
        seen.append(name)

    seen = []
    monkeypatch.setattr("support.assert_accurate", also_spoiled)
    torch.manual_seed(0)
    results = case(Backend("cpu", "", dtype), deviation)(ordinary=deviation == 1)
    assert seen == list(results)


@pytest.mark.parametrize("may_vanish", [False, True])
@pytest.mark.parametrize("ordinary", [False, True])
def test_comparison_fails_where_plain_is_itself_wrong(ordinary, may_vanish):
    exact = torch.linspace(-1, 1, 1000, dtype=torch.float64)
    right = exact.bfloat16()
    with pytest.raises(AssertionError, match=r"zeros would pass.*Plain PyTorch is itself wrong"):
        assert_accurate("out", right, -right, exact, exact.abs(), torch.bfloat16, ordinary, may_vanish)


@each_type
def test_result_that_cancels_must_be_named_and_is_still_checked(dtype):
    """With one key the weight is 1, whatever the score."""
    torch.manual_seed(0)
    inputs = pair_attention.make_inputs(Backend("cpu", "", dtype), keys=1, mask=None)
    grads = pair_attention.random_grads(inputs)
    with pytest.raises(AssertionError, match=r"q: zeros would pass.*name it in may_vanish"):
        pair_attention.check(inputs, grads, ["q"])
    results = pair_attention.check(inputs, grads, ["q"], may_vanish=["q"])
    with pytest.raises(AssertionError, match="q: largest error"):
        pair_attention.compare(results | {"q": results["q"] + 1}, inputs, grads, may_vanish=["q"])


def test_missing_gpu_is_a_failure_on_request(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "pytest", "--require-gpu", "--collect-only", __file__]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--require-gpu: there is no GPU" in finished.stderr
