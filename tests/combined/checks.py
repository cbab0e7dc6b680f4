"""For each public function: draw the rest of a call, make it, and compare with enumeration.

An answer must be allowed, meet the constraints and have the stated value, and no point of the grid
may beat its bound. Where the grid holds every allowed input, that makes an optimum exact.
"""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from combined.cases import Inputs, Term
from combined.worlds import LABELS, LEVELS, SingleWorld
from scipy.optimize import milp
from support.host_models import HOSTS

import treeopt

CLOSE = 2e-5  # xgboost adds in float32
SIGNS = {"max": 1, "min": -1}


def close(value):
    return pytest.approx(value, rel=CLOSE, abs=CLOSE)


def at_most(value, limit):
    return value <= limit or value == close(limit)


def worst(term, sign, inputs):
    """The worst case of an objective at each input, signed so that more is better."""
    return (sign * term.values(inputs)).min(axis=1)


def checked(case, rows, levels=None, constraints=None):
    """Answers as inputs, once they are seen to be allowed and to meet the constraints."""
    for column, values in (levels or case.levels).items():
        is_allowed = rows[column].isin(values)
        if column == "b" and case.is_continuous and len(values) > 1:
            is_allowed |= rows[column].between(np.nanmin(values), np.nanmax(values))
        assert is_allowed.all(), rows
    if "d" in rows:
        rounding = 2.0**-21 if isinstance(case.world, SingleWorld) else 1e-9
        np.testing.assert_allclose(rows["d"], case.world.derive(rows)["d"], rtol=rounding)
    inputs = case.inputs(rows)
    assert case.holds(inputs, CLOSE, constraints).all(), rows
    return inputs


def check_bound(case, status, value, bound, rivals):
    """`value` is NaN if there is no answer. It, the bound and the rivals' values are signed."""
    assert status in ("optimal", "infeasible") or case.limit
    if status == "infeasible":
        assert not len(rivals)
        return
    if len(rivals) and not np.isnan(bound):
        assert at_most(rivals.max(), bound)
    if status == "optimal":
        assert value == close(bound)
    elif not np.isnan(value):
        assert at_most(value, bound)


def attempt(case, is_feasible, function, *arguments, **options):
    """The result of a call; None if it rightly finds no input."""
    try:
        return function(*arguments, **case.options | options)
    except treeopt.InfeasibleError as error:
        message = str(error)
    except treeopt.NoSolutionError:
        assert case.limit in ("time_limit", "node_limit")
        return None
    assert not is_feasible, message
    return None


def draw_problem(case, fixable=("a", "c", "kind")):
    case.draw_fixed(fixable)
    case.draw_tolerance()
    case.draw_constraints()
    objective, sense = case.objective(), case.pick(*SIGNS)
    values = worst(objective, SIGNS[sense], case.grid)
    return objective, sense, values, case.is_rival(case.grid)


def check_result(case, result, objective, sign, rivals):
    inputs = checked(case, case.world.plain([result.x]))
    assert sign * result.value == close(worst(objective, sign, inputs)[0])
    check_bound(case, result.status, sign * result.value, sign * result.bound, rivals)


def check_frame(case, frame, rows, objective, sign, rivals, levels=None):
    """Check a frame's answers, whose inputs are `rows`. `rivals` has the values for each."""
    is_answered = frame["value"].notna().to_numpy()
    if is_answered.any():
        inputs = checked(case, rows[is_answered], levels)
        assert sign * frame["value"][is_answered].to_numpy() == close(
            worst(objective, sign, inputs)
        )
    for row, own in zip(frame[["status", "value", "bound"]].to_numpy(), rivals, strict=True):
        check_bound(case, row[0], sign * row[1], sign * row[2], own)


def optimize(case):
    objective, sense, values, holds = draw_problem(case)
    result = attempt(case, holds.any(), treeopt.optimize, objective.ours, sense)
    if result is None:
        return
    sign = SIGNS[sense]
    check_result(case, result, objective, sign, values[holds])
    assert all(result.x[name] in own for name, own in result.ranges.items())
    if case.chance(0.2):
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["status"] == result.status
        assert f"{result.value:.7g}" in repr(result)
    if case.constraints and not case.limit and not case.is_continuous and case.chance(0.3):
        gains = result.explain()["gain"]
        if len(gains) == len(case.constraints):  # Both sides of an `&` may get a row.
            for gain, dropped in zip(gains, case.constraints, strict=True):
                others = [own for own in case.constraints if own is not dropped]
                best = values[case.holds(case.grid, constraints=others)].max()
                assert sign * result.value + gain == close(best)


