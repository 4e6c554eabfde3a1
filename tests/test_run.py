"""`sidelong run`."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import sidelong
from sidelong.__main__ import main
from sidelong._cli import run
from support.boltz_cache import write_cache
from support.models import needs

# It stands in for Protenix's command, and runs one of Protenix's layers in each kind of worker.
COMMAND = """
import __main__, multiprocessing, os, subprocess, sys, time

def work(hooked=False):
    import torch
    from protenix.model.modules.primitives import Transition
    torch.set_num_threads(1)  # as a data loader does, since PyTorch's threads hang after a fork
    layer = Transition(8, 2)
    if hooked:
        layer.linear_no_bias.register_forward_hook(lambda *_: None)
    layer(torch.randn(3, 8))

def cli(prog_name):
    if sys.argv[1] == "wait":
        print("waiting", flush=True)
        time.sleep(60)
    work()
    if "LOCAL_RANK" in os.environ:
        return time.sleep(1)
    print(prog_name, sys.argv[1:])
    again = [sys.executable, "-m", __main__.__spec__.name, *sys.argv[1:]]  # as Lightning does
    late = subprocess.Popen(again, env=os.environ | {"LOCAL_RANK": "1"})
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=work)
        worker.start()
        worker.join()
    work(hooked=True)
    late.wait()
    sys.exit(3)
"""


def start(arguments, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "LAYERNORM_TYPE"}
    command = [sys.executable, "-m", "sidelong", "run", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=inherited | environment, **pipes)


@pytest.fixture
def start_stand_in(tmp_path):
    record = tmp_path / "site" / "protenix-2.0.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: protenix\nVersion: 2.0.0\n")
    (record / "entry_points.txt").write_text("[console_scripts]\nprotenix = stand_in:cli\n")
    (record.parent / "stand_in.py").write_text(COMMAND)
    path = os.pathsep.join([str(record.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    return lambda *arguments: start(["protenix", *arguments], tmp_path, PYTHONPATH=path)


def counts(report):
    return {path: int(n.replace(",", "")) for n, path in re.findall(r"^ +([\d,]+)  (.+)$", report, re.MULTILINE)}


@needs("protenix")
def test_passes_on_arguments_and_the_exit_code_and_counts_every_worker(start_stand_in):
    process = start_stand_in("pred", "--help", "-i", "a b.json", "--")
    out, err = process.communicate()
    assert process.returncode == 3, err
    assert "protenix ['pred', '--help', '-i', 'a b.json', '--']" in out
    assert counts(err.partition("sidelong ran:")[2]) == {"transition": 4, "Transition, since a sublayer has hooks": 1}


@needs("protenix")
def test_passes_on_a_schedulers_signal(start_stand_in):
    process = start_stand_in("wait")
    assert any(line == "waiting\n" for line in process.stdout)
    process.terminate()
    assert "the command was killed" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM


@needs("boltz")
def test_boltz_predicts_a_folder_on_two_workers(tmp_path):
    write_cache(tmp_path / "cache")
    (tmp_path / "inputs").mkdir()
    for name, sequence in {"a": "MKTA", "b": "GSHWY"}.items():
        chains = f"[protein: {{id: A, sequence: {sequence}, msa: empty}}, ligand: {{id: B, smiles: CCO}}]"
        (tmp_path / "inputs" / f"{name}.yaml").write_text(f"sequences: {chains}\n")
    options = "--cache cache --accelerator cpu --devices 2 --num_workers 0 --recycling_steps 0 --sampling_steps 5"
    process = start(
        ["boltz", "predict", "inputs", *options.split()],
        tmp_path,
        CUDA_VISIBLE_DEVICES="",
        TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1",
    )
    _, err = process.communicate()
    assert process.returncode == 0, err
    assert sorted(path.name for path in tmp_path.rglob("*.cif")) == ["a_model_0.cif", "b_model_0.cif"]
    ran = counts(err.partition("sidelong ran:")[2])
    assert ran["triangle_multiplication"] >= 2 * 2 * (64 + 4 + 1)
    assert ran["diffusion step, replayed"] == 2 * 3
    assert "Left to" not in err


def test_refuses_at_once(monkeypatch, capsys):
    with pytest.raises(SystemExit):
        main(["run", "alphafold"])
    assert re.search("invalid choice: 'alphafold' .*boltz", capsys.readouterr().err)

    monkeypatch.setattr(run, "entry_points", lambda **_: [])
    with pytest.raises(SystemExit, match="boltz must be installed for"):
        main(["run", "boltz", "predict"])

    monkeypatch.setattr(run, "entry_points", lambda **_: ["boltz"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(sidelong, "available_kernels", lambda _: [])
    with pytest.raises(SystemExit, match=r"8\.0 or later.* got cuda:0, Tesla V100, compute capability 7\.0\. Hide"):
        main(["run", "boltz", "predict"])
