from itertools import permutations

import pytest
import torch

import sidelong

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
