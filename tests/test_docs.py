"""The docs' code runs, and their tables name every setting."""

import re
from pathlib import Path

import pytest

from overlap.config import Config

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    names = {}
    exec("\n".join(blocks), names)
    assert names["y"].isfinite().all()


def test_every_setting_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    for section, keys in Config().model_dump().items():
        text = page.split(f"## {section}\n")[1].split("\n## ")[0]
        assert [key for key in keys if f"`{key}`" not in text] == []
