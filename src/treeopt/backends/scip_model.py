"""A program as a PySCIPOpt model, with the plug-ins that watch it and generate its rows."""

import ctypes
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from pyscipopt import (
    SCIP_EVENTTYPE,
    SCIP_RESULT,
    Conshdlr,
    Eventhdlr,
    Expr,
    ExprCons,
    Model,
    Variable,
    scip,
)

from treeopt.backends.program import LinearRows
from treeopt.backends.session import Session
from treeopt.core.run import Status
from treeopt.errors import InputError, SolverError, TreeoptError

_STATUSES = {
    "optimal": Status.OPTIMAL,
    "infeasible": Status.INFEASIBLE,
    "inforunbd": Status.INFEASIBLE,  # our programs are bounded
    "timelimit": Status.TIME_LIMIT,
    "gaplimit": Status.GAP_LIMIT,
    "primallimit": Status.GAP_LIMIT,
    "duallimit": Status.GAP_LIMIT,
    "nodelimit": Status.NODE_LIMIT,
    "totalnodelimit": Status.NODE_LIMIT,
    "stallnodelimit": Status.NODE_LIMIT,
    "sollimit": Status.NODE_LIMIT,
    "bestsollimit": Status.NODE_LIMIT,
    "restartlimit": Status.NODE_LIMIT,
    "memlimit": Status.MEMORY_LIMIT,
    "userinterrupt": Status.INTERRUPTED,
}
# These reductions assume that SCIP has seen every row.
_LAZY_PARAMS = {
    "misc/allowstrongdualreds": False,
    "misc/allowweakdualreds": False,
    "misc/usesymmetry": 0,
    "constraints/components/maxprerounds": 0,
    "constraints/components/propfreq": -1,
}
_LAST = -9_000_000  # a priority below integrality and every linear handler


def solve(session: Session, params: Mapping[str, Any]) -> None:
    """Load, solve and free the session's program."""
    model = Model()
    try:
        _configure(model, params)
        with collector_paused():
            variables = _load(model, session)
        if session.status is None:
            _optimize(model, variables, session)
    except TreeoptError:
        raise
    except Exception as error:  # PySCIPOpt raises nothing more specific.
        raise SolverError(f"SCIP failed: {error} Check `params`, or try another solver.") from error
    finally:
        model.free()


def _configure(model: Model, params: Mapping[str, Any]) -> None:
    model.hideOutput("display/verblevel" not in params)
    for name, value in {"misc/catchctrlc": False, **params}.items():
        try:
            model.setParam(name, value)
        except KeyError:
            raise InputError(f"SCIP has no parameter {name!r}.") from None
        except Exception as error:
            raise InputError(f"SCIP's parameter {name!r} cannot be {value!r}.") from error


def add_columns(
    model: Model, low: np.ndarray, high: np.ndarray, integer: np.ndarray, gain: np.ndarray
) -> Iterator[Any]:
    """Add columns, yielding each variable."""
    kind = np.where(integer, np.where((low >= 0) & (high <= 1), "B", "I"), "C")
    columns = zip(kind.tolist(), low.tolist(), high.tolist(), gain.tolist(), strict=True)
    for number, column in enumerate(columns, model.getNVars()):
        yield model.addVar(f"treeopt{number}", *column)


def add_rows(
    model: Model, variables: list[Any], rows: LinearRows, propagate: bool = True
) -> Iterator[tuple]:
    """Add rows over `variables`, yielding each as `LinearRows.unpack` does."""
    # Filling an empty constraint is several times faster than building an expression.
    empty: dict[tuple[float, float], ExprCons] = {}
    add_coefficient = model.addCoefLinear
    for row in rows.unpack():
        columns, values, low, high = row
        if (low, high) not in empty:
            empty[low, high] = ExprCons(Expr(), low, high)
        constraint = model.addCons(empty[low, high], propagate=propagate)
        for column, value in zip(columns, values, strict=True):
            add_coefficient(constraint, variables[column], value)
        yield row


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading makes several objects per row and no garbage; collecting would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load(model: Model, session: Session) -> list[Any]:
    """Load the program, unless the session is stopped meanwhile."""
    program = session.program
    variables: list[Any] = []
    for variable in add_columns(
        model, program.low, program.high, program.integer, program.objective
    ):
        if session.status is not None:
            return variables
        variables.append(variable)
    for _ in add_rows(model, variables, program.rows):
        if session.status is not None:
            return variables
    model.setMaximize()
    model.addObjoffset(program.constant)
    if session.run.cutoff > -math.inf:
        model.setObjlimit(session.run.cutoff)
    if session.lazy_rows:
        model.setParams(_LAZY_PARAMS)
        handler = _LazyHandler(session, variables)
        model.includeConshdlr(handler, "lazy", "", enfopriority=_LAST, chckpriority=_LAST)
        model.addPyCons(model.createCons(handler, "lazy", separate=False, propagate=False))
    model.includeEventhdlr(_Recorder(session, variables), "recorder", "")
    if session.start is not None:
        start = model.createSol()
        for column in np.flatnonzero(session.start):
            start[variables[column]] = session.start[column]
        model.addSol(start)
    return variables


