"""The user's own model in each modelling tool that `embed` takes, behind one interface."""

import sys
from importlib import import_module
from typing import Any

from treeopt.embedding.hosts.base import Host
from treeopt.errors import InputError

# Each of our modules, with the module and class of the models that it takes.
_HOSTS = {
    "gurobi": ("gurobipy", "Model"),
    "highs": ("highspy", "Highs"),
    "pyomo": ("pyomo.core.base.block", "BlockData"),
    "scip": ("pyscipopt", "Model"),
}
LIBRARIES = {module.partition(".")[0] for module, _ in _HOSTS.values()}


def host_of(model: Any) -> Host:
    for name, (module, kind) in _HOSTS.items():
        if module in sys.modules and isinstance(model, getattr(sys.modules[module], kind)):
            return import_module(f"{__name__}.{name}").Model(model)
    raise InputError(
        "The first argument of embed must be a gurobipy.Model, a pyscipopt.Model, a highspy.Highs, "
        f"or one model or block of pyomo.environ, not a {type(model).__name__}. For another tool, "
        "use treeopt.formulate."
    )
