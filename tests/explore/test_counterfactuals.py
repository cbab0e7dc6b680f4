"""`counterfactuals` against enumeration, and its frames, limits and messages."""

import os

import numpy as np
import pandas as pd
import pytest
from advice_oracle import GRID, LIBRARIES, allowed_inputs, changes, distances, fitted, labels_of

import treeopt
from treeopt import feature as f

SEEDS = int(os.environ.get("TREEOPT_SEEDS", "1"))
NORMS = [0, 1, 2, "inf"]
STEPS = {"rate": 0.5}
LIMITS = [
    {},
    {"immutable": ["kind", "age"], "weights": {"debt": 2.5}},
    {"increase": ["age"], "decrease": ["debt", "rate"]},
    {"bounds": {"age": (2, 4), "kind": {"elm", "yew"}}, "allow_missing": ["rate"]},
    {"fixed": {"debt": 2}, "weights": {"age": 0, "kind": 0.3}},
]


def some_rows(data, rng, count):
    """Rows of the data, of which some lie beyond it or between its values."""
    rows = data.sample(count, random_state=rng).astype({"age": float})
    rows.iloc[0, 0], rows.iloc[1, 0], rows.iloc[1, 2], rows.iloc[2, 2] = 9, 2.25, 0.7, np.nan
    return rows


def compare(model, data, rows, target, holds, **options):
    """Check every answer, and that nothing is nearer. `holds` tests some inputs for a row."""
    advice = treeopt.counterfactuals(model, rows, target, data=data, step=STEPS, **options)
    norm, weights = options.get("norm", 1), options.get("weights", {})
    for label, own in zip(rows.index, labels_of(model, rows), strict=True):
        row, answers = rows.loc[label], advice.loc[[label]]
        inputs = allowed_inputs(row, options)
        inputs = inputs[holds(inputs, own)]
        assert len(answers) <= options.get("k", 1)
        for rank in range(options.get("k", 1)):
            if not len(inputs):
                assert answers.status.tolist()[rank:] == ["infeasible"] * (rank == 0)
                break
            answer = answers.iloc[[rank]]
            least = distances(row, inputs, norm, weights).min()
            assert answer.status.item() == "optimal"
            assert answer.distance.item() == pytest.approx(least) == answer.bound.item()
            assert distances(row, answer, norm, weights).item() == pytest.approx(least)
            assert len(answer[list(GRID)].astype(inputs.dtypes).merge(inputs))
            is_changed = changes(row, answer)[0] > 0
            inputs = inputs[(changes(row, inputs)[:, is_changed] == 0).any(axis=1)]
    return advice


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_norm_and_option_matches_enumeration(library, n_classes, seed):
    (model, data), turn = fitted(library, n_classes), LIBRARIES.index(library) + n_classes + seed
    rng, farthest = np.random.default_rng([seed, turn]), 0.0
    for case, limits in enumerate(LIMITS, turn):
        target, k = [None, 0, 1][case % 3], [1, 3][case // 2 % 2]

        def holds(inputs, own, target=target):
            labels = labels_of(model, inputs)
            return labels != own if target is None else labels == target

        rows, norm = some_rows(data, rng, 4), NORMS[case % 4]
        advice = compare(model, data, rows, target, holds, norm=norm, k=k, **limits)
        farthest = max(farthest, advice.distance.max())
    assert farthest > 0


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("question", ["level", "budget", "tolerance", "scip"])
def test_other_targets_match_enumeration(question, norm, seed):
    if question == "budget" and norm in (2, "inf"):
        pytest.skip("`distance` has no such norm")
    turn = NORMS.index(norm) + seed + len(question)
    model, data = fitted(LIBRARIES[turn % 4], 2 + (turn + turn // 4) % 2)
    rng = np.random.default_rng([seed, turn])
    options = {"norm": norm, "k": 1 + turn % 2, **LIMITS[turn % 5]}
    target = None if turn % 3 else 1

    def decides(inputs, own):
        labels = labels_of(model, inputs)
        return labels != own if target is None else labels == target

    def reaches_level(inputs, own):
        is_likely = model.predict_proba(inputs)[:, 1] >= 0.55
        return is_likely & (inputs.age <= 4) & (inputs.kind.ne("oak") | inputs.debt.eq(1))

    def keeps_budget(inputs, own):
        return decides(inputs, own) & (inputs.age + 2 * inputs.debt <= 6.5)

    def is_safe(inputs, own):
        shifted = pd.concat(
            [inputs.assign(debt=inputs.debt + d) for d in np.linspace(-0.8, 0.8, 7)]
        )
        labels = labels_of(model, shifted).reshape(7, -1)
        return (labels == labels[0]).all(axis=0) & decides(inputs, own)

    if question == "level":
        is_oak, owes_one = f("kind").isin(["oak"]), f("debt").isin([1])
        goal = [treeopt.prediction(model, 1) >= 0.55, f("age") <= 4, is_oak <= owes_one]
        case = goal, reaches_level
    elif question == "budget":
        options["constraints"] = [f("age") + 2 * f("debt") <= 6.5]
        case = target, keeps_budget
    elif question == "tolerance":
        options["tolerance"] = {"debt": 0.8}
        case = target, is_safe
    else:
        options["solver"] = "scip"
        case = target, decides
    compare(model, data, some_rows(data, rng, 3), *case, **options)
