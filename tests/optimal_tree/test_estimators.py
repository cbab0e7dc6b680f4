import _thread
import pickle
import threading
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import sparse
from sklearn.datasets import load_iris, load_wine, make_classification
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, export_graphviz, export_text, plot_tree
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.tree_oracle import brute_force, objective_of

import treeopt
from treeopt import OptimalTreeClassifier
from treeopt.optimal_tree.exact import Exact

IRIS = load_iris(return_X_y=True)


def hard_set(rows=2000):
    return make_classification(rows, 20, n_informative=8, flip_y=0.2, random_state=0)


def splits_of(model):
    return model.tree_.feature.tolist(), model.tree_.threshold.tolist()


@parametrize_with_checks(
    [
        OptimalTreeClassifier(),
        OptimalTreeClassifier(2, criterion="gini"),
        treeopt.OptimalTreeRegressor(),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_pipeline_grid_search_and_pickle():
    X, y = load_wine(return_X_y=True, as_frame=True)
    y = np.array(["Barolo", "Grignolino", "Barbera"])[y]
    pipeline = make_pipeline(StandardScaler(), OptimalTreeClassifier())
    grid = {"optimaltreeclassifier__max_depth": np.array([1, 2])}
    search = pickle.loads(pickle.dumps(GridSearchCV(pipeline, grid, cv=3).fit(X, y)))
    assert search.best_params_ == {"optimaltreeclassifier__max_depth": 2}
    assert (search.predict(X) != y).sum() == 6


def test_scikit_learn_prints_and_plots_the_tree():
    X = pd.DataFrame({"größe": [1.0, 2.0, 4.0, 5.0]})
    model = OptimalTreeClassifier().fit(X, ["low", "low", "high", "high"])
    assert export_text(model, feature_names=X.columns).splitlines() == [
        "|--- größe <= 3.00",
        "|   |--- class: low",
        "|--- größe >  3.00",
        "|   |--- class: high",
    ]
    assert "misclassification = 0.5" in export_graphviz(model)
    axes = FigureCanvasAgg(Figure()).figure.subplots()
    assert "samples = 4\nvalue = [2, 2]" in plot_tree(model, ax=axes)[0].get_text()


def test_the_nodes_agree_with_scikit_learns_own_reading_of_them():
    X, y = IRIS
    weights = np.arange(1.0, 151.0)
    model = OptimalTreeClassifier().fit(X, y, weights)
    single, leaves = X.astype(np.float32), model.apply(X)
    assert (leaves == model.tree_.apply(single)).all()
    assert (model.decision_path(X) != model.tree_.decision_path(single)).nnz == 0
    for leaf, shares in zip(leaves, model.predict_proba(X), strict=True):
        totals = np.bincount(y, weights * (leaves == leaf))
        assert shares == pytest.approx(totals / totals.sum())
    model = OptimalTreeClassifier(criterion="gini").fit(X, y, weights)
    assert model.feature_importances_ == pytest.approx(model.tree_.compute_feature_importances())


@pytest.mark.parametrize("low", [0.0, 1.0, 1e8, -1e-300, 5e-324, 1.7e308, -1.7e308])
def test_neighbouring_floats_are_told_apart(low):
    X = [[low], [np.nextafter(low, np.inf)]]
    assert OptimalTreeClassifier().fit(X, [0, 1]).predict(X).tolist() == [0, 1]


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.1, 1: 0.3}, {2: 0}, {1: np.pi}])
def test_class_weights_multiply_sample_weights(class_weight):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)), rng.choice(3, 40, p=[0.6, 0.3, 0.1])
    sample_weight = rng.integers(1, 3, 40)
    weights = compute_sample_weight(class_weight, y) * sample_weight
    model = OptimalTreeClassifier(2, class_weight=class_weight).fit(X, y, sample_weight)
    optimum, _ = brute_force(X, y, weights, 2, 1, 0)
    assert model.objective_ == pytest.approx(optimum)
    assert objective_of(model, X, y, weights) == pytest.approx(optimum)


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_the_scale_of_the_weights_does_not_matter(scale):
    weights = np.random.default_rng(0).lognormal(size=150)
    plain, scaled = (OptimalTreeClassifier(2).fit(*IRIS, weights * s) for s in (1, scale))
    assert scaled.objective_ == pytest.approx(plain.objective_)


def test_tables_of_any_kind_give_the_same_tree():
    frame = pd.DataFrame((IRIS[0] * 10).round(), columns=list("abcd"))
    y = IRIS[1]
    expected = splits_of(OptimalTreeClassifier().fit(frame.to_numpy(), y))
    tables = [frame.astype(kind) for kind in ("Int64", "float32", "int64[pyarrow]", object)]
    for X in [*tables, frame.set_axis([0] * 150), pl.from_pandas(frame), frame.values.tolist()]:
        assert splits_of(OptimalTreeClassifier().fit(X, pd.Series(y, dtype="Int64"))) == expected


def test_predict_finds_columns_by_name():
    frame = load_iris(as_frame=True).frame
    X = frame.drop(columns="target")
    model = OptimalTreeClassifier().fit(X, frame["target"])
    for table in frame.iloc[:, ::-1], pl.from_pandas(frame.iloc[:, ::-1]):
        assert (model.predict(table) == model.predict(X)).all()
    with pytest.raises(ValueError, match="sepal length"):
        model.predict(X.iloc[:, 1:])


