"""The code in the README, the manual and the docstrings runs."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

import treeopt

ROOT = Path(__file__).parent.parent
CODE = {
    page: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", CODE, ids=lambda page: page.name)
def test_a_page_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE[page]), str(page), "exec"), {"__name__": "page"})


def test_docstring_examples_give_what_they_show():
    runner = doctest.DocTestRunner()
    names = {name: getattr(treeopt, name) for name in treeopt.__all__}
    for name, value in names.items():
        for test in doctest.DocTestFinder().find(value, name, globs={"treeopt": treeopt, **names}):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: treeopt\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(treeopt.__all__)


def test_importing_loads_no_heavy_library():
    script = "import sys, treeopt; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "treeopt" in loaded
    assert not {"numba", "pandas", "scipy", "sklearn", "xgboost", "gurobipy"} & set(loaded)
