"""What the two scikit-learn estimators share."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import joblib
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import validation
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted

from treeopt.backends import Backend, resolve_backend
from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run, Status, relative_gap
from treeopt.errors import InputError, Interrupted
from treeopt.optimal_tree.export import to_sklearn
from treeopt.optimal_tree.inputs import encode, read_labels
from treeopt.optimal_tree.orderings import Sample, make_orderings
from treeopt.optimal_tree.program import solve_program
from treeopt.optimal_tree.rounding import Part
from treeopt.optimal_tree.search import search
from treeopt.optimal_tree.state import UNLIMITED
from treeopt.optimal_tree.training import Solver, Trained, train
from treeopt.optimal_tree.wording import as_text, in_words
from treeopt.plotting.trees import plot_tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_DEPTH = 64
_MOST_PLOTTED_LABELS = 12  # in one box

_validate_data: Callable[..., Any]
if hasattr(validation, "validate_data"):
    _validate_data, _FINITE = validation.validate_data, "ensure_all_finite"
else:  # scikit-learn 1.5
    _validate_data, _FINITE = BaseEstimator._validate_data, "force_all_finite"
_NUMBERS = {"dtype": np.float64, _FINITE: "allow-nan"}


class OptimalTree(BaseEstimator, ABC):
    """A subclass reads its targets, and says what a node holds."""

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "max_depth": [Interval(Integral, 1, MAX_DEPTH, closed="both")],
        "min_samples_leaf": DecisionTreeClassifier._parameter_constraints["min_samples_leaf"],
        "alpha": [Interval(Real, 0, None, closed="left")],
        "min_weight_fraction_leaf": [Interval(Real, 0, 0.5, closed="both")],
        "max_leaf_nodes": [Interval(Integral, 2, None, closed="left"), None],
        "categorical_features": ["array-like", StrOptions({"from_dtype"}), None],
        "time_limit": [Interval(Real, 0, math.inf, closed="both"), None],
        "solver": [StrOptions({"search", "gurobi", "scip"}), Backend],
        "n_jobs": [
            Interval(Integral, None, -1, closed="right"),
            Interval(Integral, 1, None, closed="left"),
            None,
        ],
        "progress": ["boolean", None],
    }
    criterion: str

    def __init__(
        self,
        max_depth: int = 3,
        min_samples_leaf: int | float = 1,
        alpha: float = 0.0,
        *,
        max_leaf_nodes: int | None = None,
        min_weight_fraction_leaf: float = 0.0,
        categorical_features: Any = "from_dtype",
        time_limit: float | None = 60.0,
        solver: str | Backend = "search",
        n_jobs: int | None = -1,
        progress: bool | None = None,
    ) -> None:
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.alpha = alpha
        self.max_leaf_nodes = max_leaf_nodes
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.categorical_features = categorical_features
        self.time_limit = time_limit
        self.solver = solver
        self.n_jobs = n_jobs
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _more_tags(self) -> dict[str, bool]:  # for scikit-learn 1.5
        return {"allow_nan": True}

    @abstractmethod
    def _read_targets(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        """The targets of a `Sample`, and what each row's weight is multiplied by."""

    @abstractmethod
    def _summarise(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        """The value and the impurity of a node with these rows."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the optimal tree.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Finite numbers, labels and missing values.
        y : array-like of shape (n_samples,)
        sample_weight : array-like of shape (n_samples,), optional
            The weight of each row's loss. Rows of weight 0 are left out, and so do not count
            towards ``min_samples_leaf``.
        """
        self._validate_params()
        clock = Clock(self.time_limit)
        if self.criterion != "misclassification" and self.solver != "search":
            raise InputError(
                f'The mixed-integer model counts errors, and has no criterion="{self.criterion}". '
                'Use solver="search".'
            )
        self.__dict__.pop("tree_", None)  # A fit that fails leaves no old tree with new labels.
        sample = self._read_sample(X, y, sample_weight)
        depth, min_rows = int(self.max_depth), self._min_rows(len(sample.targets))
        try:
            orderings = make_orderings(sample, self.categories_, depth, min_rows)
            whole = Part(
                orderings.values,
                sample.targets,
                sample.weights,
                self.criterion,
                depth=depth,
                max_splits=int(self.max_leaf_nodes) - 1 if self.max_leaf_nodes else UNLIMITED,
                min_rows=min_rows,
                min_share=float(self.min_weight_fraction_leaf),
            )
            status, tree, ranks, objective, bound = self._train(whole, clock)
        except KeyboardInterrupt:
            raise Interrupted from None

        self.tree_, self.left_categories_ = to_sklearn(
            tree, sample, ranks, orderings.column, self.categories_, self._summarise
        )
        self.n_outputs_, self.restricted_features_ = 1, orderings.restricted
        self._had_missing = sample.incomplete
        self.status_, self.objective_, self.bound_ = status, objective, bound
        self.gap_ = relative_gap(self.objective_, self.bound_)
        if self.status_ == Status.INTERRUPTED:
            raise Interrupted(self)
        if self.status_ != Status.OPTIMAL:
            warnings.warn(
                f"The tree is not proved optimal: the fit stopped at its {self.status_} with an "
                f"objective of {self.objective_:.6g} and a bound of {self.bound_:.6g}. Raise "
                "time_limit, or lower max_depth.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _read_sample(self, X: Any, y: Any, sample_weight: Any) -> Sample:
        X, self.categories_ = read_labels(X, self.categorical_features)
        X, y = _validate_data(self, X, y, **_NUMBERS)
        targets, factors = self._read_targets(y)
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64)
        for name, values in (("sample_weight", weights), ("class_weight", factors)):
            if not (np.isfinite(values) & (values >= 0)).all():
                raise InputError(f"{name} must be finite and not negative.")
        weights = weights * factors
        if not 0 < weights.sum() < math.inf:
            raise InputError("The weights must not all be zero, and their sum must be finite.")
        if not weights.all():
            X, targets, weights = (array[weights > 0] for array in (X, targets, weights))
        columns = np.ascontiguousarray(X.T)
        return Sample(columns, np.isnan(columns.max(axis=1)), targets, weights)

    def _train(self, whole: Part, clock: Clock) -> Trained:
        solver: Solver = search
        if self.solver != "search":
            solver = partial(solve_program, backend=resolve_backend(self.solver))
        with Progress(self.progress) as progress:
            run = Run(clock, joblib.effective_n_jobs(self.n_jobs), progress=progress)
            return train(whole, float(self.alpha), solver, run)

    def _min_rows(self, rows: int) -> int:
        least = self.min_samples_leaf
        return min(int(least) if isinstance(least, Integral) else math.ceil(least * rows), rows)

    def apply(self, X: Any) -> np.ndarray:
        """Return the index in ``tree_`` of the leaf that each row reaches."""
        return self._paths(X)[-1]

    def decision_path(self, X: Any) -> sparse.csr_matrix:
        """Return a matrix of shape (n_samples, n_nodes) with 1 where a row passes a node."""
        paths = np.stack(self._paths(X), axis=1)
        moved = np.diff(paths, axis=1, prepend=-1) != 0
        entries = np.ones(moved.sum(), np.intp), (moved.nonzero()[0], paths[moved])
        return sparse.csr_matrix(entries, shape=(len(paths), self.tree_.node_count))

    def _paths(self, X: Any) -> list[np.ndarray]:
        """For each level, the node that each row has reached."""
        check_is_fitted(self, "tree_")
        names = list(getattr(self, "feature_names_in_", ()))
        given = {name for name in getattr(X, "columns", ()) if isinstance(name, str)}
        if names and given.issuperset(names):
            X = X[names]
        if not given or given.issuperset(names):  # Otherwise scikit-learn lists the absent ones.
            X = encode(X, self.categories_)
        X = _validate_data(self, X, reset=False, **_NUMBERS)
        tree, rows = self.tree_, np.arange(len(X))
        own = np.arange(tree.node_count)
        at_leaf = tree.children_left < 0
        left, right = np.where(at_leaf, own, (tree.children_left, tree.children_right))
        feature = np.where(at_leaf, 0, tree.feature)
        left_codes = {
            index: np.flatnonzero(self._sends_left(index, self.categories_[feature[index]]))
            for index in self.left_categories_
        }
        paths = [np.zeros(len(X), np.intp)]
        for _ in range(tree.max_depth):
            node = paths[-1]
            value = X[rows, feature[node]]
            goes_left = value <= tree.threshold[node]
            goes_left |= np.isnan(value) & (tree.missing_go_to_left[node] > 0)
            for index, codes in left_codes.items():
                here = node == index
                goes_left[here] = np.isin(value[here], codes)
            paths.append(np.where(goes_left, left[node], right[node]))
        return paths

    def _sends_left(self, node: int, labels: Iterable[Hashable]) -> list[bool]:
        """Whether a split on a category sends each of these labels left."""
        left = set(self.left_categories_[node])
        return [label in left for label in labels]

    def get_depth(self) -> int:
        """Return the most splits on the way to any leaf."""
        check_is_fitted(self, "tree_")
        return int(self.tree_.max_depth)

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        check_is_fitted(self, "tree_")
        return int(self.tree_.n_leaves)

    def export_text(self, feature_names: Any = None) -> str:
        """Return the tree as text, in the user's own labels and with the side of missing values."""
        check_is_fitted(self, "tree_")
        return as_text(in_words(self, feature_names))

    def plot(self, ax: "Axes | None" = None, feature_names: Any = None) -> "Axes":
        """Draw the tree in the words of ``export_text``, and return the axes.

        A set of more than 12 labels is cut short.
        """
        check_is_fitted(self, "tree_")
        return plot_tree(in_words(self, feature_names, _MOST_PLOTTED_LABELS), ax)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the fall in squared error, which for classes is Gini impurity."""
        check_is_fitted(self, "tree_")
        tree, falls = self.tree_, np.zeros(self.n_features_in_)
        values, weights = tree.value[:, 0], tree.weighted_n_node_samples
        splits = np.flatnonzero(tree.children_left >= 0)
        for sides in tree.children_left[splits], tree.children_right[splits]:
            moves = ((values[sides] - values[splits]) ** 2).sum(axis=1)
            np.add.at(falls, tree.feature[splits], weights[sides] / weights[0] * moves)
        return falls / (falls.sum() or 1)
