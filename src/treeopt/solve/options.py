"""The options that `optimize` and the functions built on it share."""

import math
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypedDict

import numpy as np

from treeopt.backends import SCIP, Backend, resolve_backend
from treeopt.core.arguments import as_limit, as_mapping
from treeopt.core.clock import Clock
from treeopt.core.progress import Progress
from treeopt.core.run import Run
from treeopt.errors import InputError
from treeopt.expressions.algebra import Expression
from treeopt.expressions.terms import Deviation, Input, Member
from treeopt.mip.solver import MipSolver
from treeopt.mip.wide_integers import relaxed
from treeopt.problem.cells import has_slope
from treeopt.problem.solver import PreparedSolver, Solver
from treeopt.problem.structure import Problem
from treeopt.search import Search

_WARM_START = Search(node_limit=5)
# Many linear constraints on a small model: the one case in which SCIP beats the search.
_MANY_ROWS, _MANY_FEATURES, _FEW_LEAVES = 100, 15, 500


class Options(TypedDict, total=False):
    """The keyword arguments of `optimize`."""

    data: Any
    bounds: Mapping[Any, Any] | None
    fixed: Mapping[Any, Any] | None
    integer: Iterable[Any]
    step: Mapping[Any, float] | float | None
    tolerance: Mapping[Any, Any] | float | str | None
    allow_missing: Iterable[Any]
    output: Hashable | None
    constraints: Any
    derived: Mapping[Any, Any] | str
    solver: Any
    time_limit: float | None
    gap: float
    absolute_gap: float
    threads: int | None
    progress: bool | None


def read_options(options: Mapping[str, Any]) -> tuple[Run, Solver, dict[str, Any]]:
    """Start the clock. Return the run, the solver, and the arguments of `read_statement`."""
    for name in options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"Unknown option {name!r}. The options of optimize are {known}.")
    rest = dict(options)
    time_limit, threads = rest.pop("time_limit", None), rest.pop("threads", None)
    clock = Clock(None if time_limit is None else as_limit(time_limit, "time_limit"))
    if threads is None:
        threads = _usable_cores()
    elif isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1:
        raise InputError(f"`threads` must be a positive whole number or None, not {threads!r}.")
    gap, absolute_gap = (as_limit(rest.pop(name, 0.0), name) for name in ("gap", "absolute_gap"))
    run = Run(clock, int(threads), gap, absolute_gap, Progress(rest.pop("progress", None)))
    return run, choose_solver(rest.pop("solver", "auto")), rest


def read_steps(step: Any) -> tuple[dict[Any, float], float | None]:
    """The user's `step` as the steps of some features, and one for all the others."""
    if step is None:
        return {}, None
    if not hasattr(step, "items"):
        return {}, _as_step(step, "step")
    return {key: _as_step(s, f"step[{key!r}]") for key, s in as_mapping(step, "step").items()}, None


def _as_step(step: Any, name: str) -> float:
    if as_limit(step, name) == math.inf:
        raise InputError(f"`{name}` must be finite.")
    return float(str(step) if isinstance(step, np.floating) else step)  # float32(0.1) means 0.1


def read_sense(sense: str | None, objective: Expression) -> str:
    """The user's `sense`. The default, "max", is refused where it would seek the farthest input."""
    if sense is not None:
        sense_sign(sense)
        return sense
    terms = objective.terms
    if all(isinstance(term, Deviation | Input | Member) for term in terms) and any(
        isinstance(term, Deviation) and factor > 0 for term, factor in terms.items()
    ):
        raise InputError(
            f'The objective {objective} needs a `sense`. Pass "min" for the nearest input, or '
            '"max" if you do want the farthest.'
        )
    return "max"


def sense_sign(sense: str) -> float:
    if not isinstance(sense, str) or sense not in ("max", "min"):
        raise InputError(f'`sense` must be "max" or "min", not {sense!r:.60}.')
    return 1.0 if sense == "max" else -1.0


@dataclass(frozen=True)
class Auto:
    """`solver="auto"`, which chooses by the problem alone."""

    name = "search"

    def choose(self, problem: Problem) -> Solver:
        rows = problem.rows
        if len(rows.constant) <= _MANY_ROWS or rows.softmax:
            return Search()
        is_small = np.count_nonzero(problem.forest.split < 0) <= _FEW_LEAVES
        is_linear = is_small and has_slope(problem).sum() >= _MANY_FEATURES
        return (
            MipSolver(SCIP(), _WARM_START)
            if is_linear and relaxed(problem) is problem
            else Search()
        )

    def prepare(self, problem: Problem) -> PreparedSolver:
        return self.choose(problem).prepare(problem)


def choose_solver(solver: Any) -> Solver:
    """The user's `solver` argument as a solver."""
    if isinstance(solver, str) and solver in ("auto", "search"):
        return Auto() if solver == "auto" else Search()
    if isinstance(solver, Backend) or (isinstance(solver, str) and solver in ("gurobi", "scip")):
        return MipSolver(resolve_backend(solver), _WARM_START)
    if not isinstance(solver, type) and hasattr(solver, "prepare"):
        return solver
    raise InputError(
        f'Unknown solver {solver!r}. Pass "auto", "search", "gurobi", "scip", or an instance such '
        "as treeopt.Search(node_limit=1000)."
    )


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
