"""Building, moving and storing `Edges`."""

import copy
import pickle
import re
from pathlib import Path

import pytest
import torch

import sidelong
from sidelong import Edges
from support import assert_same_bits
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


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("count", "points", "hub"), [(0, 3, 0), (20_000, 1024, 5 * PIECE), (3000, 1500, 0), (9000, 4, 0)]
)
def test_both_devices_sort_alike(gpu, count, points, hub):
    edges = random_edges("cpu", count, points, points + 7, pads=0.1, hub=hub)
    on_gpu = Edges(edges.target.cuda(), edges.source.cuda(), points, points + 7)
    assert on_gpu._summary == edges._summary
    assert torch.equal(on_gpu._order.cpu(), edges._order)
    moved = edges.pin_memory().to("cuda", non_blocking=True)
    check("edge_attention", make_inputs(gpu, "edge_attention", moved))


def test_comes_from_data_loader_workers():
    index = torch.randint(-1, 9, (2, 9, 4))
    loader = torch.utils.data.DataLoader(index, batch_size=None, collate_fn=Edges.from_neighbors, num_workers=1)
    q = torch.randn(9, 2, 4)
    for edges, each in zip(loader, index, strict=True):
        assert torch.equal(sidelong.edge_dot(q, q, edges), sidelong.edge_dot(q, q, Edges.from_neighbors(each)))


def test_format_1_opens(each_device):
    """The file holds `Edges(arange(700) % 2, arange(700) % 5 - 1, 3, 4)`, which has pads and hubs."""
    stored = torch.load(Path(__file__).with_name("edges_format_1.pt"), each_device.device, weights_only=False)
    assert stored.source.tolist() == [i % 5 - 1 for i in range(700)]
    assert (stored.num_targets, stored.num_sources) == (3, 4)
    for edges in (stored, copy.deepcopy(stored), pickle.loads(pickle.dumps(stored))):
        check("edge_attention", make_inputs(each_device, "edge_attention", edges), ordinary=False)
    with pytest.raises(ValueError, match=r"stored format must be 1 .*got 2"):
        stored.__setstate__({"format": 2})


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
