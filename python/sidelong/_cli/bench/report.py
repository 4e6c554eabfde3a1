"""Prints a benchmark's results and saves them."""

import json
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sidelong._cli.bench.contest import Result
from sidelong._cli.info import describe_build, describe_device

FORMAT = 1  # of the JSON; docs/performance.md lists its fields
PASSES = ("forward", "both")


class Report:
    def __init__(self, operation: str, device: torch.device, dtype: torch.dtype, path: Path | None) -> None:
        self.console = Console(highlight=False)
        self.on_gpu = device.type == "cuda"
        self.path = path
        self.header = {"format": FORMAT, "operation": operation, **describe_build()}
        self.header |= {"device": describe_device(device), "dtype": str(dtype).removeprefix("torch.")}
        self.cases: list[Result] = []
        timing = "CUDA-graph replay (the eager call in brackets)" if self.on_gpu else "the call"
        self.console.print(f"{operation}, {self.header['dtype']}, {self.header['device']}")
        self.console.print(f"Median ms of {timing}. 'both' is forward + backward.")

    def add(self, case: Result) -> None:
        """Saves after every case, so that a run that is cut short keeps what it had."""
        self.cases.append(case)
        if self.path is not None:
            self.path.write_text(json.dumps({**self.header, "cases": self.cases}, indent=1) + "\n")

        table = Table("", title=f"{case['name']}, kernel {case['kernel']}", box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("forward", "/floor", "both", "/floor", "peak MB"):
            table.add_column(heading, justify="right", no_wrap=True)
        table.add_row("floor", f"{case['floor_ms']['forward']:.3f}", "", f"{case['floor_ms']['both']:.3f}")
        reasons = []
        for name, passes in case["contenders"].items():
            skipped = {each: passes[each]["skipped"] for each in PASSES if "skipped" in passes[each]}
            if len(skipped) < len(PASSES):
                peak = "" if "both" in skipped else f"{passes['both']['peak_bytes'] / 1e6:,.0f}"
                table.add_row(name, *self._cells(passes["forward"]), *self._cells(passes["both"]), peak)
            reasons += [f"{name}, {each}: {reason}" for each, reason in skipped.items()][:1]
        self.console.print("", table)
        for reason in reasons:
            self.console.print(Text(f"  not run: {reason}"))

    def _cells(self, result: Result) -> tuple[str, str]:
        if "skipped" in result:
            return "-", ""
        eager = f" ({result['call_ms']:.3f})" if self.on_gpu else ""
        return f"{result['ms']:.3f}{eager}", f"{result['over_floor']:.1f}"
