"""Pickling, copying and loading `Edges`."""

import copy
import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

import sidelong
from sidelong import Edges
from support.edges import check, make_inputs, random_edges

# Both hold `Edges(arange(700) % 2, arange(700) % 5 - 1, 3, 4)`, which has pads and hubs.
FILES = {number: Path(__file__).with_name(f"edges_format_{number}.pt") for number in (1, 2)}
SOURCES = [i % 5 - 1 for i in range(700)]


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def load(data, **options):
    return torch.load(io.BytesIO(data), weights_only=False, **options)


def assert_same(edges, original):
    assert repr(edges) == repr(original)
    assert torch.equal(edges.target, original.target)
    assert torch.equal(edges.source, original.source)


@pytest.mark.parametrize("number", FILES)
def test_stored_file_opens(each_device, number):
    edges = load(FILES[number].read_bytes(), map_location=each_device.device)
    assert edges.source.tolist() == SOURCES
    assert (edges.num_targets, edges.num_sources, edges.device.type) == (3, 4, each_device.device)
    check("edge_attention", make_inputs(each_device, "edge_attention", edges), ordinary=False)


def test_later_format_is_refused():
    with pytest.raises(ValueError, match=r"stored format must be 1 or 2 .*got 3"):
        object.__new__(Edges).__setstate__({"format": 3})


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda edges: pickle.loads(pickle.dumps(edges)),
    "torch.save": lambda edges: load(saved(edges)),
    "older container": lambda edges: load(saved(edges, _use_new_zipfile_serialization=False)),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("shape", [(0, 3), (9, 0), (9, 5)])
def test_round_trip(each_device, how, shape):
    edges = Edges.from_neighbors(torch.randint(-1, 9, shape, device=each_device.device))
    assert_same(COPIES[how](edges), edges)


@pytest.mark.parametrize("how", COPIES)
def test_copy_made_in_inference_mode_can_train(each_device, how):
    edges = random_edges(each_device.device, 50, 9, 9)
    with torch.inference_mode():
        edges = COPIES[how](edges)
    check("edge_sum", make_inputs(each_device, "edge_sum", edges))


@pytest.mark.parametrize("number", FILES)
def test_flipped_bit_is_refused_or_harmless(number):
    """Every seventh byte of the tensor is tried. Format 1's tasks are not read, so a flip there is harmless."""
    data = FILES[number].read_bytes()
    original = load(data)
    with zipfile.ZipFile(FILES[number]) as archive:
        tensor = next(archive.read(name) for name in archive.namelist() if name.endswith("data/0"))
    places = range(data.index(tensor), data.index(tensor) + len(tensor), 7)
    refused = 0
    for place in places:
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 8
        try:
            edges = load(damaged)
        except ValueError:
            refused += 1
        else:
            assert_same(edges, original)
    assert refused == len(places) if number == 2 else refused > 0.95 * len(places)


@pytest.mark.parametrize("damage", [{"counts": (3, 5)}, {"counts": None}, {"indices": torch.zeros(3)}, {"checksum": 0}])
def test_damaged_sizes_are_refused(damage):
    state = load(FILES[2].read_bytes()).__getstate__()
    with pytest.raises(ValueError, match="stored data must be intact"):
        object.__new__(Edges).__setstate__(state | damage)


def test_data_loader_workers_hand_over_the_sorted_order(monkeypatch):
    index = torch.randint(-1, 9, (2, 9, 4))
    monkeypatch.delattr(Edges, "__setstate__")  # which would sort again
    loader = torch.utils.data.DataLoader(index, batch_size=None, collate_fn=Edges.from_neighbors, num_workers=1)
    with torch.inference_mode():
        loaded = list(loader)
    q = torch.randn(9, 2, 4, requires_grad=True)
    for edges, each in zip(loaded, index, strict=True):
        assert torch.equal(sidelong.edge_dot(q, q, edges), sidelong.edge_dot(q, q, Edges.from_neighbors(each)))
