"""Every name in the tables of docs/models.md is fitted, and is read or refused as they say."""

import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import catboost
import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn.base import clone
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators
from support.adapter_oracle import LABELS, sample
from support.models import QUIET_CATBOOST

import treeopt
from treeopt.adapters.registry import READERS

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
CLASSES = {}
if find_spec("interpret"):
    CLASSES |= vars(import_module("interpret.glassbox")) | vars(import_module("interpret.privacy"))
if find_spec("imblearn"):
    CLASSES |= vars(import_module("imblearn.ensemble"))
    CLASSES["imblearn.Pipeline"] = import_module("imblearn.pipeline").Pipeline
CLASSES |= dict(all_estimators()) | vars(lgb) | vars(catboost)
CLASSES |= {name: getattr(xgb, name) for name in xgb.__all__ if name.startswith(("XGB", "Booster"))}
CLASSES |= {name: getattr(treeopt, name) for name in treeopt.__all__ if name.startswith("Optimal")}
QUIET = QUIET_CATBOOST | {"iterations": 3}
X, y = sample()
LABEL = 1 * (y > 0)
pytestmark = pytest.mark.filterwarnings("ignore")


def table(heading):
    """The names in backticks in each cell of a section's table."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    return [[re.findall("`(.+?)`", cell) for cell in row] for row in rows[2:]]


def build(name, **options):
    if name not in CLASSES:
        pytest.skip(f"The installed libraries have no {name}.")
    kind = "Classifier" if re.search("Classifier|imblearn", name) else "Regressor"
    inner = CLASSES[f"DecisionTree{kind}"]()
    scaler, grid = CLASSES["StandardScaler"](), {"max_depth": [2, 3]}
    arguments = {
        "Voting|Stacking|Pipeline": [[("tree", inner)]],
        "SearchCV": [inner, grid],
        "Transformed|MultiOutput|Calibrated|Threshold.|FromModel|RFE": [inner],
        "Frozen": [clone(inner).fit(X, LABEL)],
        "ColumnTransformer": [[("scaler", scaler, [0, 2])]],
        "FeatureUnion": [[("scaler", scaler)]],
    }
    given = next((value for pattern, value in arguments.items() if re.search(pattern, name)), [])
    if name.startswith("CatBoost"):
        return CLASSES[name](QUIET) if name == "CatBoost" else CLASSES[name](**QUIET | options)
    model = CLASSES[name](*given)
    small = {"n_estimators": 3, "max_iter": 3, "voting": "soft", "k": 2, "features": "all"}
    small |= {"n_jobs": 1, "max_depth": 2, "outer_bags": 1, "max_rounds": 3, "interactions": 0}
    small |= {"cv": 2, "thresholds": 5}
    own = {key: small[key] for key in small.keys() & model.get_params(deep=False).keys()}
    return model.set_params(**own | options) if own or options else model


def fitted(name):
    if name == "xgboost.Booster":
        return fitted("XGBRegressor").get_booster()
    if name == "lightgbm.Booster":
        return fitted("LGBMRegressor").booster_
    group = np.arange(len(X)) // 20
    ranked = {"XGB": {"qid": group}, "LGB": {"group": [20] * 12}, "Cat": {"group_id": group}}
    target = np.column_stack([y, y]) if name == "MultiOutputRegressor" else LABEL
    return build(name).fit(X, target, **(ranked[name[:3]] if "Ranker" in name else {}))


SUPPORTED = [(name, methods[0]) for _, names, methods in table("Models") for name in names]


@pytest.mark.parametrize(("name", "method"), SUPPORTED)
def test_supported_model(name, method):
    model = fitted(name)
    own = getattr(model, method)(xgb.DMatrix(X) if name == "xgboost.Booster" else X)
    assert np.ptp(own) > 0
    np.testing.assert_allclose(treeopt.Ensemble.from_model(model).predict(X), own, atol=1e-6)


def test_every_reader_is_documented():
    models = [CLASSES.get(name.rpartition(".")[2]) for name, _ in SUPPORTED]
    documented = {ancestor.__name__ for model in models if model for ancestor in model.__mro__}
    documented |= {name for name, _ in SUPPORTED}  # also those that are not installed
    assert {kind.split(".")[1] for kind in READERS} <= documented


@pytest.mark.parametrize("name", [name for _, names in table("Pipelines") for name in names])
def test_supported_step(name):
    rows = X.mask(X > 1) if name == "MissingIndicator" else X
    model = make_pipeline(build(name), build("DecisionTreeRegressor")).fit(rows, y)
    own = model.predict(rows)
    assert np.ptp(own) > 0
    np.testing.assert_allclose(treeopt.Ensemble.from_model(model).predict(rows), own)


class Subclass(xgb.XGBRegressor):
    def predict(self, X):
        return -super().predict(X)


def refused(name):
    if name.startswith('"'):
        return name.strip('"')
    if name == "TargetBorderCount":
        twice = [f"Borders:TargetBorderCount={count}" for count in (1, 3)]
        words = sample(LABELS)[0]
        model = build("CatBoostRegressor", cat_features=["b"], simple_ctr=twice)
        return model.fit(words, y + words["b"].cat.codes)
    if name == "text_features":
        words = sample(LABELS)[0].astype({"b": str})
        bags = [{"dictionary_id": "Word", "occurrence_lower_bound": "1"}]
        options = {name: ["b"], "feature_calcers": ["BoW"], "dictionaries": bags}
        return build("CatBoostRegressor", **options).fit(words, words["b"].str.len())
    in_front = lambda step: make_pipeline(step, build("DecisionTreeRegressor"))  # noqa: E731
    if name == "PowerTransformer(exp=3)":
        cubes = pytest.importorskip("feature_engine.transformation").PowerTransformer(exp=3)
        return in_front(cubes).fit(X, y)
    special = {
        'booster="gblinear"': build("XGBRegressor", booster="gblinear"),
        "linear_tree=True": build("LGBMRegressor", linear_tree=True),
        'voting="hard"': build("VotingClassifier", voting="hard"),
        "passthrough=True": build("StackingRegressor", passthrough=True),
        "final_estimator=DecisionTreeRegressor()": build(
            "StackingRegressor", final_estimator=build("DecisionTreeRegressor")
        ),
        "init=LinearRegression()": build(
            "GradientBoostingRegressor", init=build("LinearRegression")
        ),
        "refit=False": build("GridSearchCV", refit=False),
        "FunctionTransformer(np.sin)": build("FunctionTransformer", func=np.sin),
        "subclass": Subclass(n_estimators=1),
    }
    model = special[name] if name in special else build(name)
    return (
        in_front(model) if hasattr(model, "transform") and not hasattr(model, "predict") else model
    ).fit(X, LABEL)


@pytest.mark.parametrize("name", [name for row in table("What is refused") for name in row[0]])
def test_refused_model(name):
    with pytest.raises(treeopt.UnsupportedModelError):
        treeopt.optimize(refused(name), data=X if name.startswith("Power") else None)


@pytest.mark.parametrize(
    "name", [name for name, _ in SUPPORTED if not re.search(r"\.|Frozen", name)]
)
def test_unfitted_model(name):
    with pytest.raises(treeopt.UnsupportedModelError, match="not fitted"):
        treeopt.optimize(build(name))


@pytest.mark.parametrize("model", [None, xgb.XGBRegressor, xgb.Booster()])
def test_what_is_no_model(model):
    with pytest.raises(treeopt.TreeoptError):
        treeopt.Ensemble.from_model(model)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("C:\\models\\price.json", "xgboost.Booster(model_file='C:\\\\models\\\\price.json')"),
        (Path("Price.CBM"), "load_model('Price.CBM')"),
        ("price", "joblib.load('price')"),
    ],
)
def test_a_path_is_told_how_to_load_it(path, shown):
    with pytest.raises(treeopt.UnsupportedModelError, match=re.escape(shown)):
        treeopt.optimize(path)


def test_no_reader_imports_an_optional_library():
    modules = {f"treeopt.adapters.{reader.rpartition('.')[0]}" for reader in READERS.values()}
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert modules <= set(loaded)
    optional = "catboost category_encoders feature_engine imblearn interpret lightgbm xgboost"
    assert not set(optional.split()) & set(loaded)
