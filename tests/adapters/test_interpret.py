import numpy as np
import pytest
from support.adapter_oracle import LABELS, Case, check, check_counterfactuals, classes_of, sample

import treeopt

glassbox = pytest.importorskip("interpret.glassbox")
Classifier, Regressor = (
    glassbox.ExplainableBoostingClassifier,
    glassbox.ExplainableBoostingRegressor,
)

SMALL = {"outer_bags": 1, "max_rounds": 15, "smoothing_rounds": 3, "n_jobs": 1}
SMALL |= {"interaction_smoothing_rounds": 3, "learning_rate": 0.3, "interactions": [(0, 1), (0, 2)]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:interpret")


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (None, {"max_interaction_bins": 4}),
        (LABELS, {"objective": "poisson_deviance"}),
        ([True, False], {"interactions": [(0, 1, 2)]}),
        ([30, 7, 11], {"feature_types": ["continuous", "nominal", "continuous"]}),
    ],
    ids=str,
)
def test_regressors(labels, options):
    X, y = sample(labels, missing=True)
    check(Case(Regressor(**SMALL | options).fit(X, np.exp(y)), X), steps=2)


@pytest.mark.parametrize("labels", [["x", "y"], ["x", "y", "z"]], ids=len)
def test_classifiers(labels):
    X, y = sample(LABELS)
    model = Classifier(**SMALL).fit(X, classes_of(y, labels))
    case = Case(model, X, output="x", column=0, is_linear=False)
    check(case, steps=2)
    check_counterfactuals(case)


def test_an_array_with_a_flag_and_no_data():
    X, y = sample()
    X["b"] = 1.0 * (X["b"] < 0)
    model = Regressor(**SMALL).fit(X.to_numpy(), y)
    result = treeopt.optimize(model)
    assert result.value == model.predict(X.to_numpy()).max()
    assert result.x[1] in (0, 1)


def test_a_category_that_no_term_uses():
    X, y = sample(LABELS)
    model = Regressor(**SMALL | {"exclude": ["b"], "interactions": 0}).fit(X, y)
    check(Case(model, X), solvers=["search"], steps=2)
    result = treeopt.optimize(model)
    assert result.value == model.predict(result.to_input())[0] == model.predict(X).max()


def test_a_label_that_the_model_has_not_seen():
    X, y = sample(LABELS)
    model = Regressor(**SMALL).fit(X, y)
    best = model.predict(X.assign(b="new")).max()
    assert treeopt.optimize(model, data=X, fixed={"b": "new"}).value == best
