"""`sidelong info`."""

import argparse
import platform

import torch

import sidelong
from sidelong._library import ops


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def describe_build() -> dict[str, str]:
    return {
        "build": ops._build_description(),
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"


def run(_: argparse.Namespace) -> None:
    for name, value in describe_build().items():
        print(f"{name:8}{value}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        kernels = ", ".join(sidelong.available_kernels(device)) or "none"
        print(f"{device!s:8}{describe_device(device)}; kernels: {kernels}")
    if not gpus:
        print(f"{'cuda':8}PyTorch finds no GPU")