def draw_contexts(case):
    """Three rows, the keywords that pass them, and the grid's points that agree with each."""
    columns = case.pick(["c", "kind"], ["a", "kind"], ["a", "c"])
    columns = [own for own in columns if not isinstance(case.tolerance.get(own), set)]
    rows = pd.DataFrame({own: [case.pick(*case.levels[own]) for _ in range(3)] for own in columns})
    keywords = {"columns": [case.names[own] for own in columns]} if case.world.is_array else {}
    points = case.grid.rows[columns].to_numpy()
    return rows, keywords, [(points == row).all(axis=1) for row in rows.to_numpy()]


def optimize_many(case):
    objective, sense, values, holds = draw_problem(case, fixable=["b"])
    contexts, keywords, agrees = draw_contexts(case)
    arguments = objective.ours, case.table(contexts), sense
    frame = attempt(case, holds.any(), treeopt.optimize_many, *arguments, **keywords)
    if frame is not None:
        rows, rivals = case.world.plain(frame).join(contexts), [values[holds & a] for a in agrees]
        check_frame(case, frame, rows, objective, SIGNS[sense], rivals)


def allocate(case):
    objective, sense, values, _ = draw_problem(case, fixable=["b"])
    contexts, keywords, agrees = draw_contexts(case)
    sign, shared, side = SIGNS[sense], case.expression(case.pick(0, 0, 1)), case.pick(1, -1)

    def summed(numbers):
        return sum(np.ix_(*(numbers[holds & own] for own in agrees))).ravel()

    uses = -worst(shared, -side, case.grid)
    holds = case.is_rival(case.grid)
    uses = summed(uses)
    limit = case.clear_limit(uses, case.random.uniform(0, 0.7)) if len(uses) else 0.0
    rules = [own.ours for own in case.constraints] + [side * treeopt.total(shared.ours) <= limit]
    rivals = summed(values)[uses <= limit]
    if case.is_continuous and "nonlinear" in case.traits:  # as the manual advises
        case.limit = case.limit or "gap"
        case.options.setdefault("gap", 1e-3)
    arguments = objective.ours, case.table(contexts), sense
    plan = attempt(case, len(rivals), treeopt.allocate, *arguments, **keywords, constraints=rules)
    if plan is not None:
        inputs = checked(case, case.world.plain(plan.to_frame()).join(contexts))
        assert at_most(-worst(shared, -side, inputs).sum(), limit)
        assert sign * plan.value == close(worst(objective, sign, inputs).sum())
        # Each row may fall short by a derived feature's margin. Then the means are compared.
        count = len(contexts) if case.has_margin else 1
        unit = sign * count
        check_bound(case, plan.status, plan.value / unit, plan.bound / unit, rivals / count)


def alternatives(case):
    objective, sense, values, holds = draw_problem(case)
    apart = {case.names["a"]: 2, case.names["c"]: 1}
    arguments = objective.ours, sense
    found = attempt(case, holds.any(), treeopt.alternatives, *arguments, k=3, min_distance=apart)
    if found is None:
        return
    for result in found:
        check_result(case, result, objective, SIGNS[sense], values[holds])
        gaps = []
        for column in "ac":
            x, within = case.grid.rows[column], result.ranges[case.names[column]]
            gap = np.maximum(within.low - x, x - within.high)
            gaps.append(
                (gap >= apart[case.names[column]]) & (case.names[column] not in result.free)
            )
        # After a distance's first answer, the next must undo changes, which is tested on its own.
        holds = holds & np.any(gaps, axis=0) & ("distance" not in case.traits)
    assert len(found) == 3 or not holds.any() or case.limit


