"""The code in the README, the manual and the docstrings runs."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from support.printed import printed_answers

import treeopt

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a page's code, and give the names that it defines."""
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = {"__name__": "page"}
        exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), names)
        return names

    return run


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_page_runs_and_its_assertions_hold(page, run):
    run(page)


def test_the_readme_shows_what_its_example_prints(run, capsys):
    names, [shown] = run(README), blocks(README, "text")
    printed = capsys.readouterr().out

    def words(text):
        return re.sub(r"[\d.]+ to [\d.]+|-?\d[\d.e-]*|(likely )?binding", " ", text).split()

    assert words(shown) == words(printed)
    # Another xgboost fits other trees. It must still find the shown mix about as strong as shown,
    # and its own optimum too must lie among the strongest of the measured mixes.
    [(value, mix)], [(own_value, _)] = printed_answers(shown), printed_answers(printed)
    assert names["model"].predict(mix.assign(age=28))[0] == pytest.approx(value, rel=0.15)
    assert own_value == pytest.approx(value, rel=0.1)
    assert names["strength"].quantile(0.9) < own_value < names["strength"].max()


def test_docstring_examples_give_what_they_show():
    runner = doctest.DocTestRunner()
    names = {name: getattr(treeopt, name) for name in treeopt.__all__}
    for name, value in names.items():
        for test in doctest.DocTestFinder().find(value, name, globs={"treeopt": treeopt, **names}):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: treeopt\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(treeopt.__all__)


def test_importing_loads_no_heavy_library():
    script = "import sys, treeopt; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "treeopt" in loaded
    assert not {"numba", "pandas", "scipy", "sklearn", "xgboost", "gurobipy"} & set(loaded)
