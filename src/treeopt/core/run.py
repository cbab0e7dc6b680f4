"""The limits of one solve, and the reasons for which it ends."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from treeopt.core.clock import Clock
from treeopt.core.progress import Progress

# Optional kernels leave half of a time limit to the search: at least as long as one of them takes
# to compile, and at most so long.
_KERNEL_SECONDS, _SEARCH_SECONDS = 1.0, 10.0


class Status(StrEnum):
    """Why a solve ended. Members compare equal to their lower-case names."""

    OPTIMAL = "optimal"
    FEASIBLE = "feasible"  # another solver's answer, of which nothing more is known
    INFEASIBLE = "infeasible"
    TIME_LIMIT = "time_limit"
    GAP_LIMIT = "gap_limit"
    NODE_LIMIT = "node_limit"
    MEMORY_LIMIT = "memory_limit"
    INTERRUPTED = "interrupted"

    @property
    def is_conclusive(self) -> bool:
        """Whether the solve got as far as was asked: to a proof, or to within the allowed gap."""
        return self in (Status.OPTIMAL, Status.INFEASIBLE, Status.GAP_LIMIT)


def relative_gap(value: float, bound: float) -> float:
    """`abs(bound - value) / abs(value)`: 0 when they are equal, infinite when it has no value."""
    if bound == value:
        return 0.0
    return abs(bound - value) / abs(value) if value and math.isfinite(value) else math.inf


@dataclass
class Run:
    """The limits and the display of one solve. Its methods take values of the problem's row 0."""

    clock: Clock = field(default_factory=Clock)
    threads: int = 1
    gap: float = 0.0
    absolute_gap: float = 0.0
    progress: Progress = field(default_factory=lambda: Progress(False))
    to_user: Callable[[float], float] = float  # monotone, from row 0 to the user's units
    cutoff: float = -math.inf  # only inputs that beat this are of interest
    first_feasible: bool = False  # any feasible input that beats the cutoff will do
    _first_distance: float = field(default=0.0, init=False)

    @property
    def accepts_gap(self) -> bool:
        """Whether the solve may stop short of a proof."""
        return bool(self.gap or self.absolute_gap or self.first_feasible)

    def stop_reason(self, value: float, bound: float) -> Status | None:
        """Why a solve that has come this far must stop, if it must."""
        if self.clock.expired:
            return Status.TIME_LIMIT
        return Status.GAP_LIMIT if self.is_close(value, bound) else None

    def has_time_to_compile(self) -> bool:
        """Whether to begin compiling a kernel that the solve could do without."""
        kept = min(max(self.clock.time_limit / 2, _KERNEL_SECONDS), _SEARCH_SECONDS)
        return self.clock.remaining > kept

    def is_close(self, value: float, bound: float) -> bool:
        """Whether the best value found is close enough to the bound to stop."""
        if self.first_feasible and value > self.cutoff:
            return True
        if not (self.gap or self.absolute_gap) or not math.isfinite(bound - value):
            return False
        value, bound = self.to_user(value), self.to_user(bound)
        return abs(bound - value) <= self.absolute_gap or relative_gap(value, bound) <= self.gap

    def show(self, value: float, bound: float, nodes: int) -> None:
        """Draw the share of the first gap that is closed."""
        if not self.progress.due:
            return
        if not math.isfinite(bound - value):
            self.progress.update(0.0, f"no answer yet, {nodes:,} nodes")
            return
        self._first_distance = max(self._first_distance, bound - value)
        closed = 1 - (bound - value) / self._first_distance if self._first_distance else 1.0
        value, bound = self.to_user(value), self.to_user(bound)
        gap = relative_gap(value, bound)
        self.progress.update(closed, f"best {value:.6g}, bound {bound:.6g}, gap {gap:.2%}")
