"""A model wired to the features of a problem."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from treeopt.adapters import Fitted
from treeopt.compiler.space import Space
from treeopt.errors import InputError


class Source:
    """One model, with the problem's feature that each of its columns reads.

    A model that appears with different inputs fixed is several sources.
    """

    def __init__(self, space: Space, fitted: Fitted, pinned: dict[int, int]) -> None:
        """`pinned` maps features to the copies that this source reads in their place."""
        self.fitted, self.trees = fitted, fitted.ensemble.trees
        self.columns = space.tree_columns(fitted)
        self._codes: dict[int, np.ndarray] = {}
        if len(space.models) != 1 or fitted is not space.models[0][1]:
            for column, own in enumerate(fitted.ensemble.features):
                labels = space.features[self.columns[column]].categories
                if (labels is None) != (own.categories is None):
                    raise InputError(f"The models disagree on whether {own.name!r} is a category.")
                if labels != own.categories:
                    codes = {label: code for code, label in enumerate(own.categories or ())}
                    self._codes[column] = np.array([codes.get(k, -1.0) for k in labels or ()])
        for feature, copy in pinned.items():
            if feature not in self.columns:
                raise InputError(
                    f"This model does not read {space.names[feature]!r}: cannot fix it."
                )
            self.columns[self.columns == feature] = copy

    def split_nodes(self, categorical: bool) -> np.ndarray:
        """The nodes with a split of one kind."""
        trees = self.trees
        return np.flatnonzero((trees.left >= 0) & ((trees.subset >= 0) == categorical))

    def thresholds(self, feature: int) -> np.ndarray:
        """Those of the splits on one of the problem's numbers."""
        features, thresholds = self._by_feature
        return thresholds[slice(*features.searchsorted([feature, feature + 1]))]

    @cached_property
    def _by_feature(self) -> tuple[np.ndarray, np.ndarray]:
        nodes = self.split_nodes(categorical=False)
        features = self.columns[self.trees.feature[nodes]]
        order = features.argsort()
        return features[order], self.trees.threshold[nodes[order]]

    def recode(self, column: int, values: np.ndarray) -> np.ndarray:
        """The problem's encoded values for a column, in the model's own codes."""
        if column not in self._codes:
            return values
        is_missing = np.isnan(values)
        codes = self._codes[column][np.where(is_missing, 0, values).astype(np.intp)]
        if (codes[~is_missing] < 0).any():
            name = self.fitted.ensemble.features[column].name
            raise InputError(f"This model does not know the label chosen for {name!r}.")
        return np.where(is_missing, np.nan, codes)

    def encoded(self, x: np.ndarray) -> np.ndarray:
        """The problem's inputs, shape (points, features), as the model's encoded rows."""
        rows = x.take(self.columns[: len(self.fitted.ensemble.features)], axis=1)
        for column in self._codes:
            rows[:, column] = self.recode(column, rows[:, column])
        return rows

    def predict(self, x: np.ndarray) -> np.ndarray:
        """The model's own outputs, shape (points, outputs)."""
        return np.asarray(self.fitted.predict(self.encoded(x)), np.float64)


def thresholds_of(sources: Iterable[Source], feature: int) -> np.ndarray:
    """The distinct thresholds of some sources on one of the problem's numbers, in rising order."""
    return np.unique(np.concatenate([[], *(source.thresholds(feature) for source in sources)]))
