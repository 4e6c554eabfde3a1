"""The examples train, and stop by themselves if they differ from their gather-and-sum forms."""

from importlib import import_module
from pathlib import Path

import numpy
import pytest
import torch


@pytest.fixture
def example(request, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return import_module(request.param)


each_example = pytest.mark.parametrize("example", ["point_transformer", "graph_transformer"], indirect=True)


@each_example
def test_trains_on_a_generated_input(each_device, example):
    for history in example.main(["--steps", "30", "--device", each_device.device]):
        assert history[-1] < 0.75 * history[0]


@pytest.mark.parametrize("example", ["point_transformer"], indirect=True)
def test_layers_equal_their_gather_and_sum_forms(each_device, example):
    near = example.find_neighborhoods(example.make_cloud(200), each_device.device)
    assert not near.present.all()
    x = torch.randn(len(near.index), example.WIDTH, device=each_device.device)
    for layer in (example.VectorAttention(), example.GroupedVectorAttention()):
        layer.to(each_device.device)
        torch.testing.assert_close(layer(x, near, True), layer(x, near, False))


@each_example
def test_reads_a_file(example, tmp_path, capsys):
    generator = numpy.random.default_rng(0)
    is_cloud = example.__name__ == "point_transformer"
    array = generator.random((11, 6)).astype(">f4") if is_cloud else generator.integers(11, size=(90, 2), dtype="u2").T
    path = tmp_path / "input.npy"
    numpy.save(path, array)
    example.main([str(path), "--steps", "2", "--device", "cpu"])
    assert ("11 points" if is_cloud else "11 nodes") in capsys.readouterr().out


def train(example, array, tmp_path):
    numpy.save(tmp_path / "input.npy", array)
    return example.main([str(tmp_path / "input.npy"), "--steps", "2", "--device", "cpu"])


@pytest.mark.parametrize("example", ["point_transformer"], indirect=True)
def test_scan_with_colours_and_missing_points(example, tmp_path, capsys):
    cloud = numpy.random.default_rng(0).random((30, 3))
    scan = numpy.insert(numpy.c_[cloud, numpy.arange(30)], [0, 7], numpy.nan, axis=0)
    assert train(example, scan, tmp_path) == train(example, cloud, tmp_path)
    assert "left out 2 of 32 points" in capsys.readouterr().err


@pytest.mark.parametrize("example", ["graph_transformer"], indirect=True)
def test_shallow_tree_with_a_row_for_each_edge(example, tmp_path):
    pairs = numpy.array([[1, 0], [2, 0], [3, 1], [4, 1], [5, 2]])
    assert train(example, pairs, tmp_path) == train(example, pairs.T, tmp_path)


@each_example
def test_bad_input_gets_a_message(example, tmp_path, capsys):
    numpy.save(tmp_path / "flat.npy", numpy.zeros(9))
    (tmp_path / "scan.xyz").write_text("0 0 0\n")
    for arguments, message in (
        ([tmp_path / "flat.npy"], "got float64 [9]"),
        ([tmp_path / "scan.xyz"], "it is in another format"),
        ([tmp_path / "missing.npy"], "No such file"),
        (["--device", "gpu"], "--device: must be one that sidelong has kernels for"),
    ):
        with pytest.raises(SystemExit):
            example.main(list(map(str, arguments)))
        assert message in capsys.readouterr().err


@each_example
def test_running_out_of_memory_gets_a_message(example, monkeypatch):
    monkeypatch.setattr(example, "fit", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match="Out of memory"):
        example.main(["--device", "cpu"])
