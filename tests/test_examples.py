"""The examples that need no data folder run, and prove what they print."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("concrete", "proved optimal"),
        ("counterfactual", "More Income never lowers it. That is proved."),
        ("cross_prices", "floor"),
        ("next_experiments", "Run 3 (optimal)"),
        ("mix_design", "Of its batches, 0.000% are too weak"),
        ("pricing", "proved optimal"),
        ("shared_budget", "proved optimal"),
    ],
)
def test_example(name, expected, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out
