"""The root-to-leaf walk that finds the split constraints a candidate breaks."""

import numpy as np

from treeopt.jit import lean_kernel


@lean_kernel
def walk(
    root: np.ndarray,
    right: np.ndarray,
    split: np.ndarray,
    end: np.ndarray,
    leaves_before: np.ndarray,
    goes_left: np.ndarray,
    weight_before: np.ndarray,
    tolerance: float,
    reached: np.ndarray,
    stray: np.ndarray,
) -> None:
    """Follow `goes_left` (by split) down each tree, and put the leaf's number in `reached`.

    `stray` gets the first child not taken whose leaves have weight, or -1. Node n's subtree is the
    nodes `n:end[n]`, and `weight_before[l]` is the weight of all the leaves before leaf l.
    """
    for tree in range(len(root) - 1):
        node = root[tree]
        stray[tree] = -1
        while right[node] >= 0:
            if goes_left[split[node]]:
                node, other = node + 1, right[node]
            else:
                node, other = right[node], node + 1
            weight = weight_before[leaves_before[end[other]]] - weight_before[leaves_before[other]]
            if stray[tree] < 0 and weight > tolerance:
                stray[tree] = other
        reached[tree] = leaves_before[node]
