"""The SCIP back end."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from treeopt.backends.backend import Backend
from treeopt.backends.session import Session


@dataclass(frozen=True, kw_only=True)
class SCIP(Backend):
    """Solve Mišić's mixed-integer model with SCIP, which uses one thread.

    Parameters
    ----------
    lazy : bool, default=True
        Generate split constraints as candidates break them, instead of loading them all.
    warm_start : bool, default=True
        Start from the best input that the search's heuristics find.
    params : dict, optional
        SCIP parameters, such as ``{"display/verblevel": 4}``. They override treeopt's own.
        ``limits/gap`` and ``limits/absgap`` act as `gap` and `absolute_gap`. Those that are values
        of the objective, such as ``limits/primal``, are refused.
    """

    name: ClassVar[str] = "scip"
    _gaps: ClassVar = {"limits/gap": "gap", "limits/absgap": "absolute_gap"}
    _objective_values: ClassVar = ("limits/primal", "limits/dual", "misc/referencevalue")

    def for_tree_models(self) -> Self:
        # On Mišić's model presolving costs more than it saves, and it can lose the optimum when a
        # constraint touches a threshold. A restart only serves to presolve again, and SCIP 10 fails
        # if it then finds that nothing beats the objective limit.
        own = {"presolving/maxrounds": 0, "presolving/maxrestarts": 0}
        return replace(self, params=own | dict(self.params or {}))

    def _work(self, session: Session) -> None:
        from treeopt.backends.scip_model import solve  # Importing PySCIPOpt takes a while.

        solve(session, self._solver_params())
