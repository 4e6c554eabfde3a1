"""The `sidelong` command, run as a user runs it."""

import json
import re

import numpy
import pytest
import torch

import sidelong
from sidelong.__main__ import main
from sidelong._cli.bench import pair_peers, residual, softmax
from sidelong._cli.bench.contest import WrongResultError
from sidelong._cli.measure import peak_bytes


def test_info(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert f"sidelong {sidelong.__version__}" in printed
    assert ", ".join(sidelong.available_kernels()) in printed


def test_demo_learns_as_pytorch_does(capsys, tmp_path):
    picture = tmp_path / "[bold] maps.png"
    main(["demo", "--device", "cpu", "--steps", "60", "--picture", str(picture)])
    printed = capsys.readouterr().out
    losses = [(float(a), float(b)) for a, b in re.findall(r"loss, steps \d+ to \d+ +(\S+) Å +(\S+) Å", printed)]
    assert len(losses) == 4
    assert all(last < 0.8 * first for first, last in zip(losses[0], losses[-1], strict=True))
    assert all(ours == pytest.approx(theirs, rel=0.02) for ours, theirs in losses[:2])  # later, rounding parts them
    assert re.search(f"attention kernel +{sidelong.available_kernels()[0]}", printed)
    assert "7DDO" in printed
    assert "[bold]" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")


def bench(tmp_path, backend, *flags, operation="pair-attention"):
    path = tmp_path / "results.json"
    main(
        [
            "bench",
            operation,
            "--device",
            backend.device,
            "--kernel",
            backend.kernel,
            "--repeats",
            "1",
            "--json",
            str(path),
            *flags,
        ]
    )
    return json.loads(path.read_text())


def test_bench_checks_and_times_each_contender(each_device, tmp_path):
    results = bench(tmp_path, each_device, "--shapes", "triangle-24", "msa-column-8", "--peers", "sdpa", "eager")
    assert results["format"] == 1
    assert [case["name"] for case in results["cases"]] == ["triangle-24", "msa-column-8"]
    for case in results["cases"]:
        assert case["kernel"] == each_device.kernel
        assert list(case["contenders"]) == ["sidelong", "sdpa", "eager"]
        for passes in case["contenders"].values():
            assert passes["both"]["peak_bytes"] >= 4 * case["q_bytes"]
            assert passes["forward"]["over_floor"] == passes["forward"]["ms"] / case["floor_ms"]["forward"]


def test_bench_does_not_time_what_is_wrong_or_missing(each_device, tmp_path, monkeypatch, capsys):
    def forgets_the_mask(_):
        return pair_peers.Contender(sidelong.pair_attention)

    monkeypatch.setitem(pair_peers.CONTENDERS, "eager", forgets_the_mask)
    monkeypatch.setitem(pair_peers.CONTENDERS, "trifast", lambda _: __import__("no_such_peer"))
    results = bench(tmp_path, each_device, "--shapes", "triangle-24", "--peers", "eager", "trifast")
    contenders = results["cases"][0]["contenders"]
    assert "relative error" in contenders["eager"]["both"]["skipped"]
    assert "no_such_peer is not installed" in capsys.readouterr().out

    monkeypatch.setitem(pair_peers.CONTENDERS, "sidelong", forgets_the_mask)
    with pytest.raises(WrongResultError):
        bench(tmp_path, each_device, "--shapes", "triangle-24", "--peers")


@pytest.mark.parametrize(
    ("module", "shapes"),
    [(softmax, "causal-33 padding-16 unmasked-100"), (residual, "add-64 layer-norm-64 rms-norm-64 token-64")],
)
def test_streaming_benches(each_device, tmp_path, monkeypatch, module, shapes):
    monkeypatch.setitem(module.ELEMENTS, each_device.device, 1 << 14)
    operation = module.__name__.rpartition(".")[2]
    results = bench(tmp_path, each_device, "--shapes", *shapes.split(), "--peers", "eager", operation=operation)
    assert [case["name"] for case in results["cases"]] == shapes.split()
    for case in results["cases"]:
        assert all(result["error"] < 0.01 for passes in case["contenders"].values() for result in passes.values())


@pytest.mark.parametrize("work", ["attention", "pointops"])
def test_edge_bench_reads_files_and_generates_graphs(each_device, tmp_path, work):
    generator = numpy.random.default_rng(0)
    files = {
        "cloud": generator.random((40, 3)).astype(">f4"),
        "graph": generator.integers(9, size=(50, 2), dtype="u1").T,
    }
    for name, array in files.items():
        numpy.save(tmp_path / name, array)
    flags = ["--inputs", *(str(tmp_path / f"{name}.npy") for name in files), "--shapes", "power-law-2000"]
    flags += ["--work", work, "--dtype", "float32", "--peers", "pyg", "eager"]
    cases = bench(tmp_path, each_device, *flags, operation="edges")["cases"]
    assert [case["edges"] for case in cases] == [640, 50, 2000]
    assert cases[2]["largest_degree"] > 500
    for case in cases:
        assert case["sort_ms"] > 0
        assert all(result["error"] < 1e-5 for passes in case["contenders"].values() for result in passes.values())


def test_peak_memory_counts_what_is_held_at_once(each_device):
    def work():
        for _ in range(3):
            torch.empty(1 << 20, device=each_device.device)

    assert peak_bytes(work, torch.device(each_device.device)) == 4 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo --steps 0", "--steps: must be a positive whole number, got '0'"),
        ("demo --picture no/such/folder.png", "--picture: must be a file in a folder that exists"),
        ("demo --picture maps.txt", "--picture: must end in .png"),
        ("bench pair-attention --shapes square-3", "--shapes: must be KIND or KIND-SIZE"),
        ("bench edges --inputs missing.npy", "--inputs: must be a .npy file of finite positions"),
        ("bench pair-attention --kernel turbo", "forced kernel must be one"),
    ],
)
def test_bad_flags(arguments, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments.split())
    assert message in capsys.readouterr().err + str(stopped.value)
