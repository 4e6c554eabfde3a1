"""Flags that several commands have."""

import argparse
import sys
from pathlib import Path

import torch

import sidelong


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def new_file(text: str) -> Path:
    """Checked before the run, so that a typing error does not cost its results."""
    path = Path(text).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, got {text!r}")
    return path


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if sidelong has kernels for it")


def choose_device(name: str | None) -> torch.device:
    if name != "cpu" and sidelong.available_kernels("cuda"):
        return torch.device("cuda")
    if name == "cuda":
        raise SystemExit("--device cuda needs a GPU that sidelong has kernels for, and `sidelong info` finds none")
    if name is None and torch.cuda.is_available():
        print(f"sidelong has no kernels for the {torch.cuda.get_device_name()}; using the CPU.", file=sys.stderr)
    return torch.device("cpu")
