"""Each page's ```python blocks run, in order, and its links lead somewhere."""

import importlib.util
import os
import re
import runpy
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from tests.conftest import PROCESSES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_as_a_script(path):
    os.environ.pop("TRITON_INTERPRET", None)
    os.chdir(path.parent)
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
def test_samples_run(page, tmp_path):
    """In a process of their own, as a reader would run them."""
    if "\nimport triton" in page.read_text() and importlib.util.find_spec("triton") is None:
        pytest.skip("triton is not installed")
    (tmp_path / "page.py").write_text("\n\n".join(samples(page)))
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        pool.submit(run_as_a_script, tmp_path / "page.py").result()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
