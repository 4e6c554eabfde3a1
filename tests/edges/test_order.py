"""Building and moving `Edges`."""

import multiprocessing
import re

import pytest
import torch

import sidelong
from sidelong import Edges
from support import assert_same_bits, cpu_threads
from support.edges import OPERATIONS, PIECE, check, make_inputs, random_edges, run


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_constructor_keeps_the_callers_order(each_device, dtype):
    index = torch.tensor([[2, 0, -1], [1, 1, 2]], dtype=dtype, device=each_device.device)
    target = torch.tensor([[0, 0, -1], [1, 1, 1]], device=each_device.device)
    pairs = torch.stack([index.flatten(), target.flatten().to(dtype)], 1)
    for edges in (Edges.from_neighbors(index), Edges(target, index, 2, 3), Edges.from_edge_index(pairs.T)):
        assert edges.target.flatten().tolist() == target.flatten().tolist()
        assert edges.source.flatten().tolist() == index.flatten().tolist()
    assert Edges.from_neighbors(index.T.contiguous().T).source.tolist() == index.tolist()


@pytest.mark.parametrize(("targets", "sources"), [(3, 3), (2, 4), (5, 3)])
def test_self_loops_are_replaced(each_device, targets, sources):
    target, source = torch.tensor([[[0, 1, 1], [-1, 0, 1]], [[2, 1, 0], [-1, 0, -1]]], device=each_device.device)
    loops = list(range(min(targets, sources)))
    for ends in ((target, source), (target.flatten(), source.flatten())):
        edges = Edges(*ends, targets, sources, self_loops=True)
        assert edges.target.tolist() == [0, -1, 1, -1, -1, -1, *loops]
        assert edges.source.tolist() == [2, -1, 0, -1, -1, -1, *loops]
        assert torch.equal(edges._order, Edges(edges.target, edges.source, targets, sources)._order)
    assert Edges(target[:, :0], source[:, :0], targets, sources, self_loops=True).source.tolist() == loops
    with pytest.raises(ValueError, match="num_sources must be given with self_loops"):
        Edges(target, source, targets, self_loops=True)


def test_later_changes_to_the_indices_do_not_reach_it(each_device):
    index = torch.randint(9, (9, 4), device=each_device.device)
    inputs = make_inputs(each_device, "edge_attention", Edges.from_neighbors(index, 9))
    before, _ = run("edge_attention", inputs)
    index.fill_(10**6)
    inputs["edges"].source.fill_(10**6)
    assert_same_bits(before, run("edge_attention", inputs)[0])


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_without_counts_the_tensors_decide(each_device, operation):
    pairs = torch.randint(20, (2, 100), device=each_device.device)
    inputs = make_inputs(each_device, operation, Edges.from_edge_index(pairs, 30, 30))
    assert_same_bits(run(operation, inputs)[0], run(operation, inputs | {"edges": Edges.from_edge_index(pairs)})[0])


@pytest.mark.parametrize(
    ("count", "points", "hub"),
    [
        (0, 3, 0),
        pytest.param(20_000, 1024, 5 * PIECE, marks=pytest.mark.sanitize),
        (3000, 1500, 0),
        (9000, 4, 0),
        pytest.param(300_000, 270_000, 300, marks=pytest.mark.memcheck),
    ],
)
def test_both_devices_sort_alike(gpu, count, points, hub):
    edges = random_edges("cpu", count, points, points + 7, pads=0.1, hub=hub)
    on_gpu = Edges(edges.target.cuda(), edges.source.cuda(), points, points + 7)
    assert on_gpu._summary == edges._summary
    assert torch.equal(on_gpu._order.cpu(), edges._order)
    moved = edges.pin_memory().to("cuda", non_blocking=True)
    zero = ("out", "q", "k", "v") if count == 0 else ()  # with no edges, each is a sum of nothing
    check("edge_attention", make_inputs(gpu, "edge_attention", moved), may_vanish=zero)


def small_calls():
    edges, x = Edges.from_edge_index(torch.randint(5, (2, 10)), 5, 5), torch.randn(5, 2, 4, requires_grad=True)
    many = Edges(torch.arange(200), torch.arange(200))  # more tasks than one thread takes at a time
    outs = [
        sidelong.edge_attention(x, x, x, edges),
        sidelong.edge_softmax(x.new_ones(200, 1) * x.sum(), many),
        sidelong.pair_attention(x[None], x[None], x[None], x[:, :, :2]),
        sidelong.softmax(x),
        sidelong.residual_norm([x, x], weight=x[0, 0])[0],
    ]
    assert all(out.isfinite().all() for out in outs)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_small_work_ends_in_a_forked_child():
    """OpenMP's threads do not survive a fork, so a child that waits for them hangs."""
    with cpu_threads(2):
        torch.randn(10**6).exp()
        child = multiprocessing.get_context("fork").Process(target=small_calls)
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_built_in_inference_mode_serves_training(each_device):
    with torch.inference_mode():
        edges = random_edges("cpu", 50, 9, 9).to(each_device.device)
    check("edge_sum", make_inputs(each_device, "edge_sum", edges))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda x: Edges(x([0, 3, 4]), x([0, 0, 0]), 3, 1),
            "each target index must be -1 or from 0 to below num_targets = 3, got 3 at position 1",
        ),
        (lambda x: Edges(x([0, 0, 0]), x([0, -1, -2]), 1, 1), "num_sources = 1, got -2 at position 2"),
        (
            lambda x: Edges(x([-1]), x([2**32]), 1, 1),
            "each source index must be -1 or from 0 to below num_sources = 1, got 4294967296",
        ),
        (lambda x: Edges.from_neighbors(x([[0, 1], [5, 0]]), 5), "got 5 at [1, 0]"),
        (lambda x: Edges.from_edge_index(x([[0, -7], [0, 0]])), "got -7 at position 1"),
        (lambda x: Edges(x([0]), x([0, 0])), "source must have shape as target's = [1], got [2]"),
        (lambda x: Edges(x(0), x(0)), "target must have 1 or 2 axes, got []"),
        (
            lambda x: Edges(x([0.0]), x([0])),
            "target must be a dense int32 or int64 tensor, got torch.strided torch.float32",
        ),
        (lambda x: Edges([0], x([0])), "target must be a tensor, got list"),
        (lambda x: Edges(x([0]), x([0]), -1, 1), "num_targets must be from 0 to 2000000000, got -1"),
        (lambda x: Edges(x([0]), x([0]), 1, 1.0), "num_sources must be an integer or None, got float"),
        (lambda x: Edges.from_neighbors(x([0])), "index must have shape [targets, k], got [1]"),
        (lambda x: Edges.from_edge_index(x([[0, 0]] * 3)), "edge_index must have shape [2, edges], got [3, 2]"),
    ],
)
def test_bad_indices(each_device, build, message):
    with pytest.raises((ValueError, TypeError), match="^Edges: .*" + re.escape(message)):
        build(lambda values: torch.tensor(values, device=each_device.device))
