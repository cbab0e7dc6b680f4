"""The scikit-learn regressor."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import check_array

from treeopt.errors import InputError
from treeopt.optimal_tree.estimator import OptimalTree

_LARGEST_TARGET = 1e150


class OptimalTreeRegressor(RegressorMixin, OptimalTree):
    """The regression tree of a given depth with the provably least squared error.

    Over all trees that split on a threshold or on a set of labels, it minimises ::

        squared error / squared error of a single leaf + alpha * splits

    on the training set. Without ``alpha``, that is ``1 - R**2``.

    Its parameters and attributes are those of `treeopt.OptimalTreeClassifier`, less
    ``criterion``, ``class_weight`` and ``classes_``. ``solver`` must be "search".

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> tree = OptimalTreeRegressor(max_depth=2).fit(X, y)
    >>> print(tree.status_, round(tree.score(X, y), 3))
    optimal 0.436
    """

    criterion = "squared_error"

    def _read_targets(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        if np.abs(y).max() > _LARGEST_TARGET:
            raise InputError(f"y passes {_LARGEST_TARGET:g}, so its squares overflow. Rescale it.")
        return y, 1.0

    def _summarise(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        # Averaging the differences from one target keeps the digits of targets far from 0.
        shares, first = weights / weights.sum(), targets[weights.argmax()]
        mean = first + shares @ (targets - first)
        return np.array([mean]), shares @ (targets - mean) ** 2

    def predict(self, X: Any) -> np.ndarray:
        """Return the weighted mean of the training targets in the leaf that each row reaches."""
        leaves = self.apply(X)
        return self.tree_.value[leaves, 0, 0]


DecisionTreeRegressor.register(OptimalTreeRegressor)  # as for the classifier
