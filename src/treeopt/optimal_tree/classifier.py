"""The scikit-learn classifier."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from treeopt.backends import Backend
from treeopt.optimal_tree.estimator import OptimalTree


class OptimalTreeClassifier(ClassifierMixin, OptimalTree):
    """The provably best decision tree of a given depth.

    Over all trees that split on a threshold or on a set of labels, it minimises ::

        loss / loss of the best single leaf + alpha * splits

    on the training set (Bertsimas and Dunn, 2017). Every threshold is searched, in float64, with
    missing values on either side. `treeopt.optimize` accepts the fitted classifier.

    Parameters
    ----------
    max_depth : int, default=3
        The most splits on the way to a leaf, from 1 to 64. Each level multiplies the time
        that the proof takes.
    min_samples_leaf : int or float, default=1
        The fewest rows in a leaf; a float is a share of the rows, rounded up.
    alpha : float, default=0.0
        The cost of a split. With 0.01, each split must save 1% of a single leaf's loss.
    criterion : {"misclassification", "gini"}, default="misclassification"
        The loss: the weight of the errors, or the leaves' Gini impurity, which is the Brier
        score of ``predict_proba``. Use "gini" to rank risk, above all of a rare outcome.
    max_leaf_nodes : int, optional
        The most leaves. ``max_depth`` holds as well.
    min_weight_fraction_leaf : float, default=0.0
        The least share of all the weight in a leaf, up to 0.5.
    class_weight : dict or "balanced", optional
        The weight of an error on each class. It multiplies ``sample_weight``.
    categorical_features : "from_dtype", array-like or None, default="from_dtype"
        A frame's columns of text or categories; or columns by name, by position or as a mask.
        Up to 8 labels, every subset is searched. A label that no training row brought to a
        split goes with the missing values, and if none were missing there, to the heavier side.
    time_limit : float or None, default=60.0
        Seconds of wall clock for ``fit``, the first compilation aside. At the limit, ``fit``
        keeps the best tree so far and gives a ``ConvergenceWarning``.
    solver : {"search", "gurobi", "scip"}, Gurobi or SCIP, default="search"
        The last four solve the mixed-integer model, which suits some tens of rows and has
        only the default criterion.
    n_jobs : int or None, default=-1
        Threads: -1 is every core that the process may use, and None is one. The search
        proves the same tree with any number.
    progress : bool, optional
        By default a bar appears after a second, on a terminal or in a notebook.

    Attributes
    ----------
    status_ : {"optimal", "time_limit", "interrupted"}
        Ctrl-C raises `treeopt.Interrupted`, whose ``result`` is this classifier, fitted with
        the best tree so far, or None if there was none yet.
    objective_ : float
        The objective of the fitted tree.
    bound_ : float
        No tree has a lower objective. It equals ``objective_`` when the tree is optimal.
    gap_ : float
        ``(objective_ - bound_) / objective_``.
    tree_ : sklearn.tree._tree.Tree
        The nodes, as in ``DecisionTreeClassifier``. Its own ``apply`` and ``predict`` take
        float32 and know no labels, so use those of the classifier.
    categories_ : dict
        The labels of each categorical feature, by its position.
    left_categories_ : dict
        The labels that each categorical node of ``tree_`` sends left. Its threshold is NaN.
    restricted_features_ : list of int
        The positions of the features with more than 8 labels. The proof covers these splits
        of theirs: a threshold on the labels' own order, on their mean target or on their share
        of one class; one of the 64 commonest labels against the rest; and CART's sets.
    classes_ : ndarray of shape (n_classes,)
    feature_importances_ : ndarray of shape (n_features,)
        Each feature's share of the fall in Gini impurity.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Only when ``X`` has names that are all strings.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> tree = OptimalTreeClassifier(max_depth=2).fit(X, y)
    >>> print(tree.status_, (tree.predict(X) != y).sum())
    optimal 6
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **OptimalTree._parameter_constraints,
        "criterion": [StrOptions({"misclassification", "gini"})],
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    def __init__(
        self,
        max_depth: int = 3,
        min_samples_leaf: int | float = 1,
        alpha: float = 0.0,
        *,
        criterion: str = "misclassification",
        max_leaf_nodes: int | None = None,
        min_weight_fraction_leaf: float = 0.0,
        class_weight: dict[Any, float] | str | None = None,
        categorical_features: Any = "from_dtype",
        time_limit: float | None = 60.0,
        solver: str | Backend = "search",
        n_jobs: int | None = -1,
        progress: bool | None = None,
    ) -> None:
        super().__init__(
            max_depth,
            min_samples_leaf,
            alpha,
            max_leaf_nodes=max_leaf_nodes,
            min_weight_fraction_leaf=min_weight_fraction_leaf,
            categorical_features=categorical_features,
            time_limit=time_limit,
            solver=solver,
            n_jobs=n_jobs,
            progress=progress,
        )
        self.criterion = criterion
        self.class_weight = class_weight

    def _read_targets(self, y: np.ndarray) -> tuple[np.ndarray, Any]:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.n_classes_, by_class = len(self.classes_), self.class_weight
        return labels, 1.0 if by_class is None else compute_sample_weight(by_class, y)

    def _summarise(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        totals = np.bincount(targets, weights, self.n_classes_)
        shares = totals / totals.sum()
        return shares, 1 - (shares @ shares if self.criterion == "gini" else shares.max())

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's share of the training weight in the leaf that a row reaches."""
        leaves = self.apply(X)
        return self.tree_.value[leaves, 0]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of ``predict_proba``."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the class with the greatest share in the leaf that each row reaches."""
        leaves = self.apply(X)
        return self.classes_[self.tree_.value[:, 0].argmax(axis=1)][leaves]


# export_text and plot_tree ask for this class. Inheriting would bring its float32 methods too.
DecisionTreeClassifier.register(OptimalTreeClassifier)
