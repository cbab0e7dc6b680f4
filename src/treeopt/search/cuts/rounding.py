"""What to make of a fractional point: an input, and a neighbourhood."""

import numpy as np

from treeopt.core.jit import lean_kernel
from treeopt.problem.structure import Points
from treeopt.search.cuts.boxes import FRACTIONAL, Boxes
from treeopt.search.cuts.relaxation import Relaxation


def round_point(relaxation: Relaxation, point: np.ndarray) -> Points:
    """An input: take heavy leaves for as long as they agree, and then each axis's median."""
    leaves = np.flatnonzero(point[: relaxation.n_leaves] > FRACTIONAL)
    leaves = leaves[np.argsort(-point[leaves] - 0.1 * relaxation.random.random(len(leaves)))]
    chosen, end = relaxation.boxes.axis_start[:-1].copy(), relaxation.boxes.axis_start[1:].copy()
    _narrow_to_one(relaxation.boxes, point, leaves, chosen, end)
    return relaxation.input_at(chosen)


@lean_kernel
def _narrow_to_one(
    boxes: Boxes, point: np.ndarray, leaves: np.ndarray, first: np.ndarray, end: np.ndarray
) -> None:
    n_leaves, start, literals = boxes.tree_start[-1], boxes.literal_start, boxes.literals
    for leaf in leaves:
        fits = True
        for k in range(start[leaf], start[leaf + 1]):
            slot = literals[k] >> 1
            axis = boxes.slot_axis[slot]
            fits &= slot < end[axis] if literals[k] & 1 else slot > first[axis]
        for k in range(start[leaf], start[leaf + 1] if fits else 0):
            slot = literals[k] >> 1
            axis = boxes.slot_axis[slot]
            if literals[k] & 1:
                first[axis] = max(first[axis], slot)
            else:
                end[axis] = min(end[axis], slot)
    for axis in range(len(first)):
        while first[axis] + 1 < end[axis] and point[n_leaves + first[axis] + 1] > 0.5:
            first[axis] += 1


def neighbourhood(
    relaxation: Relaxation, point: np.ndarray, centre: np.ndarray, size: float
) -> np.ndarray:
    """A mask of slots: those between the centre's cells and where the point has its weight.

    It holds the share `size` of the thresholds on which the two differ, those that differ most.
    """
    node, boxes, n_features = relaxation.node, relaxation.boxes, len(centre)
    origins = node.axes["origin"][:-1]
    is_feature = origins < n_features
    own = np.searchsorted(node.slots["first"], centre[origins * is_feature], "right") - 1
    own = own.clip(boxes.axis_start[:-1], boxes.axis_start[1:] - 1)[boxes.slot_axis]
    slots, above = np.arange(len(own)), point[relaxation.n_leaves :]
    beyond = np.where(slots > own, above, 1 - np.roll(above, -1))
    beyond *= relaxation.random.uniform(0.7, 1.0, len(origins))[boxes.slot_axis]
    kept = (slots == own) | ~is_feature[boxes.slot_axis]
    differing = beyond[~kept & (beyond > 1e-3)]
    return kept | (beyond >= (np.quantile(differing, 1 - size) if len(differing) else np.inf))
