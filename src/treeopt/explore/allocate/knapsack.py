"""One point for each row under one limit: a multiple-choice knapsack, by dynamic programming.

A *state* is the gain and the slack of a plan that has changed only the rows seen so far. Rows come
in the order of how little a change loses, so the others soon cannot make up for a poor state.
"""

import numpy as np

from treeopt.core.run import Run, Status
from treeopt.core.tolerances import SOLVER_FEASIBILITY
from treeopt.explore.allocate.picking import Picked
from treeopt.explore.allocate.pieces import Pieces, best_of_rows, column_sums

_MOST_ROWS = 20_000  # that have a choice
_MOST_STATES = 20_000_000  # over all rows


def pick_points(pieces: Pieces, constant: float, price: float, run: Run) -> Picked | None:
    """The best plan that beats the run's cutoff; None if that is too much work."""
    starts, priced = pieces.starts, pieces.value[:, :2] @ [1.0, price]
    chosen = best_of_rows(pieces, priced, starts)
    change = pieces.value[:, :2] - pieces.value[chosen, :2][pieces.row]
    loss, ends = priced[chosen][pieces.row] - priced, np.append(starts[1:], len(priced))

    # For each row, the least that a change loses: in all, and per unit of slack spent or freed.
    with np.errstate(divide="ignore", invalid="ignore"):
        rates = [
            np.where(sign * change[:, 1] > 0, loss / abs(change[:, 1]), np.inf) for sign in (-1, 1)
        ]
    least = np.minimum.reduceat([np.where(change[:, 1] != 0, loss, np.inf), *rates], starts, axis=1)
    order = np.flatnonzero(least[0] < np.inf)
    if len(order) > _MOST_ROWS:
        return None
    order = order[least[1:, order].min(axis=0).argsort(kind="stable")]
    later = np.minimum.accumulate(least[:, order[::-1]], axis=1)[:, ::-1]

    origin, slack = column_sums(pieces.value[chosen, :2])
    gain, slack = np.zeros(1), np.array([slack + constant])
    spare = SOLVER_FEASIBILITY / 2 * np.abs(pieces.value[chosen, 1]).sum()
    best, found, ceiling = run.cutoff - origin, None, price * (slack[0] + spare)
    if slack[0] >= -spare and best < 0:
        best, found = 0.0, (0, 0)
    # For each row seen: its options, and for each state, the option taken and the state before.
    steps: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    work, status = 0, Status.OPTIMAL
    for row, (least_loss, spending, freeing) in zip(order, later.T, strict=True):
        options = starts[row] + np.flatnonzero(loss[starts[row] : ends[row]] <= ceiling - best)
        if len(options) < 2:
            continue
        rate = np.where(slack >= -spare, max(price - spending, 0.0), min(price + freeing, 1e200))
        top = np.minimum(rate * (slack + spare), price * (slack + spare) - least_loss)
        alive = np.flatnonzero(gain + top > best)
        if not len(alive):
            break
        if run.clock.expired:
            status = Status.TIME_LIMIT
            break
        if (work := work + len(alive) * len(options)) > _MOST_STATES:
            return None
        gain = (change[options, :1] + gain[alive]).ravel()
        slack = (change[options, 1:] + slack[alive]).ravel()
        kept = _unbeaten(gain, slack)
        gain, slack = gain[kept], slack[kept]
        option, place = np.divmod(kept, len(alive))
        steps.append((options, option.astype(np.int32), alive[place].astype(np.int32)))
        if (last := int((slack >= -spare).sum()) - 1) >= 0 and gain[last] > best:
            best, found = gain[last], (len(steps), last)
    bound = origin + (best if status == Status.OPTIMAL else max(ceiling, best))
    if found is None:
        return Picked(Status.INFEASIBLE if status == Status.OPTIMAL else status, bound)
    count, state = found
    for options, option, parent in reversed(steps[:count]):
        chosen[pieces.row[options[0]]], state = options[option[state]], parent[state]
    plan = pieces.at(chosen)
    return Picked(status, bound, plan, plan.x)


def _unbeaten(gain: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """The states that gain more than any with more slack, from the most slack to the least."""
    order = (-slack).argsort(kind="stable")
    record = np.maximum.accumulate(gain[order])
    return order[np.append(True, record[1:] > record[:-1])]
