"""The root-to-leaf walk that finds the split constraints a candidate breaks."""

import numpy as np

from treeopt.jit import kernel


@kernel
def walk(
    root: np.ndarray,
    right: np.ndarray,
    end: np.ndarray,
    goes_left: np.ndarray,
    weight_before: np.ndarray,
    tolerance: float,
    reached: np.ndarray,
    stray: np.ndarray,
) -> None:
    """Follow `goes_left` (by node) down each tree, and put the leaf in `reached`.

    `stray` gets the first child not taken whose leaves have weight, or -1. Node n's subtree is the
    nodes `n:end[n]`, and `weight_before[n]` is the weight of all the leaves before node n.
    """
    for tree in range(len(root) - 1):
        node = root[tree]
        stray[tree] = -1
        while right[node] >= 0:
            if goes_left[node]:
                node, other = node + 1, right[node]
            else:
                node, other = right[node], node + 1
            if stray[tree] < 0 and weight_before[end[other]] - weight_before[other] > tolerance:
                stray[tree] = other
        reached[tree] = node
