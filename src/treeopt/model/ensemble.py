"""A model as treeopt sees it: features, trees, and the way from leaves to a prediction."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from treeopt.errors import InputError
from treeopt.model.columns import read_table
from treeopt.model.feature import Feature
from treeopt.model.form import Form
from treeopt.model.labels import listing
from treeopt.model.outputs import AnyOutput, Output, weighted_sum
from treeopt.model.trees import Trees, add_leaves, first_trees

FLOAT32_MAX = float(np.finfo(np.float32).max)

# Rows go through the trees in batches of about this many entries, which bounds the memory that
# a sparse table takes when dense, and the wait for Ctrl-C.
_BATCH = 1 << 20


class Derived(NamedTuple):
    """A column that a model computes for itself, and that its trees read after its features."""

    feature: Feature
    formula: Any  # an Expression of the features, by their indices


class Rounds(NamedTuple):
    """The order in which a model grew, so that it can be cut short."""

    end: np.ndarray  # (rounds,) the number of trees after each round
    share: np.ndarray | None = None  # (rounds,) the rounds' weights, if the model averages them


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """A tree ensemble, read once so that it can be solved often.

    Make one with `from_model` or `from_arrays`. It stands in for the model anywhere in treeopt,
    and it can be pickled.

    Attributes
    ----------
    features : tuple of Feature
        The inputs, each with its `name` and, unless it is a number, its `categories`.
    classes : tuple or None
        A classifier's label for each output.
    """

    # An *encoded* matrix is float64, shape (rows, features), with category codes and NaN.
    features: tuple[Feature, ...]
    trees: Trees
    base: np.ndarray  # (scores,)
    outputs: tuple[AnyOutput, ...]
    classes: tuple[Hashable, ...] | None = None
    decision: np.ndarray | None = None  # (classes, scores + 1) the highest row @ (scores, 1) wins
    decided_by: tuple[AnyOutput, ...] = ()  # what `decision` weighs in place of the scores, if any
    rounds: Rounds | None = None
    form: Form = Form()  # noqa: RUF009
    derived: tuple[Derived, ...] = ()
    is_detector: bool = False  # of outliers: its own method gives only the second class's output

    @classmethod
    def from_model(cls, model: Any, data: Any = None) -> "Ensemble":
        """Read a fitted model, and check the reading against its `predict` on probe rows.

        Parameters
        ----------
        model : fitted model
            Any of the supported models, or a pipeline or meta-estimator around them.
        data : table, optional
            Training rows. They give the spelling of names and the labels that a model does not
            store, and tell that xgboost gets sparse input.

        Raises
        ------
        UnsupportedModelError
            If the model cannot be read exactly.
        """
        from treeopt.adapters import read
        from treeopt.adapters.probe import check_reading

        fitted = read(model, data)
        check_reading(fitted.ensemble, fitted.predict, fitted.rounding)
        return fitted.ensemble

    @classmethod
    def from_arrays(
        cls,
        trees: Sequence[Mapping[str, Any]],
        features: int | Sequence[Hashable],
        *,
        categories: Mapping[Hashable, Sequence[Hashable]] | None = None,
        base: float | Sequence[float] = 0.0,
        link: str = "identity",
        classes: Sequence[Hashable] | None = None,
        split: str = "<=",
        float32: bool = False,
    ) -> "Ensemble":
        """Build an ensemble from any library's trees. It predicts ``link(base + sum of leaves)``.

        Parameters
        ----------
        trees : sequence of dict
            Each tree's arrays, with one entry per node and the root first: ``left`` and ``right``
            (the children; -1 at a leaf), ``feature`` (a column index), ``threshold``, and
            ``value`` (a leaf's number, or its row of one number per output). Optional:
            ``missing_left`` (where NaN goes; unless every tree has it, no input may be missing)
            and ``left_categories`` (``{node: labels that go left}`` for categorical splits).
        features : int or sequence
            The number of features, or their names.
        categories : dict, optional
            ``{feature: all its labels}`` for the categorical features.
        base : float or sequence of float, default=0.0
        link : {"identity", "exp", "sigmoid", "softmax"}, default="identity"
        classes : sequence, optional
            A classifier's labels: one per output, or two for a single output.
        split : {"<=", "<"}, default="<="
            An input goes left if ``x <= threshold``, or if ``x < threshold``.
        float32 : bool, default=False
            Whether the library rounds inputs to float32 before it compares them.

        Raises
        ------
        InputError
            If the arrays are not trees over these features. The message names the tree and node.
        """
        from treeopt.adapters.arrays import read_arrays

        return read_arrays(trees, features, categories or {}, base, link, classes, split, float32)

    @property
    def n_trees(self) -> int:
        """The size that `truncate` counts: boosting rounds, or a forest's trees."""
        return len(self.trees.root if self.rounds is None else self.rounds.end)

    def predict(self, X: Any) -> np.ndarray:
        """Predict like the model's `predict`, or like a classifier's `predict_proba`.

        Returns one number per row of the table `X`, or one column per class or output.
        """
        columns = read_table(X, self.features, name="X", strict=True)
        step = max(_BATCH // len(self.features), 1)
        batches = (slice(start, start + step) for start in range(0, columns.n_rows, step))
        return np.concatenate([self.predict_batch(columns.dense(rows=rows)) for rows in batches])

    def predict_batch(self, encoded: np.ndarray) -> np.ndarray:
        """`predict` for some encoded rows of the user's table."""
        # A pipeline's function may skip or fill in missing values, which its formulas do not.
        for index, own in enumerate(self.features if self.derived else ()):
            if not own.accepts_missing and np.isnan(encoded[:, index]).any():
                raise InputError(
                    f"`X` has missing values of {own.name!r}, for which this pipeline was not "
                    "read. Fill them in, or use the pipeline's own `predict`."
                )
        predicted = self.predict_encoded(encoded)
        is_single = self.is_detector or (len(self.outputs) == 1 and self.classes is None)
        return predicted[:, -1] if is_single else predicted

    def truncate(self, n_trees: int) -> "Ensemble":
        """The model after its first `n_trees` boosting rounds, or a forest of its first trees."""
        if self.rounds is None:
            raise InputError("This model is not one sequence of trees, so it cannot be truncated.")
        if not isinstance(n_trees, Integral) or not 1 <= n_trees <= self.n_trees:
            raise InputError(
                f"`n_trees` must be a whole number from 1 to {self.n_trees}, not {n_trees!r}."
            )
        end, share = self.rounds
        trees = first_trees(self.trees, end[n_trees - 1])
        if share is not None:
            trees = trees._replace(value=trees.value * (share.sum() / share[:n_trees].sum()))
            share = share[:n_trees]
        return replace(self, trees=trees, rounds=Rounds(end[:n_trees], share))

    def output_index(self, output: Hashable | None) -> int:
        """Resolve the user's `output=` argument."""
        choices = list(range(len(self.outputs)) if self.classes is None else self.classes)
        if output is None and len(choices) == 1:
            return 0
        if output is None and len(choices) == 2 and self.decision is not None:
            return 1
        if self.is_detector and isinstance(output, Integral) and output == 0:
            return 1  # the one column that its own method returns
        if isinstance(output, Hashable) and output in choices:
            return choices.index(output)
        kind = "outputs" if self.classes is None else "classes"
        fault = "`output` is required" if output is None else f"There is no output {output!r}"
        raise InputError(f"{fault}: choose one of the model's {kind}, {listing(choices)}.")

    def scores(self, encoded: np.ndarray) -> np.ndarray:
        """The float64 sums of leaves, shape (rows, scores)."""
        if self.derived:
            narrow = self.form.float32_columns()
            columns = [
                own.astype(np.float32) if i in narrow else own for i, own in enumerate(encoded.T)
            ]
            encoded = np.column_stack([encoded, *(own.formula.at(columns) for own in self.derived)])
        encoded = np.require(encoded, np.float64, ["C", "W"])
        scores = np.tile(self.base, (len(encoded), 1))
        step = max(_BATCH // max(len(self.trees.root), 1), 1)
        for start in range(0, len(encoded), step):
            add_leaves(self.trees, encoded[start : start + step], scores[start : start + step])
        return scores

    def predict_encoded(self, encoded: np.ndarray) -> np.ndarray:
        """The predictions for encoded rows, shape (rows, outputs)."""
        scores = self.scores(encoded)
        return np.column_stack([output.evaluate(scores) for output in self.outputs])

    def decide_encoded(self, encoded: np.ndarray) -> np.ndarray:
        """The index of a classifier's class for each encoded row. A tie goes to the first."""
        assert self.decision is not None
        values = self.scores(encoded)
        if self.decided_by:
            values = np.column_stack([output.evaluate(values) for output in self.decided_by])
        return (values @ self.decision[:, :-1].T + self.decision[:, -1]).argmax(1)

    def lead(self, index: int, rival: int) -> AnyOutput:
        """How far one class is ahead of another in the decision, without the constant."""
        assert self.decision is not None
        weights = (self.decision[index] - self.decision[rival])[:-1]
        if not self.decided_by:
            return Output(weights)
        return weighted_sum(pair for pair in zip(weights, self.decided_by, strict=True) if pair[0])

    def to_input(self, encoded: np.ndarray) -> Any:
        """Encoded rows in the form that the model takes."""
        return self.form.build(encoded, self.features)

    def __repr__(self) -> str:
        return (
            f"Ensemble(features={len(self.features)}, trees={len(self.trees.root)}, "
            f"outputs={len(self.outputs)})"
        )
