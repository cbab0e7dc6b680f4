"""treeopt's own trees as models."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from support.labelled_table import HOMES, X, Y

import treeopt
from treeopt import OptimalTreeClassifier, OptimalTreeRegressor


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1, 1e8)])
def test_optimize_reads_the_tree_in_full_precision(scale, shift):
    X, y = load_iris(return_X_y=True)
    X = X * scale + shift
    model = OptimalTreeClassifier(2).fit(X, y)
    assert (model.predict(X) != y).sum() == 6
    for label, shares in enumerate(model.predict_proba(X).T):
        result = treeopt.optimize(model, output=label, data=X)
        assert result.value == pytest.approx(shares.max())
        ends = np.array([(side.low, side.high) for side in result.ranges.values()]).T
        assert model.predict_proba(ends)[:, label] == pytest.approx(result.value)


@pytest.mark.parametrize(
    "table", [X, X.astype({"home": "category"}), X.assign(none=pd.Categorical([None] * len(X)))]
)
def test_optimize_reads_labels_and_missing_values(table):
    model = OptimalTreeRegressor(2).fit(table, Y)
    for home, sense in itertools.product([*HOMES, "new"], ["min", "max"]):
        result = treeopt.optimize(
            model, sense, data=table, fixed={"home": home}, allow_missing=["income"]
        )
        best = getattr(model.predict(table.assign(home=home)), sense)()
        assert result.value == best == model.predict(result.to_input())
    assert treeopt.optimize(model, "min").x["home"] in ("rent", "größe $1$")


def test_counterfactuals_change_labels_and_numbers():
    model = OptimalTreeClassifier(2, criterion="gini").fit(X, np.where(Y == 1.5, "bad", "good"))
    rows = X[(Y == 10) & X["income"].notna()]
    advice = treeopt.counterfactuals(model, rows, target="bad", data=X)
    assert (model.predict(advice) == "bad").all()
    assert advice["income"].to_numpy() == pytest.approx(3, abs=1e-3)
    rows = X[Y == 1.5]
    advice = treeopt.counterfactuals(model, rows, target="good", data=X, immutable=["income"])
    assert advice["home"].tolist() == ["own", "own"]
