"""`counterfactuals` against enumeration, and its frames, limits and messages."""

import itertools

import joblib
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.advice_oracle import (
    GRID,
    LIBRARIES,
    allowed_inputs,
    changes,
    distances,
    fitted,
    labels_of,
)
from support.grid_oracle import Interrupting
from support.seeds import seed_count

import treeopt
from treeopt import feature as f

SEEDS = seed_count(1)
NORMS = [0, 1, 2, "inf"]
STEPS = {"rate": 0.5}
LIMITS = [
    {},
    {"immutable": ["kind", "age"], "weights": {"debt": 2.5}},
    {"increase": ["age", "kind"], "decrease": ["debt", "rate"]},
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


@pytest.fixture(scope="module")
def loans():
    """A booster of continuous features, its data, and some rows that it declines."""
    inputs, labels = make_classification(400, 6, n_informative=4, random_state=0)
    data = pd.DataFrame(100 * inputs, columns=["größe", *"bcdef"])
    model = xgboost.XGBClassifier(n_estimators=25, max_depth=4, n_jobs=1).fit(data, labels)
    return model, data, data[model.predict(data) == 0][:12]


@pytest.mark.parametrize("near", [False, True])
def test_continuous_answers_are_those_of_optimize_and_survive_rounding(loans, near):
    model, data, rows = loans
    rules, rows = [treeopt.near(data, 0.3)] * near, rows[:3]
    advice = treeopt.counterfactuals(model, rows, 1, data=data, constraints=rules)
    rules.append(treeopt.predicts(model, 1))
    for label, row in rows.iterrows():
        alone = treeopt.optimize(treeopt.distance(row), "min", data=data, constraints=rules)
        assert advice.distance[label] == pytest.approx(alone.value)
    is_changed = advice[data.columns] != rows
    assert model.predict(rows.mask(is_changed, advice[data.columns].round(3))).all()


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("slack", [{"norm": 0}, {"norm": "inf"}, {"weights": {"c": 0}}])
def test_a_distance_that_leaves_slack_changes_nothing_needlessly(loans, slack, has_budget):
    model, data, rows = loans
    rules, rows = [f("b") + f("c") <= 1e4] * has_budget, rows[: 2 if has_budget else None]
    inputs = treeopt.counterfactuals(model, rows, 1, data=data, constraints=rules, **slack)
    inputs = inputs[data.columns]
    assert model.predict(inputs).all()
    for name in data:
        change = inputs[name] - rows[name]
        for less in (rows[name], inputs[name] - change.clip(-0.01, 0.01)):
            assert not model.predict(inputs.assign(**{name: less}))[change != 0].any()


def test_a_value_between_two_steps_stays_unless_it_must_change(loans):
    model, data, rows = loans
    options = {"norm": "inf", "step": 5, "constraints": f("b") + f("c") <= 1e4}
    inputs = treeopt.counterfactuals(model, rows[:1], 1, data=data, **options)[data.columns]
    for name in data:
        is_same = inputs[name].item() == rows[name].iloc[0]
        assert model.predict(inputs.assign(**{name: rows[name]})).item() == is_same


def test_a_change_is_not_kept_just_to_hold_a_derived_feature_back():
    data = pd.DataFrame(np.random.default_rng(0).uniform(1, 10, (200, 2)), columns=["a", "b"])
    data["ratio"] = data.a / data.b
    model = GradientBoostingClassifier(n_estimators=1, learning_rate=1).fit(data, data.a > 5)
    rows = data[(data.a < 4) & (data.b > 5)][:3]
    advice = treeopt.counterfactuals(model, rows, True, data=data, norm="inf")
    assert advice.b.equals(rows.b)
    assert advice.ratio.tolist() == pytest.approx((advice.a / advice.b).tolist())
    assert advice.distance.tolist() == pytest.approx(
        ((advice.a - rows.a) / np.ptp(data.a)).tolist()
    )


def test_rows_that_have_the_target_stay_as_they_are_even_beyond_the_data(loans):
    model, data, _ = loans
    rows = 10 * data[:20]
    rows = rows[model.predict(rows) == 1]
    advice = treeopt.counterfactuals(model, rows, 1, data=data, step=5, k=2)
    assert advice.index.tolist() == [(label, 0) for label in rows.index]
    assert advice.distance.eq(0).all()
    assert (advice[data.columns].to_numpy() == rows.to_numpy()).all()
    assert treeopt.what_changes(rows, advice).empty


@pytest.mark.parametrize("norm", NORMS)
def test_full_solves_agree_with_the_quick_ones(loans, norm):
    model, data, rows = loans
    quick = treeopt.counterfactuals(model, rows[:3], data=data, norm=norm)
    full = treeopt.counterfactuals(model, rows[:3], data=data, norm=norm, solver=Interrupting(999))
    assert full.distance.tolist() == pytest.approx(quick.distance.tolist())


@pytest.mark.parametrize("norm", [1, "inf"])
def test_an_input_that_misses_the_target_only_by_rounding_is_no_answer(norm):
    model, data = fitted("xgboost", 2)
    rows = data[model.predict(data) == 0][:1]
    first = treeopt.counterfactuals(model, rows, 1, data=data, step=STEPS, norm=norm)
    level = np.nextafter(float(model.predict_proba(first[list(GRID)])[0, 1]), 1)

    def holds(inputs, own):
        return model.predict_proba(inputs)[:, 1].astype(float) >= level

    compare(model, data, rows, [treeopt.prediction(model) >= level], holds, norm=norm)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("relation", ["dummies", "sum"])
def test_columns_that_agree_in_the_data_agree_in_the_answers(relation, norm):
    data = pd.DataFrame(itertools.product(*GRID.values()), columns=list(GRID))
    labels = data.age + data.debt + 3 * data.kind.eq("oak") > 6
    if relation == "dummies":
        data = pd.get_dummies(data[["age", "debt", "kind"]], dtype=float)
    else:
        data = data[["age", "debt"]].assign(total=data.age + data.debt)
    model = xgboost.XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1).fit(data, labels)
    every, rows = data.drop_duplicates(), data.sample(6, random_state=0)
    advice = treeopt.counterfactuals(model, rows, 1, data=data, norm=norm, immutable="debt")
    assert advice.distance.eq(0).tolist() == model.predict(rows).astype(bool).tolist()
    every = every[model.predict(every) == 1]
    for label, row in rows.iterrows():
        own = every[every.debt == row.debt]
        least = np.linalg.norm((own - row) / np.ptp(data.to_numpy(), axis=0), float(norm), axis=1)
        if len(own):
            assert advice.distance[label] == pytest.approx(least.min())
            assert (own == advice.loc[label, data.columns]).all(axis=1).any()
        else:
            assert advice.status[label] == "infeasible"
    rounded = every.assign(**{data.columns[-1]: every.iloc[:, -1] + 0.001})
    assert treeopt.counterfactuals(model, rounded, 1, data=data, norm=norm).distance.eq(0).all()


