"""The SCIP back end."""

from dataclasses import dataclass
from typing import ClassVar

from treeopt.solvers.backend import Backend
from treeopt.solvers.session import Session


@dataclass(frozen=True, kw_only=True)
class SCIP(Backend):
    """Solve Mišić's mixed-integer model with SCIP, which uses one thread.

    Parameters
    ----------
    lazy : bool, default=False
        Generate split constraints as candidates break them, instead of loading them all.
    warm_start : bool, default=True
        Start from the best input that the search's heuristics find.
    params : dict, optional
        SCIP parameters, such as ``{"display/verblevel": 4}``. They override treeopt's own.
    """

    name: ClassVar[str] = "scip"

    def _work(self, session: Session) -> None:
        from treeopt.solvers.scip_model import solve  # Importing PySCIPOpt takes a while.

        solve(session, self.params or {})
