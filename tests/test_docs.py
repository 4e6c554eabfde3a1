"""The manual's Python samples run."""

import re
from pathlib import Path

import pytest

from support.installs import undoing_megatron_install

ROOT = Path(__file__).parent.parent
SAMPLES = {
    f"{page.name}-{i}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name):
    with undoing_megatron_install():
        exec(SAMPLES[name], {})
