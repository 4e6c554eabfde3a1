"""`sidelong run MODEL ...`: starts the model's own command through `worker.py`, and then says what ran."""

import argparse
import fcntl
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import sidelong
from sidelong._cli.info import describe_device

HELP = "run a protein model's own command on sidelong"
COMMANDS = {"boltz": "boltz", "openfold3": "run_openfold", "protenix": "protenix"}  # each model's console script
MODEL_VARIABLE, FOLDER_VARIABLE = "SIDELONG_RUN_MODEL", "SIDELONG_RUN_FOLDER"
STRAGGLERS_SECONDS = 10  # how long workers may take to end after the command has

# The terminal sends an interrupt to the command itself. These come from schedulers, to this process alone.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("sidelong run", description=f"{HELP.capitalize()}.")
    parser.add_argument("model", choices=COMMANDS)
    parser.add_argument("arguments", nargs="*", default=[], help="of the model's command, which gets them as they are")
    model = parser.parse_args(arguments[:1]).model
    if not entry_points(group="console_scripts", name=COMMANDS[model]):
        raise SystemExit(f"sidelong run: {model} must be installed for {sys.executable}, and is not")
    # In a process of its own, so that this one takes no memory on a GPU.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        unfit = pool.submit(unfit_gpus).result()
    if unfit:
        raise SystemExit(
            f"sidelong run: each GPU must have compute capability 8.0 or later, and kernels in this build of sidelong "
            f"(see `sidelong info`), got {'; '.join(unfit)}. Hide such a GPU with CUDA_VISIBLE_DEVICES, or run "
            f"`{COMMANDS[model]}` itself."
        )

    with TemporaryDirectory(prefix="sidelong-run-") as folder:
        code = _run_command(arguments[1:], os.environ | {MODEL_VARIABLE: model, FOLDER_VARIABLE: folder})
        print(_summary(Path(folder), was_killed=code < 0), file=sys.stderr)
    raise SystemExit(code if code >= 0 else 128 - code)


def unfit_gpus() -> list[str]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [f"{gpu}, {describe_device(gpu)}" for gpu in gpus if not sidelong.available_kernels(gpu)]


def _run_command(arguments: Sequence[str], environment: dict[str, str]) -> int:
    command = subprocess.Popen([sys.executable, "-m", "sidelong._cli.worker", *arguments], env=environment)
    before = {each: signal.signal(each, lambda number, _: command.send_signal(number)) for each in _PASSED_ON}
    before[signal.SIGINT] = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return command.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _summary(folder: Path, was_killed: bool) -> str:
    """Each process keeps its file locked while it lives, and writes its counts there as it ends."""
    calls: Counter[str] = Counter()
    deadline = time.monotonic() + STRAGGLERS_SECONDS
    for path in folder.iterdir():
        with path.open() as file:
            while _is_locked(file.fileno()) and time.monotonic() < deadline:
                time.sleep(0.05)
            calls.update(json.loads(file.read() or "{}"))
    if was_killed:
        return "sidelong: the command was killed, so what ran is not known."

    ours = [f"{number:>10,}  {path}" for path, number in sorted(calls.items()) if not path.startswith("model: ")]
    left = [
        f"{n:>10,}  {path.removeprefix('model: ')}" for path, n in sorted(calls.items()) if path.startswith("model: ")
    ]
    lines = ["sidelong ran:", *ours] if ours else ["sidelong ran no layer."]
    lines += ["Left to the model's own code:", *left] if left else []
    return "\n".join(lines)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
