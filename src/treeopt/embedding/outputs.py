"""The variable that holds an embedded prediction, and whether the solver can see it in use."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from treeopt.core.tolerances import MIP_TOLERANCE, SUM_ROUNDING
from treeopt.embedding.hosts.base import Host
from treeopt.embedding.scales import Magnitude, Scale, output_scale
from treeopt.errors import SolverError

LEAST_RESOLUTION = 100  # steps that a solver must be able to tell apart in a prediction's range
_TRACER_WEIGHT = 1e-4  # times any ordinary weight, it is a coefficient that solvers keep
_OR_TOGETHER = " If it is summed with rows that vary more, embed them all in one call instead."


class Output:
    """A prediction, as `scale.shift + scale.unit * variable`.

    Solvers drop a tiny coefficient as soon as it is stated. So where the unit is tiny, `expression`
    also holds a *tracer*: a variable fixed at 0, whose coefficients show how the output is used.
    """

    def __init__(self, magnitude: Magnitude, lowest: float, highest: float) -> None:
        self.scale, self.typical = output_scale(magnitude), magnitude.typical
        rounding = SUM_ROUNDING * abs(self.scale.shift)
        ends = np.array([lowest - rounding, highest + rounding])
        self._ends = (ends - self.scale.shift) / self.scale.unit
        self.is_tiny = self.scale.unit < LEAST_RESOLUTION * MIP_TOLERANCE

    def attach(self, host: Host) -> None:
        (shift, unit), is_binary = self.scale, np.zeros(1, bool)
        [self.variable] = host.add_columns(self._ends[:1], self._ends[1:], is_binary)
        self.expression = self.variable
        # The prediction moves a row by about `reach` times the coefficient of `witness` there.
        self.witness, self.reach = self.variable, self.typical / unit
        if self.scale == Scale():
            return
        expression = shift + unit * self.variable
        if self.is_tiny:
            [self.witness] = host.add_columns(np.zeros(1), np.zeros(1), is_binary)
            expression = expression + _TRACER_WEIGHT * self.witness
            self.reach = self.typical / _TRACER_WEIGHT
        self.expression = host.readable(expression)


def warn_of_scale(outputs: Sequence[Output]) -> None:
    if outputs and all(output.is_tiny for output in outputs):
        warnings.warn(
            f"The predictions differ by only about {outputs[0].typical:.1g}, which is within a "
            f"solver's tolerances. Write {outputs[0].scale.applied_to('output')} in your objective "
            "and constraints.",
            stacklevel=3,
        )


def check_uses(host: Host, outputs: Sequence[Output]) -> None:
    """Raise if the user's objective or a constraint holds outputs at a scale that goes unseen.

    Of outputs that are embedded together, some may hardly vary, as long as one beside them does.
    """
    if all(output.scale == Scale() for output in outputs):
        return
    witnesses = [output.witness for output in outputs]
    coefficients, least_gain = host.objective(witnesses)
    variations = np.abs(coefficients) * [output.reach for output in outputs]
    variation, output = variations.max(), outputs[int(variations.argmax())]
    if output.scale != Scale() and 0 < variation < LEAST_RESOLUTION * least_gain:
        raise SolverError(
            f"The prediction moves your objective by about {variation:.1g}, and the solver "
            f"ignores gains of {least_gain:.1g}, so its solution may be far from optimal. "
            f"Solve with {output.scale.applied_to('output')} in place of `output`.{_OR_TOGETHER}"
        )
    rows: dict[Hashable, list[tuple[float, int]]] = defaultdict(list)
    if any(output.is_tiny for output in outputs):
        for row, index, coefficient in host.entries(witnesses):
            rows[row].append((abs(coefficient) * outputs[index].reach, index))
    for variation, index in map(max, rows.values()):
        tolerance, output = host.accuracy.feasibility, outputs[index]
        if output.is_tiny and 0 < variation < LEAST_RESOLUTION * tolerance:
            raise SolverError(
                f"The prediction moves one of your constraints by about {variation:.1g}, and the "
                f"solver may break it by {tolerance:.1g}, so it may not hold. State it with "
                f"{output.scale.applied_to('output')} in place of `output`.{_OR_TOGETHER}"
            )
