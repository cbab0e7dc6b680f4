"""Moving splits from the columns that a pipeline's last step sees back to the pipeline's input."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from treeopt.adapters.pipeline.stages import HUGE, Stage
from treeopt.adapters.pipeline.tracing import Column, InputColumn
from treeopt.adapters.rewiring import by_label, mirrored, splits_on, with_features, with_holes
from treeopt.errors import UnsupportedModelError
from treeopt.model.feature import Feature
from treeopt.model.trees import Trees, goes_left

_Range = tuple[float, float]


def input_ranges(
    columns: Sequence[Column], seen: Sequence[Feature], n_inputs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each input's least and greatest number that all steps take; the last step's are in `seen`."""
    numeric = [index for index, column in enumerate(columns) if not column.discrete]
    ends = np.array([(_below(seen[i].low), seen[i].high) for i in numeric]).reshape(-1, 2)
    ends = np.sort(_pull_back(columns, np.array(numeric, np.intp), ends, finite=True), axis=1)
    low, high = np.full(n_inputs, -np.inf), np.full(n_inputs, np.inf)
    sources = [columns[index].source for index in numeric]
    np.maximum.at(low, sources, np.where(ends[:, 0] == -np.inf, -np.inf, _above(ends[:, 0])))
    np.minimum.at(high, sources, ends[:, 1])
    return low, high


def bin_edges(
    sources: dict[int, InputColumn], markers: dict[int, _Range], low: np.ndarray, high: np.ndarray
) -> dict[int, np.ndarray]:
    """For each input, the rising thresholds at which any of its discrete columns may change."""
    bins = [(Column(i, path), n) for i, source in sources.items() for path, n in source.binnings]
    columns = [column for column, _ in bins]
    which = np.repeat(np.arange(len(bins)), [count - 1 for _, count in bins])
    between = np.array([index + 0.5 for _, count in bins for index in range(count - 1)])
    thresholds = _pull_back(columns, which, between[:, None])[:, 0]
    owner = np.array([column.source for column in columns], np.intp)[which]
    edges = {}
    for index in sources:
        around: list[Any] = (
            [_below(markers[index][0]), markers[index][1]] if index in markers else []
        )
        own = np.union1d(thresholds[owner == index], around)
        edges[index] = own[(low[index] <= own) & (own < high[index])]
    return edges


def carry_back(
    trees: Trees,
    columns: Sequence[Column],
    features: Sequence[Feature],
    seen: np.ndarray,
    edges: dict[int, np.ndarray],
    markers: dict[int, _Range],
) -> Trees:
    """The trees on the pipeline's `features`.

    Row k of `seen` is what the trees see for each feature's label or bin k, and its last row what
    they see for missing values.
    """
    source = np.array([column.source for column in columns])
    labels = {
        i: seen[: len(own), i] for i, s in enumerate(source) if (own := features[s].categories)
    }
    splits = splits_on(trees, range(len(columns)))
    missing_left = trees.missing_left.copy()
    missing_left[splits] = goes_left(trees, splits, seen[-1, trees.feature[splits], None])[:, 0]

    # Each numeric split as three thresholds: its own, and the two between which lies its hole.
    no_hole = [np.inf, np.inf]
    holes = np.vstack([np.column_stack([_below(trees.holes[:, 0]), trees.holes[:, 1]]), no_hole])
    thresholds = np.column_stack([trees.threshold, holes[trees.hole]])
    hole_left, flipped = trees.hole_left.copy(), np.zeros(len(thresholds), bool)

    # Splits on transformed numbers move back through the transforms.
    nodes = splits_on(trees, [i for i, c in enumerate(columns) if c.path and not c.discrete])
    thresholds[nodes] = _pull_back(columns, trees.feature[nodes], thresholds[nodes])
    thresholds[nodes, 1:] = np.sort(thresholds[nodes, 1:], axis=1)
    falls = np.array([sum(stage.direction < 0 for stage, _ in c.path) % 2 for c in columns], bool)
    flipped[nodes] = falls[trees.feature[nodes]]

    # Splits on bins, or on numbers with a marker for missing, are read off the rows of `seen`.
    for index, column in enumerate(columns):
        if index in labels or not (column.discrete or column.source in markers):
            continue
        nodes, own = splits_on(trees, [index]), edges[column.source]
        sides = goes_left(trees, nodes, seen[: len(own) + 1, index])
        if column.discrete:
            thresholds[nodes] = _thresholds_between(sides, own, features[column.source])
            flipped[nodes] = hole_left[nodes] = ~sides[:, 0]
        elif (thresholds[nodes, 1] < thresholds[nodes, 2]).any():
            raise _too_many_pieces(features[column.source])
        else:
            least, most = markers[column.source]
            thresholds[nodes, 1:] = _below(least), most
            hole_left[nodes] = sides[:, np.searchsorted(own, most)]

    # So are splits on anything that comes from labels.
    moved = by_label(trees, labels)
    subset = np.where(np.isin(trees.feature, list(labels)), moved.subset, np.int32(-1))
    moved = moved._replace(
        threshold=thresholds[:, 0].copy(),
        missing_left=missing_left,
        hole_left=hole_left,
        subset=subset,
    )
    is_hole = thresholds[:, 1] < thresholds[:, 2]
    moved = with_holes(moved, np.where(is_hole, _above(thresholds[:, 1]), np.nan), thresholds[:, 2])
    return with_features(mirrored(moved, flipped), source)


def _thresholds_between(sides: np.ndarray, edges: np.ndarray, feature: Feature) -> np.ndarray:
    """Each split's three thresholds, from the side to which it sends each bin.

    One change of side is a threshold, two are a hole, and three are both.
    """
    changes = np.where(sides[:, 1:] != sides[:, :-1], edges, np.inf)
    changes = np.sort(np.hstack([changes, np.full((len(sides), 4), np.inf)]), axis=1)
    if (changes[:, 3] < np.inf).any():
        raise _too_many_pieces(feature)
    return np.where(changes[:, 1:2] < np.inf, changes[:, [2, 0, 1]], changes[:, :3])


def _too_many_pieces(feature: Feature) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Through this pipeline, one split sends several separate ranges of {feature.name!r} the "
        "same way. Pass its bins on in order or one-hot, and mark its missing values with NaN."
    )


def _pull_back(
    columns: Sequence[Column], which: np.ndarray, thresholds: np.ndarray, finite: bool = False
) -> np.ndarray:
    """Carry row i of `thresholds` back along the path of `columns[which[i]]`.

    With `finite`, the thresholds are first narrowed to finite outputs at each stage.
    """
    thresholds = thresholds.copy()
    for depth in reversed(range(max((len(column.path) for column in columns), default=0))):
        places: dict[Stage, np.ndarray] = defaultdict(lambda: np.full(len(columns), -1))
        for index, column in enumerate(columns):
            if depth < len(column.path):
                stage, place = column.path[depth]
                places[stage][index] = place
        for stage, place_of in places.items():
            rows = np.flatnonzero(place_of[which] >= 0)
            if len(rows):
                own = np.clip(thresholds[rows], -HUGE, _below(HUGE)) if finite else thresholds[rows]
                pulled = stage.pull_back(
                    np.repeat(place_of[which[rows]], own.shape[1]), own.ravel()
                )
                thresholds[rows] = pulled.reshape(own.shape)
    return thresholds


def _below(numbers: np.ndarray | float) -> np.ndarray:
    return np.nextafter(numbers, -np.inf)


def _above(numbers: np.ndarray) -> np.ndarray:
    return np.nextafter(numbers, np.inf)
