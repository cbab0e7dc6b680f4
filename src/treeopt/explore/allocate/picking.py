"""One piece for each row, and a place within it, chosen by a small mixed-integer program."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from treeopt.backends import SCIP
from treeopt.backends.program import LinearRows, Program, stack
from treeopt.compiler.kinds import Kinds
from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SOLVER_FEASIBILITY
from treeopt.explore.allocate.pieces import Pieces, best_of_rows, column_sums

_LARGEST_GAIN = 1e3  # of one column, in the solver's units
# These programs are small and their bounds are close, so plain branching is several times quicker.
_PARAMS = {
    "numerics/feastol": 1e-9,
    "conflict/enable": False,
    "misc/usesymmetry": 0,
    "presolving/maxrestarts": 0,
    "propagating/probing/maxprerounds": 0,
    "separating/aggregation/freq": -1,
    "separating/maxrounds": 0,
    "separating/maxroundsroot": 5,
}


class Picked(NamedTuple):
    status: Status
    bound: float  # on the gain of any plan made of these pieces
    pieces: Pieces | None = None  # one for each row
    x: np.ndarray | None = None  # (rows, varying features)


class Picker:
    """Rows that have the same choices form a *group*, and the program counts how many take each.

    Every row's values are measured from its best piece. So the program sees only the small
    differences that are left to decide, and rows that differ by a constant fall in one group.
    """

    def __init__(
        self, pieces: Pieces, weights: np.ndarray, kinds: Kinds, moving: np.ndarray
    ) -> None:
        criteria = pieces.value[:, : len(weights)]
        base = criteria[best_of_rows(pieces, criteria @ weights, pieces.starts)]
        self._kinds, self._moving, self._base = kinds, moving, column_sums(base)
        value = pieces.value.copy()
        value[:, : base.shape[1]] -= base[pieces.row]
        # A box is crossed in whole steps or, without a step, in any share of one.
        step, span = kinds.steps.size[moving], pieces.span
        n_steps = np.where(step > 0, np.rint(np.abs(span) / np.where(step > 0, step, 1)), span != 0)
        per_step = pieces.changes() / np.maximum(n_steps, 1)[:, None]

        keys = _keys(pieces, value, per_step, n_steps, base.shape[1])
        order = np.lexsort((keys, pieces.row))
        self._pieces = pieces = pieces.at(order)
        self._n_steps, self._starts = n_steps[order], pieces.starts
        _, first, self._group, self._counts = np.unique(
            np.add.reduceat(keys[order], self._starts),
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        # The first row of each group stands for it: one column counts each of its pieces.
        own = np.flatnonzero(first[self._group][pieces.row] == pieces.row)
        self._own = own = own[self._group[pieces.row[own]].argsort(kind="stable")]
        self._value, self._per_step = value[order[own]], per_step[order[own]]
        self._crossed = np.nonzero(self._n_steps[own])  # a further column for each of these

    def solve(
        self, constants: np.ndarray, run: Run, node_limit: int | None, is_cautious: bool
    ) -> Picked:
        """`run` speaks of the plan's gain. A cautious plan meets curved limits for certain."""
        program, unit = self._program(constants, is_cautious)
        origin = float(self._base[0])
        scaled = replace(
            run,
            to_user=lambda value: run.to_user(origin + unit * value),
            cutoff=(run.cutoff - origin) / unit,
        )
        params = _PARAMS | ({} if node_limit is None else {"limits/totalnodes": node_limit})
        report = SCIP(params=params).solve_program(program, scaled)
        picked = Picked(report.status, origin + unit * report.bound)
        if report.solution is None:
            return picked
        pieces, x = self._plan(report.solution)
        return picked._replace(pieces=pieces, x=x)

    def _program(self, constants: np.ndarray, is_cautious: bool) -> tuple[Program, float]:
        """The program, and the gain that one unit of its objective stands for."""
        (piece, column), count = self._crossed, len(self._own)
        group, n_steps = self._group[self._pieces.row[self._own]], self._n_steps[self._own]
        width, crossing = count + len(piece), count + np.arange(len(piece))
        terms = np.vstack((self._value, self._per_step[piece, :, column]))
        if is_cautious:
            terms[:count, len(constants) :] -= self._pieces.error[self._own, len(constants) :]
        sizes = np.abs(terms).max(axis=0)
        sizes = np.where(
            sizes > 0, sizes, np.maximum(np.abs(self._pieces.value).max(axis=0), 1e-300)
        )
        terms /= sizes

        def at_least(
            low: np.ndarray, row: np.ndarray, at: np.ndarray, data: np.ndarray
        ) -> LinearRows:
            matrix = sparse.csr_array((data, (row, at)), shape=(len(low), width))
            return LinearRows(matrix, low, np.full(len(low), np.inf))

        one_each = at_least(1.0 * self._counts, group, np.arange(count), np.ones(count))
        row, at = np.nonzero(terms[:, 1 : len(constants)].T)
        lacking = -(self._base + constants)[1:] / sizes[1 : len(constants)]
        parts = [
            one_each._replace(high=one_each.low),
            at_least(lacking, row, at, terms[at, 1 + row]),
            # Only a piece that is taken can be crossed.
            at_least(
                np.zeros(len(piece)),
                np.tile(np.arange(len(piece)), 2),
                np.append(piece, crossing),
                np.append(n_steps[piece, column], -np.ones(len(piece))),
            ),
        ]
        owner = np.append(np.arange(count), piece)
        for limit in terms.T[len(constants) :]:
            at = np.flatnonzero(limit)
            owners, row = np.unique(owner[at], return_inverse=True)
            parts.append(at_least(np.zeros(len(owners)), row, at, limit[at]))
        most = self._counts[group]
        high = np.append(most, most[piece] * n_steps[piece, column])
        integer = np.append(np.ones(count, bool), self._kinds.has_step[self._moving[column]])
        objective = _LARGEST_GAIN * terms[:, 0]
        program = Program(objective, 0.0, *stack(parts), np.zeros(width), high, integer)
        return program, sizes[0] / _LARGEST_GAIN

    def _plan(self, solution: np.ndarray) -> tuple[Pieces, np.ndarray]:
        """Deal each group's pieces out to its rows. All but one cross a box fully or not at all."""
        own, kinds, moving = self._own, self._kinds, self._moving
        taken = np.rint(solution[: len(own)]).astype(np.intp)
        crossed = np.zeros((len(own), len(moving)))
        crossed[self._crossed] = solution[len(own) :]
        # For each row, its column, and how many rows before it took the same.
        column, rank = np.empty((2, len(self._group)), np.intp)
        members = self._group.argsort(kind="stable")
        column[members] = np.arange(len(own)).repeat(taken)
        rank[members] = np.arange(len(members)) - (taken.cumsum() - taken).repeat(taken)
        chosen = self._starts + own[column] - self._starts[self._pieces.row[own[column]]]
        pieces, n_steps = self._pieces.at(chosen), self._n_steps[chosen]
        share = np.clip(crossed[column] / np.maximum(n_steps, 1) - rank[:, None], 0.0, 1.0)
        inside = kinds.nearest(moving, pieces.near + share * pieces.span)
        inside = np.where(share > 1 - SOLVER_FEASIBILITY, pieces.far, inside)
        x = pieces.x.copy()
        x[:, : len(moving)] = np.where(share < SOLVER_FEASIBILITY, pieces.near, inside)
        return pieces, x


def _keys(
    pieces: Pieces, value: np.ndarray, per_step: np.ndarray, n_steps: np.ndarray, n_criteria: int
) -> np.ndarray:
    """A hash of each piece's terms, which ignores their rounding."""
    grain = SOLVER_FEASIBILITY * np.maximum(np.abs(pieces.value), np.abs(pieces.tops())).max(axis=0)
    terms = np.dstack((value, per_step)) / np.where(grain > 0, grain, 1.0)[:, None]
    # What several rows cross in all cannot be dealt out if each has limits of its own.
    is_single = per_step[:, n_criteria:].any(axis=(1, 2)) | pieces.error.any(axis=1)
    fields = np.rint(terms).reshape(len(terms), -1), n_steps, is_single * (pieces.row + 1)
    frame = pd.DataFrame(np.column_stack(fields) + 0.0)
    return pd.util.hash_pandas_object(frame, index=False).to_numpy()
