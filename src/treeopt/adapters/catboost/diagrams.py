"""Splits that depend on several features, as decision diagrams of splits on one.

A diagram takes the place of a node, and all its paths end at that node's two children. The trees
therefore share their subtrees, and grow by the sum of their diagrams rather than by the product.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treeopt.core.arrays import expand
from treeopt.model.trees import NODE_FIELDS, Trees

_RIGHT, _LEFT = -1, -2  # the ends of a diagram's paths
_NODE = np.dtype(
    [
        *((name, np.int32) for name in ("left", "right", "feature", "subset")),
        ("threshold", np.float64),
        ("missing_left", bool),
    ]
)


class Axis(NamedTuple):
    """A dimension of a table: a feature's labels, or the two sides of a threshold on it."""

    feature: int
    threshold: float | None = None
    missing_left: bool = True


class Diagrams:
    """Collects diagrams. Each counts its nodes from 0, and has its root last."""

    def __init__(self) -> None:
        self._nodes: list[tuple] = []
        self._ends = [0]
        self._subsets: dict[bytes, int] = {}  # the offset of each distinct set of labels
        self.n_flags = 0

    def add(self, axes: Sequence[Axis], goes_left: np.ndarray) -> None:
        """Add the diagram of a table over some axes, of which the last must have labels."""
        root = self._reduce(axes, goes_left.shape, goes_left.tobytes(), {})
        if root < 0:
            self._split(axes[-1], b"\1" * goes_left.shape[-1], root, root)
        self._ends.append(len(self._nodes))

    def sizes(self) -> np.ndarray:
        """The number of nodes in each diagram."""
        return np.diff(self._ends)

    def grafted(self, trees: Trees, nodes: np.ndarray, diagram: np.ndarray) -> Trees:
        """The trees with each of the `nodes` replaced by the diagram of that number."""
        ends, sizes = np.array(self._ends), np.ones(len(trees.left), np.intp)
        sizes[nodes] = self.sizes()[diagram]
        start = np.append(np.cumsum(sizes) - sizes, -1).astype(np.int32)  # a leaf's -1 stays
        moved = trees._replace(left=start[trees.left], right=start[trees.right])
        fields = {name: np.repeat(getattr(moved, name), sizes, axis=0) for name in NODE_FIELDS}
        # Each copy is laid out backwards, so that its root takes the place of the node.
        copy, place = expand(0, sizes[nodes])
        own = np.array(self._nodes, _NODE)[ends[diagram][copy] + place]
        replaced, last = nodes[copy], (start[nodes] + sizes[nodes] - 1)[copy]
        for side in ("left", "right"):
            child = np.where(own[side] == _LEFT, moved.left[replaced], moved.right[replaced])
            own[side] = np.where(own[side] < 0, child, last - own[side])
        own["subset"][own["subset"] >= 0] += len(trees.subsets)
        for name in _NODE.names or ():
            fields[name][last - place] = own[name]
        subsets = np.frombuffer(bytearray().join([trees.subsets.tobytes(), *self._subsets]), bool)
        return trees._replace(root=start[trees.root], subsets=subsets, **fields)

    def _reduce(
        self, axes: Sequence[Axis], shape: tuple[int, ...], table: bytes, done: dict[bytes, int]
    ) -> int:
        """The node that decides a table. Places on an axis whose tables agree stay together."""
        if 0 not in table or 1 not in table:
            return _LEFT if table[0] else _RIGHT
        if table not in done and len(axes) == 1:
            done[table] = self._split(axes[0], table, _LEFT, _RIGHT)
        elif table not in done:
            step, groups = len(table) // shape[0], dict[bytes, int]()
            parts = (table[at : at + step] for at in range(0, len(table), step))
            group = np.array([groups.setdefault(part, len(groups)) for part in parts])
            children = [self._reduce(axes[1:], shape[1:], part, done) for part in groups]
            done[table] = self._choose(axes[0], group, children)
        return done[table]

    def _choose(self, axis: Axis, group: np.ndarray, children: list[int]) -> int:
        """The root of balanced splits that lead each place on an axis to its group's child."""
        if len(children) == 1:
            return children[0]
        half = len(children) // 2
        left = self._choose(axis, group, children[:half])
        right = self._choose(axis, group - half, children[half:])
        return self._split(axis, (group < half).tobytes(), left, right)

    def _split(self, axis: Axis, flags: bytes, left: int, right: int) -> int:
        subset = -1
        if axis.threshold is None:
            subset = self._subsets.setdefault(flags, self.n_flags)
            self.n_flags += len(flags) * (subset == self.n_flags)
        threshold = axis.threshold or 0.0
        self._nodes.append((left, right, axis.feature, subset, threshold, axis.missing_left))
        return len(self._nodes) - 1 - self._ends[-1]