def test_a_row_without_an_answer_costs_no_other_row():
    model, data = fitted("xgboost", 2)
    rows = data.loc[[data.rate.isna().idxmax(), data.rate.idxmin()]].assign(age=0, debt=0)
    for rule in (f("rate") <= 1, f("rate") + f("age") <= 5):
        advice = treeopt.counterfactuals(model, rows, data=data, immutable="rate", constraints=rule)
        assert advice.status.tolist() == ["infeasible", "optimal"]
        assert advice.iloc[0].drop("status").isna().all()


def test_every_form_of_table_gives_the_same_answers(loans):
    model, data, rows = loans
    plain = treeopt.counterfactuals(model, rows, 1, data=data).reset_index(drop=True)
    untidy = rows.iloc[:, ::-1].assign(name="Åsa").convert_dtypes().set_axis(["x"] * len(rows))
    for given in (untidy, rows.to_numpy(), rows.to_numpy().tolist(), rows.iloc[0]):
        advice = treeopt.counterfactuals(model, given, np.int64(1), data=data)
        pd.testing.assert_frame_equal(advice.reset_index(drop=True), plain[: len(advice)])
        assert (
            len(treeopt.what_changes(given, advice))
            == (plain[data.columns] != rows.values)[: len(advice)].sum().sum()
        )
    with joblib.parallel_config(backend="multiprocessing"):
        shared = treeopt.counterfactuals(model, rows, 1, data=data, n_jobs=2)
    pd.testing.assert_frame_equal(shared.reset_index(drop=True), plain)


def test_what_changes_lists_each_change_under_its_answer():
    data = pd.DataFrame({"id": [*"abcd"], "status": [*"xyxy"], "pay": np.float32([0.1, 0.1, 3, 3])})
    steps = make_column_transformer(("passthrough", ["pay"]), (OneHotEncoder(), ["status"]))
    model = make_pipeline(steps, RandomForestClassifier(1, bootstrap=False, max_features=None))
    model.fit(data, [0, 1, 1, 1])
    rows = pd.DataFrame({"id": "new", "status": "x", "pay": 0.1}, index=["Ann"])
    with pytest.raises(treeopt.InputError, match="prefix"):
        treeopt.counterfactuals(model, rows, 1, data=data)
    advice = treeopt.counterfactuals(model, rows, 1, data=data, step=1, k=3, prefix="new ")
    assert advice["new id"].tolist() == ["new", "new"]
    listed = treeopt.what_changes(rows, advice, prefix="new ")
    assert listed.index.tolist() == [("Ann", 0), ("Ann", 1)]
    assert listed.to_numpy().tolist() == [["pay", 0.1, 2], ["status", "x", "y"]]


