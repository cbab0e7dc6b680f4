"""Which reader takes which model. Classes are known by name, so no library is imported here."""

import os
from collections.abc import Container
from importlib import import_module
from typing import Any

from treeopt.adapters.reading import Given, Reading, unfitted
from treeopt.errors import UnsupportedModelError

_READERS = {
    "xgboost.reader.read_booster": "xgboost.Booster",
    "xgboost.reader.read_wrapper": "xgboost.XGBModel xgboost.XGBClassifier xgboost.XGBRanker",
    "lightgbm.reader.read_booster": "lightgbm.Booster",
    "lightgbm.reader.read_wrapper": "lightgbm.LGBMModel lightgbm.LGBMClassifier "
    "lightgbm.LGBMRanker lightgbm.LGBMRegressor",
    "catboost.reader.read_model": "catboost.CatBoost catboost.CatBoostRegressor "
    "catboost.CatBoostClassifier catboost.CatBoostRanker",
    "sklearn.forests.read_tree": "sklearn.DecisionTreeRegressor sklearn.DecisionTreeClassifier",
    "sklearn.forests.read_optimal_tree": "treeopt.OptimalTreeClassifier "
    "treeopt.OptimalTreeRegressor",
    "sklearn.forests.read_forest": "sklearn.ForestRegressor sklearn.ForestClassifier",
    "sklearn.forests.read_isolation_forest": "sklearn.IsolationForest",
    "sklearn.boosting.read_gradient_boosting": "sklearn.GradientBoostingRegressor "
    "sklearn.GradientBoostingClassifier",
    "sklearn.boosting.read_histogram_boosting": "sklearn.HistGradientBoostingRegressor "
    "sklearn.HistGradientBoostingClassifier",
    "sklearn.boosting.read_adaboost": "sklearn.AdaBoostClassifier",
    "sklearn.meta.read_bagging": "sklearn.BaggingRegressor sklearn.BaggingClassifier",
    "sklearn.meta.read_voting": "sklearn.VotingRegressor sklearn.VotingClassifier",
    "sklearn.meta.read_stacking": "sklearn.StackingRegressor sklearn.StackingClassifier",
    "sklearn.calibration.read_calibrated": "sklearn.CalibratedClassifierCV",
    "sklearn.calibration.read_thresholded": "sklearn.FixedThresholdClassifier "
    "sklearn.TunedThresholdClassifierCV",
    "sklearn.meta.read_multi_output": "sklearn.MultiOutputRegressor",
    "sklearn.meta.read_search": "sklearn.BaseSearchCV",
    "sklearn.meta.read_frozen": "sklearn.FrozenEstimator",
    "sklearn.target.read_transformed_target": "sklearn.TransformedTargetRegressor",
    "pipeline.reader.read_pipeline": "sklearn.Pipeline imblearn.Pipeline",
    "interpret.read_model": "interpret.ExplainableBoostingRegressor "
    "interpret.ExplainableBoostingClassifier interpret.DPExplainableBoostingRegressor "
    "interpret.DPExplainableBoostingClassifier",
}
READERS = {kind: reader for reader, kinds in _READERS.items() for kind in kinds.split()}

_REASONS = {
    "sklearn.AdaBoostRegressor": "it predicts a weighted median of its trees, which is not a sum. "
    "GradientBoostingRegressor is the nearest model that is",
    "lightgbm.CVBooster": "it holds one model per fold. Pass one of its `boosters`",
}
_PLAIN_WRAPPERS = ("FrozenEstimator", "FixedThresholdClassifier")
# How a file is loaded, by the endings that it usually has.
_LOADERS = {
    (".json", ".ubj", ".model", ".bst", ".xgb"): "xgboost.Booster(model_file={!r})",
    (".txt", ".model", ".lgb"): "lightgbm.Booster(model_file={!r})",
    (".cbm",): "catboost.CatBoostRegressor().load_model({!r}), or with CatBoostClassifier",
    (".pkl", ".pickle", ".joblib", ".sav"): "joblib.load({!r}), if you trust the file",
}
PREDICTING = ("predict", "predict_proba", "decision_function", "score_samples")


def kind_of(model: Any, known: Container[str], methods: tuple[str, ...]) -> str | None:
    """The nearest of a model's classes that is `known`, as "library.Class".

    Raises if one of `methods` was replaced on the way there, as the model then does something else.
    """
    replaced = [name for name in methods if name in getattr(model, "__dict__", ())]
    for ancestor in type(model).__mro__:
        kind = _name(ancestor)
        if kind in known:
            if replaced:
                raise UnsupportedModelError(
                    f"{type(model).__name__} overrides `{replaced[0]}` of {ancestor.__name__}, so "
                    f"treeopt cannot know what it computes. Use a plain {ancestor.__name__}."
                )
            return kind
        replaced += [name for name in methods if name in vars(ancestor)]
    return None


def is_sklearn(estimator: Any) -> bool:
    return _name(type(estimator)).startswith("sklearn.")


def read_model(model: Any, given: Given) -> Reading:
    """Read any supported model."""
    if isinstance(model, str | os.PathLike):
        raise _not_loaded(os.fsdecode(model))
    kind = kind_of(model, READERS, PREDICTING)
    if kind is None:
        name = f"The class {model.__name__}" if isinstance(model, type) else type(model).__name__
        reason = _REASONS.get(
            _name(type(model)),
            "treeopt reads fitted tree models of xgboost, LightGBM, CatBoost, scikit-learn and "
            "interpret. Other trees can be brought in with `Ensemble.from_arrays`",
        )
        raise UnsupportedModelError(f"{name} is not supported: {reason}.")
    if kind.startswith(("sklearn", "imblearn", "interpret", "treeopt")) and not _is_fitted(model):
        raise unfitted(model)
    module, function = READERS[kind].rsplit(".", 1)
    reading = getattr(import_module(f"treeopt.adapters.{module}"), function)(model, given)
    # A foreign subclass may have private methods that treat a frame in their own way.
    is_foreign = not kind.startswith(type(model).__module__.partition(".")[0] + ".")
    return reading._replace(takes_array=False) if is_foreign else reading


def read_member(model: Any, given: Given, place: str) -> Reading:
    """Read a model within another, and name its place if it is refused."""
    try:
        reading = read_model(model, given)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"In {place}: {error}") from None
    if reading.ensemble.derived:
        raise UnsupportedModelError(
            f"In {place}, a pipeline computes columns. Make that the first step of a pipeline "
            "around the whole model."
        )
    return reading


def _not_loaded(path: str) -> UnsupportedModelError:
    likely = [call for endings, call in _LOADERS.items() if path.lower().endswith(endings)]
    calls = "; or ".join(call.format(path[:200]) for call in likely or _LOADERS.values())
    return UnsupportedModelError(
        f"treeopt takes a fitted model, not a path or a name. Load it first: {calls}. For a "
        "feature's own value, write treeopt.feature(name)."
    )


def _name(ancestor: type) -> str:
    return f"{ancestor.__module__.partition('.')[0]}.{ancestor.__name__}"


def _is_fitted(model: Any) -> bool:
    """A wrapper with no fitted attributes of its own is judged by the model inside it."""
    is_wrapper = "steps" in vars(model) or type(model).__name__ in _PLAIN_WRAPPERS
    return is_wrapper or any(name.endswith("_") for name in vars(model))
