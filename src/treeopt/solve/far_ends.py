"""Bounds such as 1e12 for "no limit", where no single constraint draws them in.

A solver works to a share of the largest numbers that it may meet. So the inputs of ordinary size
are searched first, on their own, and then ever larger ones, for anything that is better still.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import FAR, TIE
from treeopt.problem.bounds import far_cells, row_range
from treeopt.problem.cells import allowed_extent, cell_features
from treeopt.problem.edit import Variant
from treeopt.problem.solver import FromScratch, Outcome, Starts
from treeopt.problem.structure import Problem
from treeopt.solve.wrapper import Wrapper

_GROWTH = 100 * FAR  # from one scale to the next


@dataclass(frozen=True)
class ScaleByScale(Wrapper):
    """A solver that gives another solver only inputs of one scale at a time."""

    sizes: np.ndarray  # (features,) the usual size of each feature's values
    close_ends: Callable[[Problem], Problem]

    def _applies(self, problem: Problem) -> bool:
        return len(far_cells(problem, self.sizes)) > 0

    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        problem = self.close_ends(problem)
        ordinary, *larger = self._parts(problem)
        best = FromScratch(problem, self._solve_part).solve(run, ordinary, starts)
        for part in larger:
            if not best.status.is_conclusive:
                return best._replace(bound=math.inf)
            if (within := part.applied_to(problem)) is None:
                continue
            # A gain that is a tie at this scale is no reason to prefer such large numbers.
            span = np.nan_to_num(np.ptp(row_range(within, 0)), posinf=0.0)
            cutoff = max(best.value + 10 * TIE * span, run.cutoff)
            found = best.followed_by(self._solve_part(within, replace(run, cutoff=cutoff), None))
            if found.status == Status.INFEASIBLE:
                found = best._replace(nodes=found.nodes)
            elif found.point is None:
                found = found._replace(point=best.point, value=best.value, accuracy=best.accuracy)
            best = found._replace(bound=max(found.bound, best.bound))
        return best

    def _solve_part(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        return self.solver.prepare(self.close_ends(problem)).solve(run, starts=starts)

    def _parts(self, problem: Problem) -> Iterator[Variant]:
        """Bounds that together cover all inputs, the smallest numbers first."""
        least, most = allowed_extent(problem)
        far = np.unique(cell_features(problem.cells)[far_cells(problem, self.sizes)])
        cap = np.full(len(least), np.inf)
        cap[far] = _GROWTH * np.maximum(self.sizes, np.abs(np.clip(0.0, least, most)))[far]
        cap = np.where(problem.cells.integer, np.ceil(cap), cap)
        yield Variant(low=-cap, high=cap)
        while ((least < -cap) | (most > cap)).any():
            inner, cap = cap, _GROWTH * cap
            low, high = -cap, cap.copy()
            # One part for each feature that is the first to lie beyond the inner cap.
            for feature in far.tolist():
                for ends in ((-cap[feature], -inner[feature]), (inner[feature], cap[feature])):
                    low[feature], high[feature] = ends
                    yield Variant(low=low.copy(), high=high.copy())
                low[feature], high[feature] = -inner[feature], inner[feature]
