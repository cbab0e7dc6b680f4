"""Calling a model's own public methods on encoded rows."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from joblib import parallel_config

from treeopt.errors import TreeoptError, UnsupportedModelError
from treeopt.model.ensemble import Ensemble
from treeopt.model.labels import python_labels

_FILTERS = threading.RLock()  # all threads share one list of warning filters


class Predictor(NamedTuple):
    """A model, with the ensemble that was read from it. See `Reading` for the last two fields."""

    model: Any
    ensemble: Ensemble
    method: Callable[[Any], Any] | None
    takes_array: bool

    def predict(self, encoded: np.ndarray) -> np.ndarray:
        """The model's outputs, shape (rows, outputs)."""
        if self.method is None:
            return self.ensemble.predict_encoded(encoded)
        outputs = self._call(self.method, encoded)
        if self.ensemble.is_detector:
            outputs = np.column_stack([-outputs, outputs])
        elif isinstance(outputs, list):  # a classifier has one array for each of several targets
            outputs = np.hstack(outputs)
        return np.asarray(outputs, np.float64).reshape(len(encoded), -1)

    def decide(self, encoded: np.ndarray) -> np.ndarray:
        """The index of the class that a classifier predicts for each row."""
        if self.method is None:
            return self.ensemble.decide_encoded(encoded)
        if not (hasattr(self.model, "predict_proba") or self.ensemble.is_detector):
            return self.predict(encoded).argmax(axis=1)  # a bare booster returns no labels
        labels = np.reshape(self._call(self.model.predict, encoded), (len(encoded), -1))
        if labels.shape[1] > 1:  # nor does LightGBM under a custom objective
            return labels.argmax(axis=1)
        index = {label: index for index, label in enumerate(self.ensemble.classes or ())}
        return np.array([index[label] for label in python_labels(labels[:, 0])], np.intp)

    def _call(self, method: Callable[[Any], Any], encoded: np.ndarray) -> Any:
        # A frame costs more than the prediction itself. CatBoost locks the array that it gets.
        skips_frame = self.takes_array and self.ensemble.form.columns is not None
        rows = np.array(encoded, np.float64) if skips_frame else self.ensemble.to_input(encoded)
        failure = f"This {type(self.model).__name__} failed on rows that treeopt made for it"
        # One thread adds up a forest's trees in a repeatable order, and starts at once.
        with library_errors(failure), no_warnings(), parallel_config(backend="sequential"):
            return method(rows)


@contextmanager
def no_warnings() -> Iterator[None]:
    """Silence a library's warnings about rows that the user never passed."""
    with _FILTERS, warnings.catch_warnings():
        warnings.resetwarnings()  # a forest installs every filter anew for each tree
        warnings.simplefilter("ignore")
        yield


@contextmanager
def library_errors(failure: str) -> Iterator[None]:
    """Turn whatever a model's library raises into a refusal."""
    try:
        yield
    except (TreeoptError, MemoryError, Warning):
        raise
    except Exception as error:
        raise UnsupportedModelError(
            f"{failure} ({type(error).__name__}: {str(error).strip():.300}). Pass its training "
            "rows as `data`; if that does not help, please report this with the library's version."
        ) from error
