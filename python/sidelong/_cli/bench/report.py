"""Prints a benchmark's results and saves them."""

import json
import subprocess
from itertools import chain
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sidelong._cli.bench.contest import Result
from sidelong._cli.bench.flags import Settings
from sidelong._cli.info import describe_build, describe_device

FORMAT = 1  # of the JSON; docs/performance/benchmarks.md lists its fields


def source_commit() -> str | None:
    """The commit of the clone that this code runs from, with "-dirty" after it if the clone has changes."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(
            ["git", *arguments], cwd=Path(__file__).parent, text=True, stderr=subprocess.PIPE
        )

    try:
        git("ls-files", "--error-unmatch", Path(__file__).name)  # a wheel may be installed inside another repository
        return git("describe", "--always", "--dirty", "--exclude=*").strip()
    except (OSError, subprocess.CalledProcessError):
        return None


class Report:
    """Each pass's time, and its ratio to the floor."""

    headings: tuple[str, ...] = ("forward", "/floor", "both", "/floor", "peak MB")
    floor_name = "floor"
    replays = True  # whether a GPU's times are those of CUDA graphs
    legend = "'both' is forward + backward."

    def __init__(self, operation: str, settings: Settings) -> None:
        self.console = Console(highlight=False)
        self.on_gpu = settings.device.type == "cuda"
        self.path = settings.json
        commit = settings.commit or source_commit()
        self.header = {"format": FORMAT, "operation": operation, "commit": commit, **describe_build()}
        self.header |= {"device": describe_device(settings.device), "dtype": str(settings.dtype).removeprefix("torch.")}
        self.cases: list[Result] = []
        self.console.print(f"{operation}, {self.header['dtype']}, {self.header['device']}")
        timing = "CUDA-graph replay (in brackets, of the eager call)" if self.on_gpu and self.replays else "the call"
        self.console.print(f"Median ms of {timing}. {self.legend}")

    def add(self, case: Result) -> None:
        floors = case["floor_ms"]
        rows = {self.floor_name: [f"{floors['forward']:.3f}", "", f"{floors['both']:.3f}"]}
        for name, passes in case["contenders"].items():
            if "ms" in passes["forward"]:
                both = passes.get("both", {})
                ends = self.cells_of_both(case, passes) if "ms" in both else ["-"]
                peak = [f"{both['peak_bytes'] / 1e6:,.0f}"] if "ms" in both else []
                rows[name] = [self.time(passes["forward"]), self.rating(passes["forward"]), *ends, *peak]
        self.record(case, self.headings, rows)

    def add_calls(self, case: Result) -> None:
        """For a case that has only the eager call's time."""
        results = {name: passes["forward"] for name, passes in case["contenders"].items()}
        rows = {name: [f"{1000 * each['call_ms']:.1f}"] for name, each in results.items() if "call_ms" in each}
        self.record(case, ("a whole call from Python, µs",), rows)

    def time(self, result: Result) -> str:
        return f"{result['ms']:.3f}" + (f" ({result['call_ms']:.3f})" if self.on_gpu and "call_ms" in result else "")

    def rating(self, result: Result) -> str:
        return f"{result['over_floor']:.1f}"

    def cells_of_both(self, case: Result, passes: Result) -> list[str]:
        return [self.time(passes["both"]), self.rating(passes["both"])]

    def record(self, case: Result, headings: tuple[str, ...], rows: dict[str, list[str]]) -> None:
        """Saves after every case, so that a run that is cut short keeps what it had."""
        self.cases.append(case)
        if self.path is not None:
            self.path.write_text(json.dumps({**self.header, "cases": self.cases}, indent=1) + "\n")

        table = Table("", title=Text(f"{case['name']}, kernel {case['kernel']}"), box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in headings:
            table.add_column(heading, justify="right", no_wrap=True)
        for name, cells in rows.items():
            table.add_row(name, *cells)
        self.console.print("", table)
        for name, passes in case["contenders"].items():
            skipped = [(which, result["skipped"]) for which, result in passes.items() if "skipped" in result]
            if skipped:
                label = name if len(skipped) == len(passes) else f"{name}, {skipped[0][0]}"
                self.console.print(Text(f"  not run: {label}: {skipped[0][1]}"))


class CallReport(Report):
    """Each pass's time as an ordinary call, and its peak memory. There is no floor."""

    headings = ("forward", "peak MB", "both", "peak MB")
    replays = False

    def add(self, case: Result) -> None:
        def cells(result: Result) -> list[str]:
            return [self.time(result), f"{result['peak_bytes'] / 1e6:,.0f}"] if "ms" in result else ["-", "-"]

        rows = {name: [*chain(*map(cells, passes.values()))] for name, passes in case["contenders"].items()}
        self.record(case, self.headings, rows)


class StreamingReport(Report):
    """Each direction's share of the rate of a copy."""

    headings = ("forward", "rate", "both", "backward's rate", "peak MB")
    floor_name = "copy"
    legend = "'both' is forward + backward, and a rate is the share of a copy's, for the bytes that must move."

    def rating(self, result: Result) -> str:
        return f"{1 / result['over_floor']:.0%}"

    def cells_of_both(self, case: Result, passes: Result) -> list[str]:
        return [self.time(passes["both"]), backward_rate(case, passes)]


def backward_rate(case: Result, passes: Result) -> str:
    backward = passes["both"]["ms"] - passes["forward"]["ms"]
    floor = case["floor_ms"]["both"] - case["floor_ms"]["forward"]
    return f"{floor / backward:.0%}" if backward > 0 else ""
