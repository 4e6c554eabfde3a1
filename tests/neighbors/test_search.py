"""`nearest_neighbors` against all pairs, to the bit, and against SciPy."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

import sidelong
from sidelong import Edges, nearest_neighbors
from support import relay
from support.neighbors import CLOUDS, all_pairs


def check(*arguments, **options):
    index, distance = nearest_neighbors(*arguments, **options)
    expected = all_pairs(*arguments, **options)
    assert torch.equal(index, expected[0])
    torch.testing.assert_close(distance, expected[1], rtol=2e-7, atol=0)  # PyTorch's root may be a bit off
    return index, distance


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", CLOUDS)
def test_kinds_of_cloud(search_backend, kind, dtype):
    positions, queries = CLOUDS[kind](900).to(search_backend.device, dtype).split([700, 200])
    check(positions, 16)
    check(positions, 5, include_self=False)
    check(positions, 3, queries)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_clouds_in_any_order_some_smaller_than_k(search_backend, dtype):
    device = search_backend.device
    batch = torch.tensor([7, -3, 0, 10**9, 2]).repeat_interleave(torch.tensor([600, 3, 70, 1, 9]))
    batch = batch[torch.randperm(len(batch))].to(device, dtype)
    positions, queries = torch.rand(len(batch), 3, device=device), torch.rand(99, 3, device=device)
    index, _ = check(positions, 8, batch=batch)
    assert index[batch == -3].ge(0).sum(1).tolist() == [3, 3, 3]
    check(positions, 8, queries, batch=batch, query_batch=torch.randint(-3, 9, (99,), device=device))


@settings(max_examples=60)
@given(
    points=st.sampled_from([0, 1, 2, 7, 8, 9, 63, 64, 65, 512, 513, 1100]),
    queries=st.sampled_from([None, None, 0, 1, 40]),
    axes=st.integers(1, 3),
    k=st.sampled_from([1, 2, 16, 33, 100]),
    clouds=st.sampled_from([None, 1, 3, 50]),
    kind=st.sampled_from(sorted(CLOUDS)),
    radius=st.sampled_from([None, None, 0.0, 0.2, 1.0, float("inf")]),
    include_self=st.booleans(),
)
def test_any_search(search_backend, points, queries, axes, k, clouds, kind, radius, include_self):
    torch.manual_seed(0)
    total = points + (queries or 0)
    both = CLOUDS[kind](total)[:, :axes].to(search_backend.device, torch.float32)
    options = {"include_self": include_self} if queries is None else {"queries": both[points:]}
    if clouds is not None:
        batch = torch.randint(clouds, (total,), device=both.device)
        options |= {"batch": batch[:points]} | ({} if queries is None else {"query_batch": batch[points:]})
    check(both[:points], k, radius=radius, **options)


def test_equals_scipy_on_a_large_cloud(search_backend):
    positions = torch.randn(60_000, 3, dtype=torch.float64)
    index, distance = nearest_neighbors(positions.to(search_backend.device), 16)
    expected, _ = KDTree(positions.numpy()).query(positions.numpy(), 16)
    torch.testing.assert_close(distance.cpu(), torch.from_numpy(expected).float(), rtol=1e-6, atol=0)
    found = (positions[:, None] - positions[index.cpu()]).norm(dim=-1)
    torch.testing.assert_close(found, torch.from_numpy(expected), rtol=1e-6, atol=0)
    assert index.sort().values.diff().all()


def test_a_radius_includes_each_distance_that_it_equals(search_backend):
    positions = torch.rand(200, 3, device=search_backend.device)
    index, distance = nearest_neighbors(positions, 9)
    for row in range(20):
        within, _ = nearest_neighbors(positions, 9, radius=distance[row, 4].item())
        assert within[row].tolist() == index[row, :5].tolist() + [-1] * 4


def test_layouts_types_and_autocast(each_device):
    positions = torch.rand(300, 3, device=each_device.device).bfloat16()
    batch = torch.randint(3, (300,), device=each_device.device)
    expected = check(positions.float(), 6, batch=batch)
    strided_batch = batch.repeat_interleave(2)[::2]
    for same in (positions, relay(positions.float(), (1, 0)), relay(positions.float(), offset=1, pad=3, step=2)):
        with torch.autocast(each_device.device, torch.bfloat16):
            torch.testing.assert_close(nearest_neighbors(same, 6, batch=strided_batch), expected, rtol=0, atol=0)
    assert torch.equal(nearest_neighbors(positions, 6, positions.double())[0], check(positions.double(), 6)[0])


def test_distances_have_gradients(each_device):
    positions, queries = (torch.rand(n, 3, device=each_device.device, requires_grad=True) for n in (6, 30))
    index, distance = nearest_neighbors(positions, 8, queries)
    assert distance[:, 6:].isinf().all()
    expected = (queries[:, None] - positions[index[:, :6]]).norm(dim=-1)
    grads = (torch.autograd.grad(x.square().sum(), [positions, queries]) for x in (distance[:, :6], expected))
    torch.testing.assert_close(*grads)

    spoiled = torch.cat([queries.detach(), queries.new_full((1, 3), torch.nan)]).requires_grad_()
    _, distance = nearest_neighbors(spoiled, 4)  # each finds itself, at a distance of 0
    assert torch.autograd.grad(distance[:-1].sum(), spoiled)[0].isfinite().all()


def test_edges_from_positions(each_device):
    positions, queries = (torch.rand(n, 3, device=each_device.device) for n in (90, 20))
    edges = Edges.from_positions(positions, 7, queries, radius=0.25)
    assert (edges.num_targets, edges.num_sources, edges.shape) == (20, 90, (20, 7))
    assert torch.equal(edges.source, all_pairs(positions, 7, queries, radius=0.25)[0])
    assert (edges.source < 0).any()


def test_a_cuda_graph_takes_new_positions(gpu):
    positions, graph = torch.rand(900, 3, device="cuda"), torch.cuda.CUDAGraph()
    Edges.from_positions(positions, 8)
    with torch.cuda.graph(graph):
        edges = Edges.from_positions(positions, 8)
    positions.normal_()
    graph.replay()
    assert torch.equal(edges.source, all_pairs(positions, 8)[0])


def test_kernel_is_reported(search_backend):
    positions = torch.rand(5, 3, device=search_backend.device)
    assert sidelong.kernel_for(nearest_neighbors, positions, 2) == search_backend.kernel
    assert sidelong.kernel_for(sidelong.farthest_points, positions, 2) == search_backend.kernel


BATCH = torch.zeros(9, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": [[0.0, 0.0]]}, "positions must be a tensor, got list"),
        ({"positions": torch.rand(9, 4)}, "positions must have shape [points, 1 to 3], got [9, 4]"),
        ({"positions": torch.rand(2, 9, 3)}, "positions must have shape [points, 1 to 3], got [2, 9, 3]"),
        ({"positions": torch.ones(9, 3, dtype=torch.int64)}, "positions must be float32 or float64, got int64"),
        ({"k": 0}, "k must be from 1 to 1048576, got 0"),
        ({"k": 2**40}, "k must be from 1 to 1048576, got 1099511627776"),
        ({"k": 2.0}, "k must be an integer, got float"),
        ({"radius": -1.0}, "radius must be 0 or more, got -1"),
        ({"radius": float("nan")}, "radius must be 0 or more, got nan"),
        ({"queries": torch.rand(4, 2)}, "queries must have shape [queries, the positions' axes] = [4, 3], got [4, 2]"),
        ({"queries": torch.rand(4, 3, device="meta")}, "queries must be on cpu, got meta"),
        ({"queries": torch.rand(4, 3), "batch": BATCH}, "query_batch must be given if and only if batch is"),
        ({"queries": torch.rand(4, 3), "include_self": False}, "include_self must be true where there are queries"),
        ({"query_batch": BATCH}, "query_batch must be None where there are no queries"),
        ({"batch": BATCH[1:]}, "batch must have shape [points] = [9], got [8]"),
        ({"batch": BATCH.float()}, "batch must be int32 or int64, got float32"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(f"nearest_neighbors: {message}")):
        nearest_neighbors(**{"positions": torch.rand(9, 3), "k": 2} | change)