def profile(case):
    objective, sense, values, holds = draw_problem(case, fixable=["c"])
    column = case.pick("a", "b", "a" if "kind" in case.tolerance else "kind")
    arguments = objective.ours, case.names[column], sense
    found = attempt(case, holds.any(), treeopt.profile, *arguments)
    if found is None:
        return
    frame, x = found.to_frame(), case.grid.rows[column]
    rows = case.world.plain(frame)
    if column == "kind" and case.world.is_array:
        x = x.map(LABELS.index)
    # A cell without ends is a label, or else holds the missing value.
    cells = [
        x.between(low, high) if low <= high else x.isin([own])
        for low, high, own in zip(frame["low"], frame["high"], rows[column], strict=True)
    ]
    assert case.limit or np.any(cells, axis=0)[holds].all()
    rivals = [values[holds & cell.to_numpy()] for cell in cells]
    if column == "b" and case.has_slivers:  # In one, b cannot take d off a threshold.
        is_clear = False if case.tolerance else case.grid.is_clear(may_shift=False)
        for place in np.flatnonzero(frame["high"] - frame["low"] < 32 * case.grid.margin):
            rivals[place] = values[holds & cells[place].to_numpy() & is_clear]
    check_frame(case, frame, rows, objective, SIGNS[sense], rivals)


def pareto(case):
    first, sense, values, _ = draw_problem(case)
    second, other = case.expression(case.pick(0, 0, 1)), case.pick(*SIGNS)
    signs, goals = (
        np.array([SIGNS[sense], SIGNS[other]]),
        [(first.ours, sense), (second.ours, other)],
    )
    rivals = np.c_[values, worst(second, signs[1], case.grid)]
    rivals = rivals[holds := case.is_rival(case.grid)]
    n_points = 3 if case.is_continuous or case.chance(0.3) else None
    front = attempt(case, holds.any(), treeopt.pareto, goals, n_points=n_points)
    if front is None or (case.limit and not len(front)):
        return
    inputs = checked(case, case.world.plain([result.x for result in front]))
    found = np.c_[worst(first, signs[0], inputs), worst(second, signs[1], inputs)]
    assert signs * front.values == close(found)
    if case.limit:
        return
    assert front.status == "optimal"
    assert front.is_complete or n_points
    leads, margin = rivals[:, None] - found, CLOSE * (1 + np.abs(found))
    assert not ((leads >= 0).all(axis=2) & (leads > 50 * margin).any(axis=2)).any()
    assert (leads <= margin).all(axis=2).any(axis=1).all() or not front.is_complete
    assert (leads <= margin).any(axis=1).all()  # Both ends are there.


def window(case):
    case.draw_fixed(["a", "c", "kind"])
    case.draw_tolerance()
    case.draw_constraints(counts=(1, 1, 2))
    is_free = "listed" not in case.traits
    between = np.arange(0.5, 2.01, 1 / 16) if is_free else []
    axes = case.levels | {"b": np.unique([*between, *case.levels["b"]])}
    fine = case.inputs(case.world.rows(axes))
    is_safe = case.holds(fine)
    is_feasible = (case.is_rival(case.grid) & case.grid.rows["b"].notna()).any()
    found = attempt(case, is_feasible, treeopt.window)
    if found is None:
        return
    checked(
        case,
        case.world.plain([found.x]),
        case.levels | {"b": [*axes["b"], found.x[case.names["b"]]]},
    )
    is_inside = np.ones(len(is_safe), bool)
    for column, values in axes.items():
        within = found.ranges[case.names[column]]
        is_inside &= fine.rows[column].isin(
            [v for v in values if case.world.own(column, v) in within]
        )
    assert is_safe[is_inside].all()
    # A window is safe between the points of the axes too. They miss some values of d, and the
    # slivers between the thresholds of two models, which differ by rounding.
    if case.world.relation or len(case.in_use) > 1 or case.traits & {"blend", "near"}:
        return
    # Each box with its ends on the grid, as flags along each axis and its least share of a range.
    flags, width = [], np.ones(())
    for column, values in axes.items():
        ends = [v for v in case.levels[column] if v == v]
        if column == "kind" or len(ends) == 1 or (column == "b" and not is_free):
            flags.append(np.eye(len(values)))
            shares = np.ones(len(values))
        else:
            low, high = np.array(list(itertools.combinations_with_replacement(ends, 2))).T
            flags.append(1.0 * ((low[:, None] <= values) & (values <= high[:, None])))
            shares = (high - low) / np.ptp(ends)
        width = np.minimum.outer(width, shares)
    is_unsafe = ~is_safe.reshape([len(values) for values in axes.values()])
    unsafe = np.einsum("abck,Aa,Bb,Cc,Kk->ABCK", is_unsafe, *flags, optimize=True)
    check_bound(case, found.status, found.width, found.bound, width[unsafe == 0])
    assert case.is_continuous or found.width <= width[unsafe == 0].max(initial=0) + CLOSE


