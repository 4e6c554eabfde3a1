"""The manual's Python samples run."""

import re
import sys
from pathlib import Path

import pytest

from sidelong.compat import megatron

ROOT = Path(__file__).parent.parent
SAMPLES = {
    f"{page.name}-{i}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name):
    try:
        exec(SAMPLES[name], {})
    finally:
        for module in megatron.__all__:
            sys.modules.pop(module, None)
