"""Trees as flat arrays, with the one split rule that every library is reduced to."""

from typing import NamedTuple

import numpy as np


class Trees(NamedTuple):
    """Indices are int32 and numbers float64. Nodes that no root leads to are ignored.

    A split sends an input x left if, taking the first case that applies:

    - x is NaN: `missing_left`
    - the feature is categorical: `subsets[subset + code of x]`
    - `hole >= 0` and x lies within `holes[hole]`, ends included: `missing_left`
    - otherwise: `x <= cut`
    """

    root: np.ndarray  # (trees,)
    score: np.ndarray  # (trees,) the tree adds its `value` row to the scores from this one on
    left: np.ndarray  # (nodes,) -1 at a leaf
    right: np.ndarray  # (nodes,)
    feature: np.ndarray  # (nodes,)
    cut: np.ndarray  # (nodes,) may be infinite
    missing_left: np.ndarray  # (nodes,) bool
    subset: np.ndarray  # (nodes,) offset into `subsets`; -1 unless the feature is categorical
    hole: np.ndarray  # (nodes,) index into `holes`, or -1
    value: np.ndarray  # (nodes, width) with every weight included; width is 1 or all the scores
    subsets: np.ndarray  # bool; for each categorical split, one flag per category of its feature
    holes: np.ndarray  # (holes, 2) ranges of numbers that are routed as missing
