"""Flags that several commands have."""

import argparse
import os
import sys
from pathlib import Path

import torch

import sidelong


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text!r}")
    return int(text)


def check_writable(path: Path) -> None:
    """Raises the OSError that writing would, and leaves the file as it was. Permissions alone do not tell."""
    existed = path.exists()
    path.open("ab").close()
    if not existed:
        path.resolve().unlink()


def new_file(text: str) -> Path:
    """Checked before the run, so that a typing error does not cost its results."""
    path = Path(os.path.expanduser(text))
    try:
        check_writable(path)
    except OSError as error:
        expected = "a file that can be written, in a folder that exists"
        raise argparse.ArgumentTypeError(f"must be {expected}, got {text!r}: {error.strerror}") from None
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
