"""The prices on the totals at which some pieces give the lowest bound.

Under any weights, no plan beats the sum of each row's best weighted value. Kelley's cutting planes
lower that bound: a small LP mixes the plans that were best so far, and its duals are the next
weights.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

from treeopt.core.clock import Clock
from treeopt.core.tolerances import TIE
from treeopt.errors import SolverError
from treeopt.explore.allocate.pieces import Pieces, Ranking, column_sums

_MOST_CUTS = 300
_PRECISION = 1e-9  # of the LP, as a share of how much the plans differ


class Prices(NamedTuple):
    """A weight for each criterion: 1 for the gain, or 0 while no mix of plans meets the totals."""

    weights: np.ndarray
    reached: float  # a mix of the pieces is worth this under those weights


class Pricer:
    """Keeps the plans that it has seen, so that more pieces need only a few more cuts."""

    def __init__(self, constants: np.ndarray, clock: Clock) -> None:
        """A plan's *standing*, its gain and its slacks, is its criteria plus `constants`."""
        self._constants, self._clock = constants, clock
        self._standings: list[np.ndarray] = []
        self.feasible: Pieces | None = None  # the best plan so far that meets the totals
        self._feasible_gain = -np.inf

    @property
    def spread(self) -> float:
        """How much the plans so far differ in their gain."""
        return float(np.ptp([standing[0] for standing in self._standings]))

    def note(self, plan: Pieces) -> np.ndarray:
        """Remember a plan of one corner for each row, and return its standing."""
        standing = column_sums(plan.value) + self._constants
        self._standings.append(standing)
        if standing[0] > self._feasible_gain and (standing[1:] >= 0).all():
            self.feasible, self._feasible_gain = plan, standing[0]
        return standing

    def best_prices(self, pieces: Pieces) -> Prices:
        ranking = Ranking(pieces)
        for _ in range(_MOST_CUTS):
            (weights, reached), unit = self._mixed()
            standing = self.note(pieces.at(ranking.best(weights)).at_best(weights))
            if standing @ weights <= reached + _PRECISION * unit or self._clock.expired:
                break
        return Prices(weights, reached)

    def _mixed(self) -> tuple[Prices, float]:
        """The duals of the best mix of the plans, and the size of the values that they give."""
        standings = np.array(self._standings)
        sizes = np.maximum(np.ptp(standings, axis=0), TIE * np.abs(standings).max(axis=0))
        sizes[sizes == 0] = 1.0
        gain, slack = standings[:, 0] - standings[:, 0].max(), (standings / sizes)[:, 1:].T
        # First the least shortfall. If there is none to speak of, the greatest gain.
        shortfall, duals = _best_mix(np.zeros(len(gain)), slack, np.inf, 1.0)
        is_met = shortfall <= _PRECISION
        if is_met:
            _, duals = _best_mix(gain / sizes[0], slack, 2 * shortfall + _PRECISION / 4, 0.0)
        unit = sizes[0] if is_met else 1.0
        weights = np.append(float(is_met), unit * duals / sizes[1:])
        return Prices(weights, float((standings @ weights).max())), unit


def _best_mix(
    gain: np.ndarray, slack: np.ndarray, most_shortfall: float, penalty: float
) -> tuple[float, np.ndarray]:
    """Maximise the gain less a penalty on the worst shortfall. Return that, and the duals."""
    solved = linprog(
        np.append(-gain, penalty),
        np.column_stack((-slack, -np.ones(len(slack)))),
        np.zeros(len(slack)),
        [[1.0] * len(gain) + [0.0]],
        [1.0],
        [(0.0, None)] * len(gain) + [(0.0, most_shortfall)],
        "highs-ds",
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    if not solved.success:
        raise SolverError(f"The totals could not be priced: {solved.message}")
    return float(solved.x[-1]), np.maximum(-solved.ineqlin.marginals, 0.0)
