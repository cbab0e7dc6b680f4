"""Proved optima of fitted tree ensembles, as ranges of the inputs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treeopt.ensemble import Ensemble as Ensemble
    from treeopt.errors import InfeasibleError as InfeasibleError
    from treeopt.errors import InputError as InputError
    from treeopt.errors import Interrupted as Interrupted
    from treeopt.errors import NoSolutionError as NoSolutionError
    from treeopt.errors import SolverError as SolverError
    from treeopt.errors import TreeoptError as TreeoptError
    from treeopt.errors import UnsupportedModelError as UnsupportedModelError
    from treeopt.optimal_tree.classifier import OptimalTreeClassifier as OptimalTreeClassifier
    from treeopt.search import Search as Search
    from treeopt.solvers import SCIP as SCIP
    from treeopt.solvers import Gurobi as Gurobi

__version__ = "0.1.0"

# Each name loads on first use, so that `import treeopt` pulls in no heavy library.
_MODULES = {
    "Ensemble": "ensemble",
    "Gurobi": "solvers",
    "InfeasibleError": "errors",
    "InputError": "errors",
    "Interrupted": "errors",
    "NoSolutionError": "errors",
    "OptimalTreeClassifier": "optimal_tree.classifier",
    "SCIP": "solvers",
    "Search": "search",
    "SolverError": "errors",
    "TreeoptError": "errors",
    "UnsupportedModelError": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'treeopt' has no attribute {name!r}")
    return getattr(import_module(f"treeopt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