def _optimize(model: Model, variables: list[Any], session: Session) -> None:
    model.setParam("limits/time", min(model.getParam("limits/time"), session.run.clock.remaining))
    with session.interruptible(_interrupter(model)):
        model.optimizeNogil()
    if model.getStatus() not in _STATUSES:
        raise SolverError(f"SCIP ended with status {model.getStatus()!r}. Try another solver.")
    if model.getNSols():
        session.record_solution(_values(model.getBestSol(), variables))
    session.conclude(_STATUSES[model.getStatus()], _bound(model), model.getNTotalNodes())


def _interrupter(model: Model) -> Callable[[], None]:
    """A call that stops the solve from another thread, even in the middle of a long LP."""
    # PySCIPOpt does not wrap this function, and on Windows its library does not pass it on.
    interrupt_lp = getattr(ctypes.CDLL(scip.__file__), "SCIPinterruptLP", None)
    if interrupt_lp is None:
        return model.interruptSolve
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(model.to_ptr(False), b"scip")

    def interrupt() -> None:
        model.interruptSolve()
        interrupt_lp(ctypes.c_void_p(address), True)

    return interrupt


def _bound(model: Model) -> float:
    # Stopped in the middle of a node, SCIP 10 can report its incumbent as its bound.
    bound = model.getDualbound() if model.getStatus() in ("unknown", "optimal") else math.inf
    return math.inf if model.isInfinity(abs(bound)) else bound


def _values(solution: Any, variables: list[Any]) -> np.ndarray:
    return np.fromiter(map(solution.__getitem__, variables), float, len(variables))


class _Recorder(Eventhdlr):
    """Passes each better solution and bound on to the session."""

    def __init__(self, session: Session, variables: list[Any]) -> None:
        self._session, self._variables = session, variables

    def eventinit(self) -> None:
        self.model.catchEvent(SCIP_EVENTTYPE.GAPUPDATED, self)

    def eventexec(self, event: Any) -> None:
        with self._session.guard():
            if event.getType() == SCIP_EVENTTYPE.BESTSOLFOUND:
                self._session.record_solution(_values(self.model.getBestSol(), self._variables))
            self._session.record_bound(_bound(self.model), self.model.getNTotalNodes())


class _LazyHandler(Conshdlr):
    """Rejects candidates that break a lazy row, and adds the rows that LP solutions break."""

    def __init__(self, session: Session, variables: list[Any]) -> None:
        self._session, self._variables = session, variables

    def conscheck(self, constraints: Any, solution: Any, *_: Any) -> dict[str, Any]:
        def read(columns: np.ndarray) -> np.ndarray:
            return _values(solution, [self._variables[column] for column in columns.tolist()])

        with self._session.guard():
            if self._session.lazy_rows is None or self._session.lazy_rows.accepts(read):
                return {"result": SCIP_RESULT.FEASIBLE}
        return {"result": SCIP_RESULT.INFEASIBLE}

    def consenfolp(self, *_: Any) -> dict[str, Any]:
        return self._enforce(Variable.getLPSol)

    def consenfops(self, *_: Any) -> dict[str, Any]:
        return self._enforce(partial(self.model.getSolVal, None))

    def conslock(self, constraint: Any, kind: int, down: int, up: int) -> None:
        # Unlocked, a variable would be fixed at its best bound before its rows arrive.
        for variable in self._variables:
            self.model.addVarLocksType(variable, kind, down + up, down + up)

    def _enforce(self, value_of: Callable[[Any], float]) -> dict[str, Any]:
        with self._session.guard():
            candidate = np.fromiter(map(value_of, self._variables), float, len(self._variables))
            rows = self._session.broken_rows(candidate, self.model.feastol())
            if rows is None:
                return {"result": SCIP_RESULT.FEASIBLE}
            for row in add_rows(self.model, self._variables, rows):
                self._session.count_generated(*row)
            return {"result": SCIP_RESULT.CONSADDED}
        return {"result": SCIP_RESULT.CUTOFF}  # after an exception, which the session raises
