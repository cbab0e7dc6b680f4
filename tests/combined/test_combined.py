"""Each pairing of model, table, expression, option, solver and function works, or is refused.

`TREEOPT_SEEDS=5000 pytest tests/combined` is the long form, and with `TREEOPT_FIRST_SEED=500000` it
draws other problems.
"""

import os
import re

import pytest
from combined.cases import Case
from combined.checks import CHECKS
from support.seeds import seed_count

import treeopt
from treeopt.solve.prepared import PreparedTask

FIRST_SEED = int(os.environ.get("TREEOPT_FIRST_SEED", 0))

# Every refusal that a drawn call may meet: its message, and when it is due. The traits of a case
# include the name of its function.
REFUSALS = {
    "A softmax probability is not linear": lambda has: has("softmax") and has("mip"),
    "it has no one score. Leave out raw=True": lambda has: has("raw") and has("blend"),
    "This pipeline computes columns from its inputs": lambda has: has("embed") and has("traced"),
    "cannot fix .* since .* has a `tolerance`": lambda has: (
        has("shifted") and has("tolerance", "window")
    ),
    "derived from a feature that this prediction fixes, and from one with a": lambda has: (
        has("derived") and has("scenario", "shifted") and has("tolerance", "window")
    ),
    "`tolerance` cannot be combined with a total of predictions": lambda has: (
        has("allocate") and has("tolerance")
    ),
    "allocate cannot give a `tolerance` to the parts of the derived": lambda has: (
        has("allocate") and has("tolerance") and has("derived")
    ),
    "`tolerance` does not apply when two inputs are compared": lambda has: (
        has("sensitivity", "monotonicity") and has("tolerance")
    ),
    "A window cannot keep .*: it holds a distance": lambda has: has("window") and has("distance"),
    "A window cannot keep .*: it (is a choice|tests a free number)": lambda has: (
        has("window") and has("logic", "membership")
    ),
    "A window cannot keep .*: it is not linear in a free number": lambda has: (
        has("window") and has("nonlinear", "logic", "derived", "sum")
    ),
    "A window cannot keep .*: it adds a free number to a prediction": lambda has: (
        has("window") and has("sum")
    ),
    "A window cannot keep .*: it tests a derived feature": lambda has: (
        has("window") and has("logic") and has("derived")
    ),
    "A worst case under `tolerance` is not one linear program": lambda has: (
        has("formulate") and has("tolerance")
    ),
    "Products, ratios, minima, choices and sums of linked predictions are not one": lambda has: (
        has("formulate")
        and (
            has("nonlinear", "logic", "blend", "derived product", "derived ratio")
            or (has("sum") and has("link", "softmax"))
        )
    ),
}


@pytest.fixture
def solved(monkeypatch):
    """The tasks on `data` that are solved. Reading a transformed target solves one without it."""
    tasks, solve = [], PreparedTask.solve

    def noting(self, *arguments, **keywords):
        answer = solve(self, *arguments, **keywords)
        tasks.extend([self.task] * (self.task.layout.space.table is not None))
        return answer

    monkeypatch.setattr(PreparedTask, "solve", noting)
    return tasks


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + seed_count(5 * len(CHECKS))))
def test_a_drawn_call_matches_enumeration_or_is_refused(seed, solved, record_property):
    case, check = Case(seed), CHECKS[seed % len(CHECKS)]
    case.traits.add(check.__name__)
    try:
        return check(case)
    except (treeopt.InputError, treeopt.UnsupportedModelError) as error:
        message = str(error)
    except treeopt.SolverError as error:
        if solved or "the licence that comes with pip" not in str(error):
            raise
        pytest.skip("too large for Gurobi's licence")
    due = [own for own in REFUSALS if REFUSALS[own](lambda *some: case.traits & {*some})]
    assert any(re.search(pattern, message) for pattern in due), (message, case.traits)
    assert not solved, message
    record_property("refused", message)
