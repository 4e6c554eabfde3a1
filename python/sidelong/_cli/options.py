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


def choose_device(name: str | None, family: str) -> torch.device:
    """`family` is the GPU kernel family that the command needs."""
    if name != "cpu" and family in sidelong.available_kernels("cuda"):
        return torch.device("cuda")
    if name == "cuda":
        raise SystemExit(f"--device cuda needs a GPU that runs the {family} kernels, and `sidelong info` finds none")
    if name is None and torch.cuda.is_available():
        print(f"The {torch.cuda.get_device_name()} cannot run the {family} kernels; using the CPU.", file=sys.stderr)
    return torch.device("cpu")
