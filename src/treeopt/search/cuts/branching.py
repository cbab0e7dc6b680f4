"""Chooses the threshold on which a branch of the cuts is split."""

import numpy as np

from treeopt.search.cuts.boxes import Boxes

_LEAST_STAKE = 0.5


class Branching:
    """Learns for each axis what a split gains, for each unit of the merit that was expected.

    Threads may lose each other's updates, which costs no more than a poorer choice.
    """

    def __init__(self, boxes: Boxes, objective: np.ndarray) -> None:
        self._boxes, self._values = boxes, objective[: boxes.tree_start[-1]]
        self._gained, self._expected = np.full((2, len(boxes.axis_start) - 1), 1e-12)

    def choose(self, point: np.ndarray, alive: np.ndarray) -> tuple[int, float]:
        """The slot above the best threshold, and its merit, which is 0 if no split would help."""
        merit = self._merits(point, alive)
        # Each axis starts at the usual rate, with the weight of one trial.
        trial, usual = merit.max(), self._gained.sum() / self._expected.sum()
        rate = (self._gained + usual * trial) / (self._expected + trial)
        slot = int((merit * rate[self._boxes.slot_axis]).argmax())
        return slot, merit[slot]

    def record(self, slot: int, merit: float, gain: float) -> None:
        self._gained[self._boxes.slot_axis[slot]] += gain
        self._expected[self._boxes.slot_axis[slot]] += merit

    def _merits(self, point: np.ndarray, alive: np.ndarray) -> np.ndarray:
        """For the threshold below each slot, the geometric mean of what its two sides rule out."""
        boxes, n_leaves, n_slots = self._boxes, len(self._values), len(self._boxes.slot_axis)
        starts = boxes.literal_start[: n_leaves + 1]
        stakes = np.repeat(self._stakes(point[:n_leaves]), np.diff(starts))
        by_literal = np.bincount(boxes.literals[: starts[-1]], stakes, 2 * n_slots).reshape(-1, 2)
        before = np.zeros((n_slots + 1, 3))
        np.cumsum(np.column_stack([by_literal, alive[n_leaves:]]), axis=0, out=before[1:])
        first, end = (before[boxes.axis_start[boxes.slot_axis + side]] for side in (0, 1))
        lower, upper = before[1:, 0] - first[:, 0], end[:, 1] - before[:-1, 1]
        is_open = (before[:-1, 2] > first[:, 2]) & (before[:-1, 2] < end[:, 2])
        above = point[n_leaves:]
        # The second term decides where no threshold rules out weight on both of its sides.
        return is_open * (np.sqrt(lower * upper) + 1e-6 * (lower * above + upper * (1 - above)))

    def _stakes(self, weight: np.ndarray) -> np.ndarray:
        """Each leaf's weight, times the standard deviation of its tree's value."""
        starts, sizes = self._boxes.tree_start[:-1], np.diff(self._boxes.tree_start)
        mean = np.add.reduceat(weight * self._values, starts).repeat(sizes)
        variance = np.add.reduceat(weight * (self._values - mean) ** 2, starts).repeat(sizes)
        # Trees that are only in constraints, or that link axes, add nothing to the objective.
        usual = np.sqrt(variance.mean()) or 1.0
        return weight * np.sqrt(variance) + _LEAST_STAKE * usual * weight * (1 - weight)