def counterfactuals(case):
    model, world = case.models[0], case.world
    case.draw_tolerance(0.15)
    case.draw_constraints(counts=(0, 0, 1))
    rows = world.data[world.data["kind"].isin(case.tolerance.get("kind", LABELS))]
    rows = rows.sample(2, random_state=case.random, ignore_index=True)
    rows = rows.assign(b=rows["b"] if "missing" in case.traits else rows["b"].fillna(1.0))
    rows, norm = world.derive(rows), case.pick(0, 1, 1, 2, "inf")
    case.traits |= {"nonlinear"} if norm in (2, "inf") else set()
    if model.n_classes and case.chance(0.7):
        target = case.output(model)
        goal = case.predicts(model, target)
    else:
        output = case.output(model)
        ours = treeopt.prediction(model.fitted, output)
        goal = case.comparison(Term(ours, lambda at: at.predicted(model.predict, output)))
        target = [goal.ours]
    immutable, increase = case.pick([], ["c"], ["a"]), case.pick([], [], ["b"])
    weights = case.pick({}, {"a": 2.0, "b": 0.5})
    keywords = {
        "norm": norm,
        "immutable": [case.names[own] for own in immutable],
        "increase": [case.names[own] for own in increase],
        "weights": {case.names[own]: factor for own, factor in weights.items()},
    }
    frame = attempt(
        case, True, treeopt.counterfactuals, case.read(model), case.table(rows), target, **keywords
    )
    if frame is None:
        return
    answers, constraints = world.plain(frame), [*case.constraints, goal]
    for place, row in enumerate(rows.to_dict("records")):
        levels = {own: [row[own], *values] for own, values in case.levels.items()}
        levels |= {own: [row[own]] for own in immutable}
        for own in increase:
            levels[own] = [row[own], *(value for value in levels[own] if value > row[own])]

        def distances(inputs, row=row):
            sizes = case.changes(inputs.rows, row)
            sizes = (sizes > 0 if norm == 0 else sizes) * [weights.get(k, 1.0) for k in sizes]
            return np.linalg.norm(sizes, float(norm or 1), axis=1)

        grid = case.inputs(world.rows(levels))
        status, distance, bound = frame[["status", "distance", "bound"]].iloc[place]
        if not np.isnan(distance):
            inputs = checked(case, answers[place : place + 1], levels, constraints)
            assert distance == close(distances(inputs)[0])
        rivals = -distances(grid)[case.is_rival(grid, constraints)]
        check_bound(case, status, -distance, -bound, rivals)


def draw_pairs(case, columns):
    """The model, and its predictions on the grid: a line for each value of the other features."""
    case.draw_fixed([own for own in ("a", "c", "kind") if own not in columns])
    case.draw_tolerance(0.03)
    case.draw_constraints(counts=(0, 0, 1, 2))
    model = case.models[0]
    output = case.options["output"] = case.output(model)
    raw = case.options["raw"] = case.draw_raw()
    values = case.grid.predicted(model.score if raw else model.predict, output)[:, 0]
    values = np.where(case.is_rival(case.grid), values, np.nan)
    values = values.reshape([len(own) for own in case.levels.values()])
    axes = [list(LEVELS).index(own) for own in columns]
    values = np.moveaxis(values, axes, range(-len(axes), 0))
    return case.read(model, raw), values.reshape(-1, np.prod(values.shape[-len(axes) :]))


def checked_pair(case, found, columns):
    rows = checked(case, case.world.plain(found.x)).rows
    assert (rows[[own for own in LEVELS if own not in columns]].nunique(dropna=False) == 1).all()
    model = case.models[0]
    own = (model.score if case.options["raw"] else model.predict)(rows, case.options["output"])
    assert own == close(np.array(found.predictions))
    return rows, own


