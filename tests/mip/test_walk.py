import numpy as np
import pytest
from support.mip_models import noisy_model

import treeopt
from treeopt.mip.model import MisicModel
from treeopt.solve.task import read_statement

# if a <= 1: (if b <= 5: y0_0 else y0_1) else y0_2
FIRST = {
    "left": [1, 2, -1, -1, -1],
    "right": [4, 3, -1, -1, -1],
    "feature": [0, 1, 0, 0, 0],
    "threshold": [1, 5, 0, 0, 0],
    "value": [0, 0, 1, 2, 3],
}
# if kind in {p, r}: y1_0 else (if a <= 2: y1_1 else y1_2)
SECOND = {
    "left": [1, -1, 3, -1, -1],
    "right": [2, -1, 4, -1, -1],
    "feature": [2, 0, 0, 0, 0],
    "threshold": [0, 0, 2, 0, 0],
    "value": [0, 4, 0, 5, 6],
    "left_categories": {0: ["p", "r"]},
}
LOW_A_LOW_B = {"x0_0": 1, "x0_1": 1, "x1_0": 1}  # a <= 1, a <= 2, b <= 5
P, Q = {"x2_0": 1}, {"x2_1": 1}


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        ({**LOW_A_LOW_B, **P, "y0_0": 1, "y1_0": 1}, []),
        ({**LOW_A_LOW_B, **P, "y0_2": 1, "y1_0": 1}, [({"y0_2": 1, "x0_0": 1}, 1)]),
        ({**LOW_A_LOW_B, **P, "y0_1": 1, "y1_0": 1}, [({"y0_1": 1, "x1_0": 1}, 1)]),
        # Two rows are broken on the path, and only the first is added.
        ({**LOW_A_LOW_B, **P, "y0_1": 0.5, "y0_2": 0.5, "y1_0": 1}, [({"y0_2": 1, "x0_0": 1}, 1)]),
        (
            {**P, "y0_0": 1, "y1_2": 1},
            [
                ({"y0_0": 1, "y0_1": 1, "x0_0": -1}, 0),
                ({"y1_1": 1, "y1_2": 1, "x2_0": 1, "x2_2": 1}, 1),
            ],
        ),
        # A binary that is whole only within tolerance must not hide the broken row below it.
        (
            {**LOW_A_LOW_B, **P, "x0_0": 1 - 5e-6, "y0_2": 5e-6, "y0_1": 1 - 5e-6, "y1_0": 1},
            [({"y0_1": 1, "x1_0": 1}, 1)],
        ),
        ({**Q, "y0_2": 1, "y1_0": 1}, [({"y1_0": 1, "x2_0": -1, "x2_2": -1}, 0)]),
        ({**Q, "y0_2": 1, "y1_1": 1}, [({"y1_1": 1, "x0_1": -1}, 0)]),
    ],
)
def test_the_walk_adds_the_first_broken_row_of_each_tree(candidate, expected):
    ensemble = treeopt.Ensemble.from_arrays(
        [FIRST, SECOND], ["a", "b", "kind"], categories={"kind": ["p", "q", "r"]}
    )
    model = MisicModel(read_statement(ensemble).task().solver_problem())
    names = model.column_names()

    values = np.array([candidate.get(name, 0.0) for name in names])

    rows = model.broken_by(values)

    found = [
        ({names[column]: value for column, value in zip(columns, factors, strict=True)}, high)
        for columns, factors, _, high in (rows.unpack() if rows else [])
    ]
    assert found == expected
    assert model.accepts(values.take) == (not expected)


@pytest.mark.parametrize("backend", [treeopt.Gurobi, treeopt.SCIP])
def test_a_lazy_solve_of_a_deep_model_adds_only_some_rows(backend):
    model = noisy_model(5, 8)

    full = treeopt.optimize(model, solver=backend(lazy=False, warm_start=False))
    lazy = treeopt.optimize(model, solver=backend(lazy=True, warm_start=False))

    split_rows = 2 * (lazy.stats.leaves - lazy.stats.trees)
    assert lazy.value == full.value
    assert full.stats.generated_constraints == 0
    assert 0 < lazy.stats.generated_constraints < split_rows / 3
