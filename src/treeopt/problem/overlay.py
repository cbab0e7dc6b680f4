"""Trees of differences: one tree minus another, with whatever they share cancelled.

Two trees are walked together, level by level. A split that both have is made once, and a subtree
in which they agree becomes one leaf of 0. Below the place where they part, every leaf of the one
meets every leaf of the other. Where that would make too many leaves, the two subtrees are *kept
apart*: the first stays in the tree of differences, and the second goes to a tree of its own, which
is 0 elsewhere.
"""

from typing import NamedTuple

import numpy as np

from treeopt.problem.reach import Nodes
from treeopt.problem.structure import Forest

# The most that the split counts of two different subtrees may multiply to, for them to be overlaid.
# This covers any two parts of a tree of 31 leaves, LightGBM's default.
_LARGEST_PRODUCT = 256


class Overlay(NamedTuple):
    """Trees in no particular order. They may have leaves that no input reaches."""

    nodes: Nodes
    value: np.ndarray  # (nodes,)


class _Level(NamedTuple):
    """The nodes at one depth of all the new trees."""

    first: np.ndarray  # where the walk stands in each of the two old trees
    second: np.ndarray
    shift: np.ndarray  # added to the leaves below
    is_seconds_turn: np.ndarray  # the first has just split alone
    is_remainder: np.ndarray  # in a tree for second subtrees, and above where they are kept apart


class _Old(NamedTuple):
    """The forest's nodes, and after them a leaf of 0 that stands for no tree."""

    split: np.ndarray
    right: np.ndarray
    value: np.ndarray
    origin: np.ndarray
    size: np.ndarray  # the splits in each node's subtree

    def extreme(self, way: np.ufunc, nodes: np.ndarray) -> np.ndarray:
        """The least or the greatest leaf below each node, for `way` of `np.fmin` or `np.fmax`."""
        nodes, position = np.unique(nodes, return_inverse=True)
        ranges = np.column_stack((nodes, nodes + 2 * self.size[nodes] + 1)).ravel()
        return way.reduceat(self.value, ranges)[2 * position]


def overlay(forest: Forest, first: np.ndarray, second: np.ndarray, origin: np.ndarray) -> Overlay:
    """Trees that add up to the trees `first` less the trees `second`, pair by pair.

    A tree number of -1 stands for no tree. Nodes with the same `origin` are one node of a model,
    which may read a feature in one tree and a copy of it in the other.
    """
    split, right, origin = (np.append(own, -1) for own in (forest.split, forest.right, origin))
    value = np.where(split < 0, np.append(forest.value, 0.0), np.nan)
    old = _Old(split, right, value, origin, _split_counts(right))
    one, other = np.tile(forest.root[[first, second]], 2)  # `root[-1]` is the further leaf.
    is_remainder = np.arange(len(one)) >= len(first)
    level = _Level(one, other, np.zeros(len(one)), np.zeros(len(one), bool), is_remainder)
    splits, values = [], []
    while len(level.first):
        one, other, shift, is_seconds_turn, _ = level = _kept_apart(level, old)
        own = np.where(is_seconds_turn | (split[one] < 0), split[other], split[one])
        splits.append(own)
        values.append(np.where(own < 0, value[one] - value[other] + shift, 0.0))
        level = _children(_Level(*(field[own >= 0] for field in level)), old)
    return _joined(splits, values)


def _kept_apart(level: _Level, old: _Old) -> _Level:
    """The level with one subtree in place of each pair that is too large to be overlaid."""
    one, other, shift, is_seconds_turn, is_remainder = level
    is_small = old.size[one] * old.size[other] <= _LARGEST_PRODUCT
    is_shared = (old.split[one] == old.split[other]) | (old.origin[one] == old.origin[other])
    is_apart = ~(is_small | is_shared | is_seconds_turn)
    if is_apart.any():
        # The two halves get the same best leaf. So if all of the first subtree lies below all of
        # the second, as under a monotone constraint, neither has a leaf above 0.
        ends = old.extreme(np.fmax, one[is_apart]) + old.extreme(np.fmin, other[is_apart])
        shift[is_apart] = np.where(is_remainder[is_apart], ends, -ends) / 2
    nothing = len(old.split) - 1
    one = np.where(is_remainder & (is_apart | is_small), nothing, one)
    other = np.where(np.where(is_remainder, is_small, is_apart), nothing, other)
    return _Level(one, other, shift, is_seconds_turn, is_remainder & ~is_apart)


def _children(level: _Level, old: _Old) -> _Level:
    """The next level: all the left children, then all the right ones."""
    one, other, shift, is_seconds_turn, is_remainder = level
    moves_one = ~is_seconds_turn & (old.split[one] >= 0)
    moves_other = ~moves_one | (old.split[one] == old.split[other])
    return _Level(
        np.append(one + moves_one, np.where(moves_one, old.right[one], one)),
        np.append(other + moves_other, np.where(moves_other, old.right[other], other)),
        np.tile(shift, 2),
        np.tile(~moves_other & (old.split[other] >= 0), 2),
        np.tile(is_remainder, 2),
    )


def _joined(splits: list[np.ndarray], values: list[np.ndarray]) -> Overlay:
    """The levels as trees, in which a split between two equal leaves has become a leaf."""
    starts = np.cumsum([0, *map(len, splits)])
    split, value = np.concatenate(splits), np.concatenate(values)
    left, right = np.full((2, len(split)), -1, np.int32)
    for depth in reversed(range(len(splits) - 1)):
        parents = starts[depth] + np.flatnonzero(splits[depth] >= 0)
        lefts, rights = np.arange(starts[depth + 1], starts[depth + 2]).reshape(2, -1)
        left[parents], right[parents] = lefts, rights
        is_flat = (split[lefts] < 0) & (split[rights] < 0) & (value[lefts] == value[rights])
        split[parents[is_flat]], value[parents[is_flat]] = -1, value[lefts[is_flat]]
    roots = np.arange(starts[1], dtype=np.int32)
    return Overlay(Nodes(roots, left, right, split.astype(np.int32)), value)


def _split_counts(right: np.ndarray) -> np.ndarray:
    """The splits in each subtree, which ends at the leaf that is reached by always going right."""
    node = np.arange(len(right))
    last = np.where(right < 0, node, right)
    while (right[last] >= 0).any():
        last = last[last]
    return (last - node) // 2
