"""Tables with a row for each answer: some columns about the answer, then its inputs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from treeopt.compiler.kinds import Kinds
from treeopt.errors import InputError
from treeopt.model.feature import Feature
from treeopt.solve.result import Result, encoded_inputs

PRINT_PREFIX = " "  # It does not show, but keeps any feature's name apart from the other columns.


def input_labels(names: Iterable[Hashable], taken: Iterable[Hashable], prefix: str) -> list[Any]:
    """The inputs' column labels, which must differ from the other columns'."""
    labels = [f"{prefix}{name}" if prefix else name for name in names]
    for label in set(taken).intersection(labels):
        raise InputError(
            f"The feature {label!r} is named like a column of the result. "
            'Pass prefix="x_", or any other text, to put before the names of the inputs.'
        )
    return labels


def answer_frame(
    about: Mapping[Any, Any],
    features: Sequence[Feature],
    kinds: Kinds,
    x: np.ndarray,
    prefix: str,
    chosen: np.ndarray | None = None,
) -> pd.DataFrame:
    """`x` holds the encoded inputs of the `chosen` features, or of all; NaN where there is none."""
    indices = range(len(features)) if chosen is None else chosen.tolist()
    labels = input_labels((features[index].name for index in indices), about, prefix)
    columns = dict(about)
    for label, index, values in zip(labels, indices, x.T, strict=True):
        columns[label] = _column(features[index].categories, kinds, index, values)
    frame = pd.DataFrame(dict(enumerate(columns.values())))
    frame.columns = pd.Index(list(columns), tupleize_cols=False)
    return frame


def results_frame(about: Mapping[Any, Any], results: Sequence[Result], prefix: str) -> pd.DataFrame:
    if not results:
        return pd.DataFrame(about)
    about = {**about, "status": [str(result.status) for result in results]}
    return answer_frame(about, *encoded_inputs(results), prefix)


def _column(labels: tuple | None, kinds: Kinds, feature: int, values: np.ndarray) -> Any:
    """Labels become categories. Whole numbers stay so, in a nullable dtype if some are missing."""
    is_missing = np.isnan(values)
    if labels is not None:
        codes = np.where(is_missing, -1, values).astype(np.intp)
        return pd.Categorical.from_codes(codes, pd.Index(labels, tupleize_cols=False))
    if kinds.integer[feature] and not (np.abs(values) >= 2.0**63).any():
        is_boolean = kinds.boolean[feature]
        if is_missing.any():
            return pd.array(values, pd.BooleanDtype() if is_boolean else pd.Int64Dtype())
        return values.astype(bool if is_boolean else np.int64)
    return values
