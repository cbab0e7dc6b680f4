"""The errors that treeopt raises."""

from typing import Any


class TreeoptError(Exception):
    """The base of every error that treeopt raises."""


class InputError(TreeoptError, ValueError):
    """An argument is wrong, ambiguous or too large."""


class UnsupportedModelError(TreeoptError, ValueError):
    """The model cannot be read exactly."""


class InfeasibleError(TreeoptError, ValueError):
    """No input meets the bounds and constraints.

    Attributes
    ----------
    conflict : tuple of str
        A small set of the constraints and bounds that cannot hold together.
    best : float or None
        For a target that is out of reach, the best value that can be reached.
    """

    def __init__(
        self, message: str, conflict: tuple[str, ...] = (), best: float | None = None
    ) -> None:
        super().__init__(message)
        self.conflict, self.best = conflict, best


class NoSolutionError(TreeoptError, RuntimeError):
    """A limit came before any feasible input was found."""


class SolverError(TreeoptError, RuntimeError):
    """A solver is missing or failed, or its answer did not pass the check."""


# Not a TreeoptError, so that `except Exception` does not swallow Ctrl-C.
class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the call. `result` is the best so far, or None."""

    def __init__(self, result: Any = None) -> None:
        super().__init__("Interrupted; the best result so far is this error's `result`.")
        self.result = result
