"""Checking a reading against the model's own predictions, on rows that sit on its thresholds."""

from collections.abc import Callable

import numpy as np

from treeopt.core.tolerances import LINK_ROUNDING
from treeopt.errors import UnsupportedModelError
from treeopt.model.ensemble import FLOAT32_MAX, Ensemble
from treeopt.model.outputs import is_linear

_ROWS = 64


def check_reading(
    ensemble: Ensemble, predict: Callable[[np.ndarray], np.ndarray], rounding: float
) -> None:
    """Raise unless the ensemble predicts what the model does, up to the model's rounding."""
    rows = _probe_rows(ensemble)
    own = predict(rows)
    scores = ensemble.scores(rows)
    least, most = scores - rounding, scores + rounding
    for index, output in enumerate(ensemble.outputs):
        low, high = output.highest(most, least), output.highest(least, most)
        size = np.abs(own[:, index]) + (ensemble.classes is not None)
        slack = 0.0 if is_linear(output) and ensemble.classes is None else 4 * LINK_ROUNDING * size
        is_right = (low - slack <= own[:, index]) & (own[:, index] <= high + slack)
        if not is_right.all():
            row = is_right.argmin()
            raise UnsupportedModelError(
                f"On a probe row the model predicts {own[row, index]}, but its trees as treeopt "
                f"read them give {output.evaluate(scores[row])}. It does something that treeopt "
                "does not know; please report this with the library's version."
            )


def _probe_rows(ensemble: Ensemble) -> np.ndarray:
    """Encoded rows of values on and just past the thresholds, with every kind of label and NaN."""
    trees, features = ensemble.trees, ensemble.features
    random = np.random.default_rng(0)
    is_numeric = (trees.left >= 0) & (trees.subset < 0) & (np.abs(trees.threshold) < FLOAT32_MAX)
    is_numeric &= trees.feature < len(features)
    thresholds = trees.threshold[is_numeric][np.argsort(trees.feature[is_numeric], kind="stable")]
    counts = np.bincount(trees.feature[is_numeric], minlength=len(features))
    shape = _ROWS, len(features)
    drawn = np.cumsum(counts) - counts + (random.random(shape) * counts).astype(np.intp)
    rows = np.where(counts > 0, np.append(thresholds, 0.0)[drawn], 1.0)
    rows = np.where(random.random(shape) < 0.5, rows, np.nextafter(rows, np.inf))
    narrow = ensemble.form.float32_columns()
    rows[:, narrow] = rows[:, narrow].astype(np.float32)
    rows[random.random(shape) < 0.05] = 0.0
    if ensemble.form.array_dtype.kind in "iu":
        rows = np.rint(rows)
    ends = np.array([(feature.low, feature.high) for feature in features]).T
    rows = np.where((ends[0] <= rows) & (rows <= ends[1]), rows, np.clip(1.0, *ends))
    for index, feature in enumerate(features):
        if feature.categories is not None:
            count = len(feature.categories)
            rows[:, index] = random.integers(count, size=_ROWS) if count else np.nan
            # The labels that only the user has named are the likeliest to be misread.
            for row, label in enumerate(feature.unseen[: _ROWS // 2]):
                rows[row, index] = feature.categories.index(label)
    takes_missing = np.array([feature.accepts_missing for feature in features])
    rows[(random.random(shape) < 0.1) & takes_missing] = np.nan
    for own in ensemble.derived:  # Drop the rows on which a computed column is no number.
        rows = rows[np.abs(own.formula.at(rows.T)) < FLOAT32_MAX]
    return rows
