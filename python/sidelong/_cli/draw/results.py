"""Reads benchmarks' JSON files, of any operation."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sidelong._cli.bench.contest import Result
from sidelong._cli.bench.report import FORMAT

TITLES = {
    "anemoi": "Anemoi",
    "before": "Before",
    "bionemo": "BioNeMo",
    "cdist": "`torch.cdist`",
    "compile": "`torch.compile`",
    "cudnn": "cuDNN",
    "cudnn-deterministic": "cuDNN, deterministic",
    "cuequivariance": "cuEquivariance",
    "deepspeed": "DeepSpeed",
    "eager": "Eager",
    "flex": "FlexAttention",
    "liger": "Liger",
    "miniworld": "miniworld-engine",
    "openfold3": "OpenFold3",
    "protenix": "Protenix",
    "pyg": "PyG",
    "quack": "QuACK",
    "scipy": "SciPy",
    "sdpa": "SDPA",
    "shipped": "As it ships",
    "turbopairformer": "TurboPairFormer",
    "unfused": "sidelong, then a gate",
}


class PageError(Exception):
    pass


@dataclass(frozen=True)
class Results:
    files: list[Result]
    cases: list[Result]
    contenders: list[str]  # sidelong first


def title_of(contender: str) -> str:
    return TITLES.get(contender, contender)


def label_of(case: Result) -> str:
    return f"{case['name']}, {case['dtype']}" if "dtype" in case else str(case["name"])


def result_of(case: Result, contender: str, which: str) -> Result:
    """Empty if the contender was not in the run, could not run, or failed the check."""
    result: Result = case["contenders"].get(contender, {}).get(which, {})
    return {} if "skipped" in result else result


def ms_of(result: Result) -> float:
    """Some cases have only the eager call's time. NaN if there is none."""
    return float(result["ms"] if "ms" in result else result.get("call_ms", math.nan))


def load(paths: Sequence[Path], shapes: list[str] | None, peers: list[str] | None) -> Results:
    """By default, every shape, and every peer that has a result. Cases get a `dtype` if the files' differ."""
    files = [_read(path) for path in paths]
    is_mixed = len({file["dtype"] for file in files}) > 1
    cases = [case | ({"dtype": file["dtype"]} if is_mixed else {}) for file in files for case in file["cases"]]
    if shapes is not None:
        _check_names("--shapes", shapes, [case["name"] for case in cases])
        cases = [case for name in shapes for case in cases if case["name"] == name]
    entered = list(dict.fromkeys(name for case in cases for name in case["contenders"] if name != "sidelong"))
    if peers is None:
        peers = [name for name in entered if any(result_of(case, name, "forward") for case in cases)]
    _check_names("--peers", peers, entered)
    return Results(files, cases, ["sidelong", *peers])


def _read(path: Path) -> Result:
    try:
        file = json.loads(path.read_bytes())
    except ValueError as error:
        raise PageError(f"{path} must be JSON, got: {error}") from None
    found = file.get("format") if isinstance(file, dict) else None
    if found not in range(1, FORMAT + 1) or not file.get("cases"):
        raise PageError(f"{path} must be from `sidelong bench --json`, in a format up to {FORMAT}, got format {found}")
    return file


def _check_names(flag: str, wanted: list[str], present: list[str]) -> None:
    for name in wanted:
        if name not in present:
            raise PageError(f"{flag} must be among {', '.join(present)}, got {name}")
