"""Proved optima of fitted tree ensembles, as ranges of the inputs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treeopt.backends import SCIP as SCIP
    from treeopt.backends import Gurobi as Gurobi
    from treeopt.embedding.embed import embed as embed
    from treeopt.embedding.formulate import formulate as formulate
    from treeopt.errors import InfeasibleError as InfeasibleError
    from treeopt.errors import InputError as InputError
    from treeopt.errors import Interrupted as Interrupted
    from treeopt.errors import NoSolutionError as NoSolutionError
    from treeopt.errors import SolverError as SolverError
    from treeopt.errors import TreeoptError as TreeoptError
    from treeopt.errors import UnsupportedModelError as UnsupportedModelError
    from treeopt.explore.allocate.optimize import allocate as allocate
    from treeopt.explore.allocate.plan import Plan as Plan
    from treeopt.explore.alternatives import Alternatives as Alternatives
    from treeopt.explore.alternatives import alternatives as alternatives
    from treeopt.explore.counterfactuals.advice import counterfactuals as counterfactuals
    from treeopt.explore.counterfactuals.advice import what_changes as what_changes
    from treeopt.explore.many import optimize_many as optimize_many
    from treeopt.explore.pareto import Front as Front
    from treeopt.explore.pareto import pareto as pareto
    from treeopt.explore.profile import Profile as Profile
    from treeopt.explore.profile import profile as profile
    from treeopt.explore.sizes import SizeStudy as SizeStudy
    from treeopt.explore.sizes import size_study as size_study
    from treeopt.explore.verification.monotonicity import monotonicity as monotonicity
    from treeopt.explore.verification.result import Monotonicity as Monotonicity
    from treeopt.explore.verification.result import Sensitivity as Sensitivity
    from treeopt.explore.verification.sensitivity import sensitivity as sensitivity
    from treeopt.explore.window.result import Window as Window
    from treeopt.explore.window.search import window as window
    from treeopt.expressions.algebra import Expression as Expression
    from treeopt.expressions.constraints import Constraint as Constraint
    from treeopt.expressions.functions import changes as changes
    from treeopt.expressions.functions import distance as distance
    from treeopt.expressions.functions import feature as feature
    from treeopt.expressions.functions import maximum as maximum
    from treeopt.expressions.functions import minimum as minimum
    from treeopt.expressions.functions import near as near
    from treeopt.expressions.functions import prediction as prediction
    from treeopt.expressions.functions import predicts as predicts
    from treeopt.expressions.functions import total as total
    from treeopt.model.ensemble import Ensemble as Ensemble
    from treeopt.model.ranges import Categories as Categories
    from treeopt.model.ranges import Interval as Interval
    from treeopt.model.table import Data as Data
    from treeopt.optimal_tree.classifier import OptimalTreeClassifier as OptimalTreeClassifier
    from treeopt.optimal_tree.regressor import OptimalTreeRegressor as OptimalTreeRegressor
    from treeopt.precompiling import precompile as precompile
    from treeopt.search import Search as Search
    from treeopt.solve.optimize import optimize as optimize
    from treeopt.solve.result import Result as Result

__version__ = "0.1.0"

# Each name loads on first use, so that `import treeopt` pulls in no heavy library.
_MODULES = {
    "Alternatives": "explore.alternatives",
    "Categories": "model.ranges",
    "Constraint": "expressions.constraints",
    "Data": "model.table",
    "Ensemble": "model.ensemble",
    "Expression": "expressions.algebra",
    "Front": "explore.pareto",
    "Gurobi": "backends",
    "InfeasibleError": "errors",
    "InputError": "errors",
    "Interrupted": "errors",
    "Interval": "model.ranges",
    "Monotonicity": "explore.verification.result",
    "NoSolutionError": "errors",
    "OptimalTreeClassifier": "optimal_tree.classifier",
    "OptimalTreeRegressor": "optimal_tree.regressor",
    "Plan": "explore.allocate.plan",
    "Profile": "explore.profile",
    "Result": "solve.result",
    "SCIP": "backends",
    "Search": "search",
    "Sensitivity": "explore.verification.result",
    "SizeStudy": "explore.sizes",
    "SolverError": "errors",
    "TreeoptError": "errors",
    "UnsupportedModelError": "errors",
    "Window": "explore.window.result",
    "allocate": "explore.allocate.optimize",
    "alternatives": "explore.alternatives",
    "changes": "expressions.functions",
    "counterfactuals": "explore.counterfactuals.advice",
    "distance": "expressions.functions",
    "embed": "embedding.embed",
    "feature": "expressions.functions",
    "formulate": "embedding.formulate",
    "maximum": "expressions.functions",
    "minimum": "expressions.functions",
    "monotonicity": "explore.verification.monotonicity",
    "near": "expressions.functions",
    "optimize": "solve.optimize",
    "optimize_many": "explore.many",
    "pareto": "explore.pareto",
    "precompile": "precompiling",
    "prediction": "expressions.functions",
    "predicts": "expressions.functions",
    "profile": "explore.profile",
    "sensitivity": "explore.verification.sensitivity",
    "size_study": "explore.sizes",
    "total": "expressions.functions",
    "what_changes": "explore.counterfactuals.advice",
    "window": "explore.window.search",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'treeopt' has no attribute {name!r}")
    return getattr(import_module(f"treeopt.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
