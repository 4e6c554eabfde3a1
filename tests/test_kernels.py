from itertools import permutations

import pytest
import torch

import sidelong
from sidelong import _library

Q = torch.randn(2, 2, 50, 20, generator=torch.Generator().manual_seed(0))


def test_default_is_the_fastest_available():
    kernels = sidelong.available_kernels()
    assert sidelong.kernel_for(sidelong.pair_attention, Q, Q, Q) == kernels[0]
    assert kernels[-1] == "baseline"
    assert sidelong.available_kernels("meta") == []


def test_forced_kernel_is_reported(backend):
    q = Q.to(backend.device, backend.dtype)
    assert sidelong.kernel_for(sidelong.pair_attention, q, q, v=q, return_lse=True) == backend.kernel


@pytest.mark.skipif("avx2" not in sidelong.available_kernels(), reason="needs two CPU levels")
def test_forced_kernel_really_runs():
    """The baseline has no fused multiply-add, so it rounds differently."""
    with sidelong.force_kernel("baseline"):
        baseline = sidelong.pair_attention(Q, Q, Q)
    assert not torch.equal(baseline, sidelong.pair_attention(Q, Q, Q))


@pytest.mark.parametrize("name", ["sm90", "fastest"])
def test_kernel_that_cannot_run_is_an_error(name):
    with (
        pytest.raises(ValueError, match=f"forced kernel must be one .*baseline.*got {name}"),
        sidelong.force_kernel(name),
    ):
        sidelong.pair_attention(Q, Q, Q)
    assert sidelong.kernel_for(sidelong.pair_attention, Q, Q, Q) == sidelong.available_kernels()[0]


def test_kernel_for_needs_an_operation():
    with pytest.raises(ValueError, match="operation must be one such as"):
        sidelong.kernel_for(torch.softmax, Q)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_blocks_that_close_in_any_order(order):
    """As those of threads and generators do. The newest open block holds."""
    names = ["first", "second", "third"]
    blocks = [sidelong.force_kernel(name) for name in names]
    for block in blocks:
        block.__enter__()
    for closed, i in enumerate(order):
        with pytest.raises(ValueError, match=f"got {names[max(order[closed:])]}"):
            sidelong.softmax(Q)
        blocks[i].__exit__(None, None, None)
    assert sidelong.kernel_for(sidelong.softmax, Q) == sidelong.available_kernels()[0]


def test_record_names_the_kernels_of_both_passes(each_device):
    x = each_device.randn(4, 64).requires_grad_()
    with sidelong.record_kernels() as both:
        out = sidelong.softmax(x)
        with sidelong.record_kernels() as backward:
            out.backward(torch.ones_like(out))
    sidelong.softmax(x)
    assert [name.split("<")[0] for name in both] == ["softmax_forward", "softmax_backward"]
    assert backward == both[1:]


@pytest.mark.parametrize(("capability", "family"), [(80, "sm80"), (90, "sm90"), (100, "sm80")])
def test_record_for_another_gpu_leaves_the_results_alone(capability, family):
    q = Q.bfloat16()
    with sidelong.record_kernels(as_if=capability) as kernels:
        out = sidelong.pair_attention(q, q, q)
    assert f"pair_{family}_forward<bfloat16, 32" in " ".join(kernels)
    assert torch.equal(out, sidelong.pair_attention(q, q, q))


@pytest.mark.parametrize("as_if", [75, 9.0, "sm90"])
def test_record_needs_a_compute_capability(as_if):
    with pytest.raises(ValueError, match="as_if must be a compute capability"), sidelong.record_kernels(as_if):
        pass


def test_other_failure_after_a_refusal_stays_a_runtime_error():
    with pytest.raises(ValueError, match="forced kernel"), sidelong.force_kernel("none"):
        sidelong.softmax(Q)
    with pytest.raises(RuntimeError, match="missing value"):
        _library.call(_library.ops._softmax_kernel)
