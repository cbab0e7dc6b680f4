"""The compiled search: treeopt's default solver."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, NamedTuple

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.errors import InputError
from treeopt.problem.edit import UNCHANGED, Variant
from treeopt.problem.solver import Outcome, Outcomes, PreparedSolver, Starts
from treeopt.problem.structure import Points, Problem
from treeopt.search import outer_approximation
from treeopt.search.batch import solve_batch
from treeopt.search.engine import Engine
from treeopt.search.prepared import Prepared, prepare


@dataclass(frozen=True)
class Search:
    """The compiled branch and bound, which needs no licence.

    Parameters
    ----------
    node_limit : int, optional
        Stop after this many nodes, with status ``"node_limit"``. Unlike a time limit, it gives
        the same result on every run with ``threads=1``.
    memory_limit : float, default=2e9
        Bytes that one solve may hold, beside a few copies of the trees and of `data`. Near the
        limit it uses fewer threads, stores nodes more compactly and goes depth first. It stops,
        with status ``"memory_limit"``, only if that is not enough.
    """

    node_limit: int | None = None
    memory_limit: float = 2e9
    name: ClassVar[str] = "search"

    def __post_init__(self) -> None:
        node_limit = 0 if self.node_limit is None else self.node_limit
        for name, limit in ("node_limit", node_limit), ("memory_limit", self.memory_limit):
            if not isinstance(limit, Real) or not float(limit) >= 0:
                raise InputError(f"{name} must be a number of at least 0, not {limit!r}.")

    def prepare(self, problem: Problem) -> PreparedSolver:
        node_limit = math.inf if self.node_limit is None else self.node_limit
        return _PreparedSearch(prepare(problem), node_limit, self.memory_limit)


class _PreparedSearch(NamedTuple):
    prepared: Prepared
    node_limit: float
    memory_limit: float

    def solve(
        self, run: Run, variant: Variant = UNCHANGED, starts: Starts | None = None
    ) -> Outcome:
        prepared = self.prepared if variant is UNCHANGED else self.prepared.under(variant)
        if prepared is None:
            return Outcome(Status.INFEASIBLE, None, -math.inf, run.cutoff)
        term, nodes = outer_approximation.convex_objective(prepared.problem), self.node_limit
        if term is None or nodes <= outer_approximation.HEAD_START:
            return Engine(prepared, run, starts, nodes, self.memory_limit).solve()
        first = self._replace(prepared=prepared, node_limit=outer_approximation.HEAD_START)
        outcome = first.solve(run, starts=starts)
        if outcome.status != Status.NODE_LIMIT:
            return outcome
        return outer_approximation.finish(prepared.problem, term, run, outcome, self._solve_other)

    def _solve_other(self, problem: Problem, run: Run, nodes_used: int) -> Outcome:
        nodes = self.node_limit - nodes_used
        return Engine(prepare(problem), run, None, nodes, self.memory_limit).solve()

    def solve_many(self, run: Run, features: np.ndarray, held: Points) -> Outcomes:
        return solve_batch(self.prepared, run, features, held, (self.node_limit, self.memory_limit))
