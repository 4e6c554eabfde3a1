"""The rules of docs/architecture.md for which folder of src/ may include which."""

import re
from pathlib import Path

SRC = Path(__file__).parents[1] / "src"
SOURCES = [path.relative_to(SRC) for path in SRC.rglob("*") if path.suffix in {".h", ".cpp", ".cuh", ".cu"}]


def may_include(source):
    allowed = ["sidelong/", "core/"]
    if source.parts[0] != "ops":
        return (*allowed, f"{source.parts[0]}/")
    return (*allowed, "cpu/", "cuda/", "ops/target.h", f"ops/{source.parts[1]}/")


def test_no_folder_includes_one_above_or_beside_it():
    includes = [(path, each) for path in SOURCES for each in re.findall(r'#include "(.+)"', (SRC / path).read_text())]
    assert len(includes) > len(SOURCES)
    assert [(path, each) for path, each in includes if not each.startswith(may_include(path))] == []


def test_inline_ptx_is_in_one_folder():
    folders = {path.parent for path in SOURCES if re.search(r'\basm\b[^(]*\(\s*"[^"]', (SRC / path).read_text())}
    assert folders == {Path("cuda/arch")}
