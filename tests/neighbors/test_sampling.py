"""`farthest_points` against its definition, to the bit."""

import re

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sidelong import farthest_points
from support.neighbors import CLOUDS, farthest_one_by_one


def check(positions, counts, batch):
    found = farthest_points(positions, counts, batch=batch)
    assert torch.equal(found.cpu(), farthest_one_by_one(positions.cpu(), counts, batch.cpu()))
    return found


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", CLOUDS)
def test_kinds_of_cloud(search_backend, kind, dtype):
    positions = CLOUDS[kind](5000).to(search_backend.device, dtype)
    found = check(positions, [150], torch.zeros(5000, dtype=torch.int32, device=positions.device))
    assert torch.equal(farthest_points(positions, 150), found)


@pytest.mark.sanitize
def test_clouds_that_are_empty_run_out_or_get_nothing(search_backend):
    batch = torch.tensor([0, 2, 3, 4, 9]).repeat_interleave(torch.tensor([700, 3, 70, 9, 20]))
    batch = batch[torch.randperm(len(batch))].to(search_backend.device)
    found = check(torch.rand(len(batch), 3, device=batch.device), [40, 2, 5, 0, 9], batch)
    assert found.lt(0).nonzero().flatten().tolist() == [40, 41, 45, 46]


@settings(max_examples=40)
@given(
    points=st.sampled_from([0, 1, 8, 9, 64, 65, 513, 1100]),
    axes=st.integers(1, 3),
    counts=st.lists(st.sampled_from([0, 1, 2, 9, 30]), min_size=1, max_size=12),
    kind=st.sampled_from(sorted(CLOUDS)),
)
def test_any_sampling(search_backend, points, axes, counts, kind):
    torch.manual_seed(0)
    positions = CLOUDS[kind](points)[:, :axes].to(search_backend.device, torch.float32)
    check(positions, counts, torch.randint(len(counts), (points,), device=positions.device))


def test_forms_of_the_counts(each_device):
    positions = torch.rand(90, 3, device=each_device.device, requires_grad=True)
    batch = torch.arange(90, device=each_device.device) % 3
    expected = check(positions.detach(), [4, 4, 4], batch)
    for counts in (4, numpy.int64(4), torch.tensor(4), (4, 4, 4), batch.new_full((3,), 4), numpy.full(3, 4)):
        assert torch.equal(farthest_points(positions, counts, batch=batch), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.rand(9)}, "positions must have shape [points, 1 to 3], got [9]"),
        ({"counts": 0.5}, "counts must be an integer, got float"),
        ({"counts": -1}, "counts must have a number from 0 up for each cloud, got [-1]"),
        ({"counts": [2, 2]}, "counts must have a number from 0 up for each cloud, got [2, 2]"),
        ({"batch": torch.zeros(8, dtype=torch.int64)}, "batch must have shape [points] = [9], got [8]"),
        ({"batch": torch.zeros(9, dtype=torch.int64, device="meta"), "counts": [2]}, "batch must be on cpu, got meta"),
        ({"batch": torch.zeros(9)}, "batch must be int32 or int64, got float32"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"farthest_points: {message}")):
        farthest_points(**{"positions": torch.rand(9, 3), "counts": 2} | change)
