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

    numpy.save(path, array[0])
    for bad in (path, tmp_path / "missing.npy"):
        with pytest.raises(SystemExit):
            example.main([str(bad)])
        assert "path must" in capsys.readouterr().err
