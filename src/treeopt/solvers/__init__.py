"""The mixed-integer back ends."""

from treeopt.errors import InputError
from treeopt.solvers.backend import Backend
from treeopt.solvers.gurobi import Gurobi
from treeopt.solvers.scip import SCIP

__all__ = ["SCIP", "Backend", "Gurobi", "resolve_backend"]


def resolve_backend(solver: object) -> Backend:
    """The back end for "gurobi" or "scip", or the one given."""
    if isinstance(solver, Backend):
        return solver
    for backend in (Gurobi, SCIP):
        if isinstance(solver, str) and solver.lower() == backend.name:
            return backend()
    raise InputError(
        f'{solver!r} is not a mixed-integer solver. Use "gurobi", "scip", Gurobi(...) or SCIP(...).'
    )
