"""Solvers that deal with one trait of a problem, and leave all else to another solver."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from treeopt.core.run import Run
from treeopt.problem.solver import FromScratch, Outcome, PreparedSolver, Solver, Starts
from treeopt.problem.structure import Problem


@dataclass(frozen=True)
class Wrapper(ABC):
    """A problem without the trait goes straight to `solver`, and keeps its prepared work."""

    solver: Solver

    @property
    def name(self) -> str:
        return self.solver.name

    def prepare(self, problem: Problem) -> PreparedSolver:
        if self._applies(problem):
            return FromScratch(problem, self._solve)
        return self.solver.prepare(problem)

    @abstractmethod
    def _applies(self, problem: Problem) -> bool:
        """Whether the problem has the trait."""

    @abstractmethod
    def _solve(self, problem: Problem, run: Run, starts: Starts | None) -> Outcome:
        """Solve a variant of such a problem, which may itself have lost the trait."""