def sensitivity(case):
    columns = case.pick(["a"], ["b"], ["kind"], ["c", "kind"], ["a", "b"])
    model, values = draw_pairs(case, columns)
    names, is_feasible = [case.names[own] for own in columns], not np.isnan(values).all()
    low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    across = None
    if is_feasible and case.chance(0.3):
        known = values[~np.isnan(values)]
        across = sorted((case.clear_limit(known, 0.3), case.clear_limit(known, 0.7) + 1e-4))
    found = attempt(case, is_feasible, treeopt.sensitivity, model, names, across=across)
    if found is None:
        return
    own = checked_pair(case, found, columns)[1] if found.x else None
    if across is None:
        assert case.limit if own is None else found.value == close(own[1] - own[0])
        check_bound(case, found.status, found.value, found.bound, (high - low)[low <= high])
    elif found.found:
        assert own[0] <= across[0] <= across[1] <= own[1]
    elif found.found is None:
        assert case.limit
    else:
        assert not ((low <= across[0]) & (high >= across[1])).any()


def monotonicity(case):
    column, increasing = case.pick("a", "b", "c"), case.chance(0.5)
    model, values = draw_pairs(case, [column])
    is_feasible, sign = not np.isnan(values).all(), -1 if increasing else 1
    found = attempt(
        case, is_feasible, treeopt.monotonicity, model, case.names[column], increasing=increasing
    )
    if found is None:
        return
    values = sign * values[:, ~np.isnan(case.levels[column])]
    if found.holds:
        assert not (values - np.fmin.accumulate(values, axis=1) > CLOSE).any()
    elif found.holds is None:
        assert case.limit
    else:
        rows, own = checked_pair(case, found, [column])
        assert rows[column][0] < rows[column][1]
        assert 0 < found.value == close(sign * (own[1] - own[0]))
        steps = np.diff(values, axis=1).ravel()
        is_stepwise = column != "b" or not case.is_continuous
        check_bound(case, found.status, found.value, found.bound, steps[(steps > 0) & is_stepwise])


def formulate(case):
    objective, sense, values, holds = draw_problem(case)
    for name in ("solver", "threads", case.limit):
        case.options.pop(name, None)
    case.limit, case.traits = None, case.traits - {"search"} | {"mip"}
    formulation = attempt(case, holds.any(), treeopt.formulate, objective.ours, sense)
    if formulation is None:
        return
    solved = milp(**formulation.milp_arguments() | {"options": {"mip_rel_gap": 0}})
    if solved.x is None:
        assert not holds.any()
        return
    result, sign = formulation.decode(solved.x), SIGNS[sense]
    inputs = checked(case, case.world.plain([result.x]))
    assert sign * result.value == close(worst(objective, sign, inputs)[0])
    assert at_most(values[holds].max(initial=-np.inf), sign * result.value)


def embed(case):
    """The user's own model holds b, and chooses a label, and a and c under a limit."""
    model, host, world = case.models[0], case.pick(*HOSTS)(), case.world
    output, sign, price = case.output(model), case.pick(1, -1), case.pick(0, 0.1)
    a, c = host.variable(1, 5, "I"), host.variable(-1, 1, "I")
    host.require(a + 2 * c <= 4)
    b = case.pick(0.5, 2.0)
    levels, inputs = LEVELS | {"b": [b]}, {"a": a, "b": b, "c": c}
    inputs["kind"] = {world.label(own): host.variable(0, 1, "B") for own in LABELS}
    if "d" in case.names:
        inputs["d"] = {"sum": a + c, "product": a * b, "ratio": a * (1 / b)}[world.relation]
    case.traits |= {"mip"}
    embedded = treeopt.embed(
        host.model,
        case.read(model),
        {case.names[column]: own for column, own in inputs.items()},
        data=case.options["data"],
        output=output,
    )
    value = host.maximise(sign * embedded.output - price * a)
    grid = Inputs(world, world.rows(levels), {}).rows.query("a + 2 * c <= 4")
    best = (sign * model.predict(grid, output) - price * grid["a"]).max()
    assert value == pytest.approx(best, rel=2e-4, abs=CLOSE)  # within the solvers' default gap
    result = embedded.decode()
    assert result.value == close(model.predict(world.plain([result.x]), output)[0])


CHECKS = [
    *[optimize] * 3,
    optimize_many,
    allocate,
    alternatives,
    profile,
    pareto,
    window,
    counterfactuals,
    sensitivity,
    monotonicity,
    formulate,
    embed,
]
