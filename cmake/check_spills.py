"""Runs an nvcc command, and fails it if a kernel spills more than its budget.

usage: check_spills.py BUDGETS nvcc ... -o OBJECT
"""

import re
import subprocess
import sys
from pathlib import Path

SPILL = re.compile(r"Registers are spilled to local memory in function '(\w+)', (\d+) bytes spill stores")


def read_budgets(path: Path) -> list[tuple[int, str]]:
    lines = [line.split(maxsplit=1) for line in path.read_text().splitlines() if line and not line.startswith("#")]
    return [(int(budget), pattern) for budget, pattern in lines]


def short_name(symbol: str) -> str:
    """Demangled, with its template arguments but without its parameters or the library's namespace."""
    name = subprocess.check_output(["c++filt", "--no-params", symbol], text=True).strip()
    return re.sub(r"sidelong::|\(anonymous namespace\)::", "", name)


def main(budgets_file: str, *command: str) -> int:
    budgets = read_budgets(Path(budgets_file))
    compiled = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    status = compiled.returncode
    for line in compiled.stderr.splitlines():
        spill = SPILL.search(line)
        if spill is None:
            print(line, file=sys.stderr)
            continue
        kernel, spilled = short_name(spill[1]), int(spill[2])
        budget = next((budget for budget, pattern in budgets if re.match(pattern, kernel)), 0)
        if spilled > budget:
            print(f"error: {kernel} spills {spilled} bytes, and {budgets_file} allows {budget}", file=sys.stderr)
            status = 1
    if status != 0:
        Path(command[command.index("-o") + 1]).unlink(missing_ok=True)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
