"""cmake/check_spills.py, with a stand-in for nvcc that prints one of its warnings."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[1] / "cmake/check_spills.py"
WARNING = (
    "ptxas warning : Registers are spilled to local memory in function '_ZN8sidelong4pair6kernelILi32EEEvv', "
    "24 bytes spill stores, 28 bytes spill loads"
)


@pytest.mark.parametrize(
    ("budgets", "passes"), [("24 pair::kernel<32>", True), ("20 pair::kernel", False), ("99 pair::kernel<64>", False)]
)
def test_spill_past_the_budget_fails_the_build(tmp_path, budgets, passes):
    (tmp_path / "budgets").write_text(budgets)
    nvcc = [sys.executable, "-c", f"import sys; open('kernel.o', 'w'); print({WARNING!r}, file=sys.stderr)"]
    command = [sys.executable, CHECK, "budgets", *nvcc, "-o", "kernel.o"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == (tmp_path / "kernel.o").exists() == passes
    assert ("pair::kernel<32> spills 24 bytes" in result.stderr) != passes