@pytest.mark.parametrize("k", [1, 2])
def test_limits_and_ctrl_c_keep_the_finished_rows(loans, k):
    model, data, rows = loans

    def advise(**limits):
        return treeopt.counterfactuals(model, rows[:5], 1, data=data, k=k, **limits)

    whole = advise()
    with pytest.raises(treeopt.Interrupted) as caught:
        advise(solver=Interrupting(2 * k * k))
    part = caught.value.result
    assert part.distance[:k].tolist() == pytest.approx(whole.distance[:k].tolist())
    assert (part.status.iloc[-1], part.bound.iloc[-1]) == ("interrupted", 0)
    assert (
        set(advise(time_limit=0).status) == set(advise(time_limit_each=0).status) == {"time_limit"}
    )

    hurried = advise(solver=treeopt.Search(node_limit=1)).iloc[:, :3]
    assert "node_limit" in set(hurried.status)
    first, least = (frame.groupby(level=0).head(1) for frame in (hurried, whole))
    assert (first.bound <= least.distance + 1e-9).all()
    assert not (first.distance < least.distance - 1e-9).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "yes"}, "Unknown target 'yes'. The model's classes are 0"),
        ({"target": [0, 1]}, "one class label for all rows"),
        (
            {"immutable": ["age"], "increase": ["age"]},
            "'age' is in both `immutable` and `increase`",
        ),
        ({"increase": "age", "decrease": "age"}, "both `increase` and `decrease`"),
        ({"immutable": ["agee"]}, "Did you mean 'age'"),
        ({"increase": ["kind"], "data": None}, "'kind' .* without an order"),
        ({"rows": lambda rows: rows.drop(columns="debt")}, "`rows` lacks .*debt"),
        ({"rows": lambda rows: rows.assign(rate=np.inf)}, "position 0 .* infinite .* 'rate'"),
        ({"norm": 3}, "`norm` must be"),
        ({"k": 0}, "`k` must be"),
        ({"output": 1}, "`target`"),
        ({"weights": {"age": -1}}, "must not be negative"),
    ],
)
def test_mistakes_are_named(arguments, message):
    model, data = fitted("xgboost", 2)
    arguments = {"data": data, **arguments}
    rows = arguments.pop("rows", lambda rows: rows)(data[:3])
    with pytest.raises(treeopt.InputError, match=message):
        treeopt.counterfactuals(model, rows, **arguments)


def test_a_regressor_needs_constraints_as_its_target():
    inputs = np.arange(10.0)[:, None]
    model = GradientBoostingRegressor(n_estimators=1, learning_rate=1, max_depth=9)
    model.fit(inputs, inputs.ravel())
    with pytest.raises(treeopt.InputError, match="must be a constraint"):
        treeopt.counterfactuals(model, inputs)
    advice = treeopt.counterfactuals(model, inputs, treeopt.prediction(model) >= 6.5, step=1)
    assert advice.distance.tolist() == [7, 6, 5, 4, 3, 2, 1, 0, 0, 0]


def test_a_missing_value_that_the_model_cannot_take_is_named():
    model = GradientBoostingClassifier(n_estimators=1).fit(np.eye(2), [0, 1])
    with pytest.raises(treeopt.InputError, match="position 1 of `rows` lacks a value for 0"):
        treeopt.counterfactuals(model, [[0, 1], [np.nan, 1]])


def test_an_array_without_dimensions_stands_for_its_entry():
    model = RandomForestClassifier(1, bootstrap=False).fit([[10], [20]], ["no", "yes"])
    yes = np.array("yes")
    for target in yes, [treeopt.predicts(model, yes)]:
        advice = treeopt.counterfactuals(model, [[12]], target, step=1, increase=np.array(0))
        assert advice.distance.item() == 4


def test_a_classifier_of_one_class_has_no_other():
    model = RandomForestClassifier(2).fit(np.eye(2), ["yes", "yes"])
    assert treeopt.counterfactuals(model, [[0, 1]]).status.item() == "infeasible"
    assert treeopt.counterfactuals(model, [[0, 1]], "yes").distance.item() == 0
