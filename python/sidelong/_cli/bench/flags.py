"""The flags that every benchmark has."""

import argparse
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

import sidelong
from sidelong._cli.bench.contest import WrongResultError
from sidelong._cli.options import add_device, choose_device, new_file, positive

LARGEST_SIZE = 2**31 - 1


def add_flags(
    parser: argparse.ArgumentParser,
    kinds: Iterable[str],
    peers: Iterable[str],
    repeats: int | None = None,
    variants: Iterable[str] = (),
    only_float32: bool = False,
    default_peers: Sequence[str] = (),
) -> None:
    """A shape is parsed into its kind and its size. Any variants stay on the kind, as `KIND+VARIANT`.

    An N in a variant stands for a number.
    """
    kinds, peers, variants = list(kinds), list(peers), list(variants)

    def shape(text: str) -> tuple[str, int | None]:
        plain, *added = text.split("+") if variants else [text]
        if not all(re.fullmatch("|".join(variants).replace("N", "[1-9][0-9]*"), each) for each in added):
            raise argparse.ArgumentTypeError(f"must have one of {', '.join(variants)} after each +, got {text!r}")
        match = re.fullmatch(r"(.+?)(?:-([1-9][0-9]*))?", plain)
        if match is None or match[1] not in kinds:
            raise argparse.ArgumentTypeError(f"must be KIND or KIND-SIZE, with one of {', '.join(kinds)}, got {text!r}")
        if any(int(number) > LARGEST_SIZE for number in re.findall("[0-9]+", text)):
            raise argparse.ArgumentTypeError(f"must have sizes of at most {LARGEST_SIZE:,}, got {text!r}")
        return "+".join([match[1], *added]), None if match[2] is None else int(match[2])

    shapes_help = f"the kinds are {', '.join(kinds)} (default: each, at usual sizes)"
    if variants:
        shapes_help += f"; a shape may end in any of {', '.join(f'+{variant}' for variant in variants)}"
    parser.add_argument("--shapes", nargs="+", type=shape, metavar="KIND[-SIZE]", help=shapes_help)
    peers_help = f"any of {', '.join(peers)} (default: {', '.join(default_peers) or 'all'})"
    default = list(default_peers or peers)
    parser.add_argument("--peers", nargs="*", choices=peers, default=default, metavar="PEER", help=peers_help)
    add_device(parser)
    if only_float32:
        parser.set_defaults(dtype="float32")
    else:
        dtype_help = "default: bfloat16 on a GPU, float32 on a CPU"
        parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help=dtype_help)
    parser.add_argument("--kernel", default="", help="force one of the kernels that `sidelong info` lists")
    repeats_help = f"timed calls (default: {repeats or '21 on a GPU, 5 on a CPU'})"
    parser.add_argument("--repeats", type=positive, default=repeats, help=repeats_help)
    parser.add_argument("--json", type=new_file, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--commit", help="the commit to record with them (default: that of an editable install's clone)"
    )


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    peers: list[str]
    repeats: int
    json: Path | None
    commit: str | None


@contextmanager
def settings_from(options: argparse.Namespace, family: str, probe: Callable[[torch.Tensor], str]) -> Iterator[Settings]:
    """Forces the kernel, if asked. `probe` names the kernel for a small tensor, so that a refusal comes at once.

    The run stops with a message if sidelong refuses a shape or fails the check.
    """
    device = choose_device(options.device, family)
    on_gpu = device.type == "cuda"
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    repeats = options.repeats or (21 if on_gpu else 5)
    try:
        with sidelong.force_kernel(options.kernel):
            probe(torch.empty(1, 1, 1, 8, dtype=dtype, device=device))
            yield Settings(device, dtype, options.peers, repeats, options.json, options.commit)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    except WrongResultError as error:
        raise SystemExit(f"sidelong was not timed, because {error}") from None
