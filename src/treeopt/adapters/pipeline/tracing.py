"""Following each input column through a pipeline's transformers, without running them."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from treeopt.adapters.pipeline.monotone import direction_of
from treeopt.adapters.pipeline.stages import Stage
from treeopt.adapters.reading import accepts_missing
from treeopt.adapters.registry import is_sklearn, kind_of
from treeopt.errors import UnsupportedModelError
from treeopt.model.labels import holds_times, python_labels
from treeopt.model.ranges import is_missing


def _kinds(names: str) -> set[str]:
    return {f"sklearn.{name}" for name in names.split()}


AFFINE = _kinds("StandardScaler MinMaxScaler MaxAbsScaler RobustScaler")
CURVED = _kinds("PowerTransformer QuantileTransformer")
FUNCTION = "sklearn.FunctionTransformer"

_Path = tuple[tuple[Stage, int], ...]  # the stages that a column passed, and its place in each
Sample = Callable[..., Any]  # gives a step's input for encoded rows, or by default for one row


class Column(NamedTuple):
    """A column within a pipeline, which is a function of one input column."""

    source: int
    path: _Path = ()
    discrete: bool = False  # it depends only on the source's label or bin
    holds_nan: bool = True  # a missing source is still NaN here


class InputColumn:
    """What the steps of a pipeline do with one of its input columns."""

    def __init__(self) -> None:
        self.labels: dict[Hashable, None] = {}  # known to its encoders, in their order
        self.is_encoded = False
        self.binnings: list[tuple[_Path, int]] = []  # the way to each bin index, and its count
        self.accepts_missing = True
        self.accepts_unseen = True  # labels that its encoders were not fitted on
        self.missing_is_none = False
        self.holds_objects = False  # an encoder was fitted on it with the dtype object
        self.fill: Any = None  # the constant that an imputer puts in
        self.marker: Any = None  # what an imputer takes for missing, if that is not NaN


class Tracer:
    """Walks a pipeline's steps. Each method takes a step's input columns and gives its output."""

    def __init__(self, sources: list[InputColumn], unknown: Callable[..., list[Column]]) -> None:
        """`unknown` is the method for a step of another library's class."""
        self.sources, self._unknown = sources, unknown

    def steps(
        self, steps: Sequence[tuple[str, Any]], columns: list[Column], sample: Sample, within: str
    ) -> list[Column]:
        for name, step in steps:
            columns = self.step(step, columns, sample, f"{within}{name}")
            sample = _after(step, sample)
        return columns

    def step(self, step: Any, columns: list[Column], sample: Sample, place: str) -> list[Column]:
        if is_skipped(step):
            return columns
        kind = kind_of(step, _METHODS, ("transform",))
        if kind is None and not is_sklearn(step):
            return self._unknown(step, columns, sample, place)
        if kind is None:
            raise refusal(
                step,
                place,
                "it mixes columns, or is not known to map each column on its own. Optimise the "
                "steps after it, whose features are its outputs",
            )
        return _METHODS[kind](self, step, columns, sample, place)

    def pipeline(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        return self.steps(step.steps, columns, sample, f"{place}__")

    def frozen(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        return self.step(step.estimator, columns, sample, place)

    def branches(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        if step.transformer_weights:
            raise refusal(step, place, "it has transformer_weights, which trees do not need")
        is_union = hasattr(step, "transformer_list")
        result = []
        for name, branch, *_ in step.transformer_list if is_union else step.transformers_:
            chosen = range(len(columns)) if is_union else step._transformer_to_input_indices[name]
            if branch != "drop" and len(chosen):
                own = sample if is_union else _selected(chosen, sample)
                result += self.step(branch, [columns[i] for i in chosen], own, f"{place}__{name}")
        return result

    def scaler(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        least = math.ulp(0) if getattr(step, "method", None) == "box-cox" else -math.inf
        if not getattr(step, "standardize", False):
            return _through(Stage(step, sample, place, least=least), columns)
        # A power transform's own scaler raises where the power overflows, so they are taken apart.
        power = copy.copy(step)
        power.standardize, power._sklearn_output_config = False, {"transform": "default"}
        return self.steps([("", power), ("", step._scaler)], columns, sample, place)

    def function(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        if step.validate:
            self._refuse_nan(columns)
        if step.func is None:
            return columns
        try:
            direction = direction_of(step.func, step.kw_args, -math.inf, math.inf)
        except TypeError as error:
            name = getattr(step.func, "__name__", step.func)
            raise refusal(step, place, f"{name} cannot be shown monotone, as {error}") from None
        return _through(Stage(step, sample, place, direction), columns) if direction else columns

    def binning(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        self._refuse_nan(columns)
        counts = getattr(step, "n_bins_", [2] * len(columns))
        ordinal = copy.copy(step)
        ordinal.encode, ordinal._sklearn_output_config = "ordinal", {"transform": "default"}
        for column, count in zip(
            _through(Stage(ordinal, sample, place), columns), counts, strict=True
        ):
            if not column.discrete:
                self.sources[column.source].binnings.append((column.path, count))
        is_one_hot = getattr(step, "encode", "ordinal") != "ordinal"
        return _discrete(columns, counts if is_one_hot else 1)

    def encoder(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        holds_nan = []
        for column, categories in zip(columns, step.categories_, strict=True):
            source, labels = self.sources[column.source], python_labels(categories)
            known = [label for label in labels if not is_missing(label)]
            if column.path and not column.discrete:
                raise refusal(step, place, "it encodes numbers that were transformed before it")
            if not column.discrete:
                source.labels |= dict.fromkeys(known)
                source.is_encoded = True
                source.accepts_unseen &= getattr(step, "handle_unknown", None) != "error"
                source.accepts_missing &= not holds_times(known)
                source.holds_objects |= categories.dtype == object
            source.missing_is_none |= any(label is None for label in labels)
            knows_missing = len(known) < len(labels)
            if not knows_missing and getattr(step, "handle_unknown", None) == "error":
                self._refuse_nan([column])
            code = getattr(step, "encoded_missing_value" if knows_missing else "unknown_value", 0)
            holds_nan.append(column.holds_nan and code != code)
        if hasattr(step, "_n_features_outs"):  # one-hot
            return _discrete(columns, step._n_features_outs)
        if getattr(step, "target_type_", None) == "multiclass":
            return _discrete(columns, len(step.classes_))
        return [Column(c.source, (), True, nan) for c, nan in zip(columns, holds_nan, strict=True)]

    def imputer(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        self._note_marker(step, columns, place)
        result = []
        for column, fill in zip(columns, python_labels(step.statistics_), strict=True):
            if step.strategy == "constant" and not column.discrete:
                self.sources[column.source].fill = fill
            if fill == fill or step.keep_empty_features:  # an empty column is dropped
                result.append(column._replace(holds_nan=False))
        if step.add_indicator:
            result += self.indicator(step.indicator_, columns, sample, place)
        return result

    def indicator(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        self._note_marker(step, columns, place)
        shown = step.features_.tolist()
        if step.error_on_new:
            self._refuse_nan([c for index, c in enumerate(columns) if index not in shown])
        return _discrete([columns[index] for index in shown], 1)

    def selector(self, step: Any, columns: list[Column], sample: Sample, place: str) -> Any:
        if not accepts_missing(step.transform, len(columns)):
            self._refuse_nan(columns)
        return [columns[index] for index in step.get_support(indices=True)]

    def _note_marker(self, step: Any, columns: list[Column], place: str) -> None:
        import pandas as pd

        marker = python_labels([step.missing_values])[0]
        if marker is not None and pd.isna(marker):
            return
        for column in columns:
            source = self.sources[column.source]
            if marker is None:
                source.missing_is_none = True
            elif not column.discrete:
                if column.path or source.marker not in (None, marker):
                    raise refusal(step, place, f"it looks for {marker!r} in transformed numbers")
                source.marker = marker
        if marker is not None:
            self._refuse_nan(columns)

    def _refuse_nan(self, columns: list[Column]) -> None:
        for column in columns:
            self.sources[column.source].accepts_missing &= not column.holds_nan


_METHODS: dict[str, Callable[..., list[Column]]] = {
    "sklearn.Pipeline": Tracer.pipeline,
    "imblearn.Pipeline": Tracer.pipeline,
    "sklearn.FrozenEstimator": Tracer.frozen,
    **dict.fromkeys(_kinds("ColumnTransformer FeatureUnion"), Tracer.branches),
    **dict.fromkeys(AFFINE | CURVED, Tracer.scaler),
    FUNCTION: Tracer.function,
    **dict.fromkeys(_kinds("KBinsDiscretizer Binarizer"), Tracer.binning),
    **dict.fromkeys(_kinds("OneHotEncoder OrdinalEncoder TargetEncoder"), Tracer.encoder),
    "sklearn.SimpleImputer": Tracer.imputer,
    "sklearn.MissingIndicator": Tracer.indicator,
    "sklearn.SelectorMixin": Tracer.selector,
}


def is_skipped(step: Any) -> bool:
    """imbalanced-learn's samplers act only while a pipeline is fitted."""
    is_sampler = hasattr(step, "fit_resample") and not hasattr(step, "transform")
    return step is None or isinstance(step, str) or is_sampler


def _through(stage: Stage, columns: list[Column]) -> list[Column]:
    return [c._replace(path=(*c.path, (stage, place))) for place, c in enumerate(columns)]


def _discrete(columns: list[Column], counts: Any) -> list[Column]:
    sources = np.repeat([column.source for column in columns], counts)
    return [Column(source, discrete=True, holds_nan=False) for source in sources.tolist()]


def _after(step: Any, sample: Sample) -> Sample:
    def run(*rows: np.ndarray) -> Any:
        return step.transform(copy.deepcopy(sample(*rows)))  # a step may be set to work in place

    one_row = cache(run)
    return sample if is_skipped(step) else lambda *rows: run(*rows) if rows else one_row()


def _selected(columns: Sequence[int], sample: Sample) -> Sample:
    from sklearn.utils import _safe_indexing

    return lambda *rows: _safe_indexing(sample(*rows), list(columns), axis=1)


def refusal(step: Any, place: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The pipeline's step {place!r}, {type(step).__name__}, is not supported: {reason}."
    )