@pytest.mark.parametrize("solver", ["search", "scip"])
@pytest.mark.parametrize(
    ("X", "y", "parameters", "objective", "leaves"),
    [
        ([[0], [1], [2]], [7, 7, 7], {"alpha": 0.1}, 0, 1),
        ([[3]], [1], {}, 0, 1),
        ([[1, 2]] * 3, [0, 1, 1], {}, 1, 1),
        ([[0], [0], [0], [1], [1]], [0, 0, 1, 1, 1], {"max_depth": 64}, 0.5, 2),
        ([[0], [1], [2]], [0, 1, 1], {"min_samples_leaf": 10**30}, 1, 1),
        ([[0], [1], [2]], [0, 1, 1], {"alpha": 1e300}, 1, 1),
        ([[0], [1], [2], [3]], [0, 0, 1, 1], {"alpha": 1}, 1, 1),
    ],
)
def test_degenerate_sets_are_ordinary(solver, X, y, parameters, objective, leaves):
    model = OptimalTreeClassifier(solver=solver, **parameters).fit(X, y)
    assert (model.status_, model.gap_) == ("optimal", 0)
    assert (model.objective_, model.get_n_leaves()) == (objective, leaves)


@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    [
        ([[0], [1]], [0, np.nan], None, "NaN"),
        ([["a"], ["b"]], [0, 1], None, "could not convert|strings"),
        ([[np.inf], [1]], [0, 1], None, "infinity"),
        (np.empty((0, 2)), [], None, "0 sample"),
        ([[0], [1]], [0.5, 1.5], None, "continuous"),
        ([[0], [1]], [0, 1], [1, -1], "sample_weight must be finite and not negative"),
        ([[0], [1]], [0, 1], [0, 0], "zero"),
    ],
)
def test_bad_input_is_refused(X, y, weights, message):
    with pytest.raises(ValueError, match=message):
        OptimalTreeClassifier().fit(X, y, weights)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_depth", value) for value in (0, None, 2.5, 65)],
        *[("alpha", value) for value in (-1, np.nan, np.inf)],
        ("min_samples_leaf", 0),
        ("criterion", "entropy"),
        *[("max_leaf_nodes", value) for value in (1, 2.5)],
        *[("categorical_features", value) for value in ("all", [4], [-1], ["petal"], [True])],
        ("class_weight", "even"),
        ("class_weight", {0: -1}),
        ("time_limit", -1),
        ("solver", "cplex"),
        ("n_jobs", 0),
    ],
)
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        OptimalTreeClassifier(**{name: value}).fit(*IRIS)


def test_what_cannot_be_done_is_refused():
    with pytest.raises(NotFittedError):
        OptimalTreeClassifier().predict(IRIS[0])
    with pytest.raises(TypeError, match="toarray"):
        OptimalTreeClassifier().fit(sparse.csr_array(IRIS[0]), IRIS[1])
    with pytest.raises(treeopt.InputError, match='solver="search"'):
        OptimalTreeClassifier(12, solver="scip").fit(*hard_set())
    with pytest.raises(treeopt.InputError, match="Rescale"):
        treeopt.OptimalTreeRegressor().fit([[0], [1]], [1e308, -1e308])
    with pytest.raises(treeopt.InputError, match='criterion="gini"'):
        OptimalTreeClassifier(criterion="gini", solver="scip").fit(*IRIS)
    with pytest.raises(treeopt.InputError, match='criterion="squared_error"'):
        treeopt.OptimalTreeRegressor(solver=treeopt.SCIP()).fit(*IRIS)


@pytest.mark.parametrize("depth", [2, 3, 6])
def test_with_no_time_the_tree_is_carts(depth):
    X, y = hard_set()
    cart = DecisionTreeClassifier(max_depth=depth, min_samples_leaf=20).fit(X, y)
    with pytest.warns(ConvergenceWarning, match="not proved"):
        model = OptimalTreeClassifier(depth, 20, time_limit=0).fit(X, y)
    assert model.status_ == "time_limit"
    assert model.score(X, y) == cart.score(X, y)


@pytest.mark.parametrize("depth", [3, 4])
def test_a_fit_that_stops_anywhere_has_an_honest_bound(monkeypatch, depth):
    X, y = make_classification(150, 4, flip_y=0.3, random_state=0)
    optimum = OptimalTreeClassifier(depth).fit(X, y).objective_
    bounds = []
    for work in np.geomspace(1e3, 10 ** (2 * depth), 12):
        monkeypatch.setattr(Exact.__init__, "__defaults__", (work,))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = OptimalTreeClassifier(depth, n_jobs=1).fit(X, y)
        assert model.bound_ <= optimum <= model.objective_
        assert model.objective_ == pytest.approx(objective_of(model, X, y, np.ones(150)))
        assert (model.gap_ == 0) == (model.status_ == "optimal")
        bounds.append(model.bound_)
    assert any(0.3 * optimum < bound < optimum for bound in bounds)


def test_a_mixed_integer_fit_that_stops_has_an_honest_bound():
    with pytest.warns(ConvergenceWarning, match="not proved"):
        model = OptimalTreeClassifier(2, solver="scip", time_limit=0.3).fit(*IRIS)
    assert 0 <= model.bound_ < 0.06 <= model.objective_


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_keeps_the_best_tree_and_leaves_no_thread(n_jobs, capsys):
    X, y = hard_set()
    OptimalTreeClassifier().fit(*IRIS)  # Compile first.
    threads = set(threading.enumerate())
    timer = threading.Timer(0.7, _thread.interrupt_main)
    timer.start()
    with pytest.raises(treeopt.Interrupted) as caught:
        OptimalTreeClassifier(5, n_jobs=n_jobs, progress=True).fit(X, y)
    timer.join()
    model = caught.value.result
    assert model.status_ == "interrupted"
    assert model.score(X, y) > DecisionTreeClassifier(max_depth=5).fit(X, y).score(X, y)
    assert "best 0." in capsys.readouterr().err
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)
