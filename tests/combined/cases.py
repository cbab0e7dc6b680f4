"""Draws a problem from a seed, and evaluates it anywhere by NumPy and the models' `predict`."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from combined.worlds import (
    ARRAYS,
    FRAMES,
    LABELS,
    LEVELS,
    LIBRARIES,
    RELATIONS,
    TARGETS,
    Model,
    SingleWorld,
    TracedWorld,
    World,
    typical,
)

import treeopt

# A model that casts to float32 splits half a float32 step from its threshold. That step differs
# between a feature and one derived from it, and other models have none, which leaves slivers.
# LightGBM's thresholds are one float64 step up, which leaves slivers of a single number.
_SLIVERS = np.r_[
    1e-9,
    0.005,  # between the thresholds of `near` on a and on a sum
    np.outer((-1.7, -1.2, 1.2, 1.7), 2.0 ** -np.arange(22, 29)).ravel(),
    2.0 ** -np.arange(50, 54),
]
# The share of its largest value by which `step=0` keeps a derived feature off thresholds.
_MARGIN, _SINGLE_MARGIN = 4e-9, 1e-6


class Term(NamedTuple):
    """An expression with `values(inputs)`, or a constraint with `values(inputs, leniency)`."""

    ours: Any
    values: Callable


class Inputs:
    """Plain rows with their deviations. Values have a line for each row, and a column for each
    deviation, or one column if they do not deviate."""

    def __init__(self, world, rows, tolerance):
        self.rows, self._world, self._known = rows, world, {}
        self._seen, self._tolerance = rows, tolerance
        for column, size in tolerance.items():
            values = _deviations(rows[column].to_numpy(), size, world)
            seen = self._seen.iloc[np.arange(len(self._seen)).repeat(values.shape[1])]
            count = len(self._seen) // len(rows)
            self._seen = seen.assign(**{column: values.repeat(count, axis=0).ravel()})

    def column(self, name):
        return self.rows[name].to_numpy()[:, None]

    @functools.cached_property
    def nominal(self):
        return Inputs(self._world, self.rows, {}) if self._seen is not self.rows else self

    def predicted(self, method, *arguments, scenario=None):
        key = (method, arguments, scenario)
        if key not in self._known:
            seen = self._world.derive(scenario(self._seen) if scenario else self._seen)
            self._known[key] = method(seen, *arguments).reshape(len(self.rows), -1)
        return self._known[key]

    @property
    def margin(self):
        return _SINGLE_MARGIN if isinstance(self._world, SingleWorld) else _MARGIN

    def is_clear(self, may_shift=True):
        """Whether a b next to each row's own gives all predictions so far, and keeps each d that
        they read its margin off the thresholds. If not, the row lies in a sliver."""
        share = self.margin
        shifts = 1 + share * np.r_[0, np.outer((-1, 1), 2.0 ** np.arange(-1, 6)).ravel()]
        rows = self.rows.iloc[np.arange(len(self.rows)).repeat(len(shifts))]
        rows = rows.assign(b=np.outer(self.rows["b"], shifts).ravel().clip(0.5, 2))
        flags = np.ones((len(self.rows), len(shifts)), bool)
        for (method, arguments, scenario), values in self._known.items():
            seen = self._world.derive(scenario(rows) if scenario else rows)
            for margin in np.array((-1, 1)) * share * seen["d"].max():
                moved = method(seen.assign(d=seen["d"] + margin), *arguments)
                flags &= np.isclose(moved.reshape(flags.shape), values, rtol=1e-12, atol=0)
        return flags.any(axis=1) if may_shift else flags[:, 0]

    def is_steady(self):
        """Whether a b next to each row's own has the same extremes under the tolerance, in all
        predictions so far. If not, two thresholds leave that b alone between them."""
        flags = np.zeros(len(self.rows), bool)
        for shift in -32 * self.margin, 32 * self.margin:
            b = (self.rows["b"] * (1 + shift)).clip(0.5, 2)
            other = Inputs(self._world, self.rows.assign(b=b), self._tolerance)
            is_same = (b != self.rows["b"]).to_numpy(copy=True)
            for (method, arguments, scenario), values in self._known.items():
                moved = other.predicted(method, *arguments, scenario=scenario)
                for extreme in np.min, np.max:
                    is_same &= np.isclose(extreme(moved, 1), extreme(values, 1), 1e-12, 0)
            flags |= is_same
        return flags


def _deviations(x, size, world):
    """For each value, others within its tolerance that meet each stretch between two thresholds."""
    if isinstance(size, set):
        return np.tile(np.array(sorted(size), object), (len(x), 1))
    share, size = (float(size[:-1]) / 100, 0) if isinstance(size, str) else (0, size)
    low, high = (x * (1 + side * share) + side * size for side in (-1, 1))  # No x is negative.
    # Thresholds lie at multiples of a quarter, and those of a product or ratio at 24ths of a.
    unit = 1 / 48 if world.relation in ("product", "ratio") else 1 / 8
    count = int(np.nanmax(high - x, initial=0) / unit) + 2
    steps = np.arange(-count, count + 1) * unit
    steps = np.r_[steps, np.add.outer(steps[steps % 0.25 == 0], _SLIVERS).ravel()]
    around = np.round(x / 0.25)[:, None] * 0.25 + steps
    return np.c_[x, low, high, around.clip(low[:, None], high[:, None])]


class Case:
    """A world with its models, and the options of one call. `traits` names what was drawn."""

    def __init__(self, seed):
        self.random, self.traits = np.random.default_rng(seed), set()
        # Every third case draws rare options often, or several of them would hardly ever meet.
        self._least_share = 0.4 * (seed % 3 == 0)
        relation = self.pick(None, None, None, *RELATIONS)
        kind = self.pick(World, World, World, SingleWorld, TracedWorld if relation else World)
        self.world = kind(self.pick("ascii", "accents", "numbers"), relation, self.chance(0.2))
        forms = ARRAYS if self.world.is_array else FRAMES
        # The last of each is made of Python's floats.
        self.names, self.form = (
            self.world.names,
            self.pick(*forms[: -(kind is SingleWorld) or None]),
        )
        self.models, self.in_use = [self.model(), self.model()], set()
        self.options, self.levels, self.tolerance = {}, dict(LEVELS), {}
        self.constraints, self.is_continuous = [], False
        self._draw_data()
        self._draw_domain()
        self._draw_solver()

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def chance(self, share):
        return bool(self.random.random() < max(share, self._least_share))

    def model(self, targets=TARGETS):
        return Model(self.world, self.pick(*LIBRARIES), self.pick(*targets))

    def table(self, rows):
        return self.world.table(rows, self.form)

    def add(self, option, column, value):
        self.options.setdefault(option, {})[self.names[column]] = value

    def _draw_data(self):
        world, data = self.world, self.table(self.world.data)
        self.options["data"] = treeopt.Data(data) if self.chance(0.1) else data
        if world.relation:
            self.traits |= {"derived", f"derived {world.relation}"}
        if isinstance(world, TracedWorld):
            self.traits.add("traced")
        # Without a model, the order of the columns would decide which one is found derived.
        elif world.relation and (self.chance(0.5) or self.form == "reordered"):
            function, *parts = RELATIONS[world.relation]
            self.add("derived", "d", function(*(self.feature(k).ours for k in parts)))
        if world.is_array:
            self.options["integer"] = [self.names["a"], self.names["c"]]
            self.add("bounds", "kind", {0, 1, 2})

    def _draw_domain(self):
        way = self.pick("step", "step", "listed", "continuous")
        self.traits.add(way)
        if way == "step":
            self.add("step", "b", 0.5)
        elif way == "listed":
            self.levels["b"] = self.pick(LEVELS["b"], [0.5, 1.5, 2.0])
            self.add("bounds", "b", set(self.levels["b"]))
        else:
            self.is_continuous = True
            # By default, a derived feature would keep off the grid's points on its thresholds.
            if self.world.relation or self.chance(0.3):
                self.options["step"] = 0
        if self.world.has_missing and self.chance(0.6):
            self.traits.add("missing")
            self.options["allow_missing"] = [self.names["b"]]
            self.levels["b"] = [*self.levels["b"], np.nan]
        if self.chance(0.25):
            low, high = self.pick((2, 5), (1, 4), (2, 3))
            self.levels["a"] = list(range(low, high + 1))
            self.add("bounds", "a", self.pick((low, high), (low - 0.5, high + 0.25)))
        if self.chance(0.15):
            self.levels["kind"] = self.pick(LABELS[1:], LABELS[::2])
            self.add("bounds", "kind", set(map(self.world.label, self.levels["kind"])))

    def _draw_solver(self):
        self.solver = self.pick("auto", "search", "search", "scip", "gurobi")
        self.traits.add("search" if self.solver in ("auto", "search") else "mip")
        self.options |= {"solver": self.solver, "threads": self.pick(1, 1, 2)}
        self.limit = self.pick(*[None] * 12, "gap", "absolute_gap", "time_limit", "node_limit")
        if self.limit == "node_limit":
            self.options["solver"] = treeopt.Search(node_limit=self.pick(1, 3))
            self.traits = self.traits - {"mip"} | {"search"}
        elif self.limit:
            self.options[self.limit] = self.pick(0, 0.02) if self.limit == "time_limit" else 0.2

    def draw_fixed(self, columns):
        if self.chance(0.25):
            column = self.pick(*columns)
            self.levels[column] = [value := self.pick(*LEVELS[column][1:3])]
            self.options.get("bounds", {}).pop(self.names[column], None)
            self.add("fixed", column, self.world.own(column, value))

    def draw_tolerance(self, share=0.25):
        if not self.chance(share):
            return
        choices = [{"a": 0.6}, {"a": "15%"}]
        if self.world.relation in (None, "sum"):
            choices += [{"b": 0.3}, {"b": "20%"}]
        if not self.world.is_array and len(self.levels["kind"]) == 3:
            choices += [{"kind": set(LABELS[:2])}, {"kind": set(LABELS[1:]), "a": 0.3}]
        self.tolerance = self.pick(*choices)
        self.traits.add("tolerance")
        for column, size in self.tolerance.items():
            self.add("tolerance", column, size)
        if "kind" in self.tolerance:  # It is not chosen, so any of its labels stands for all.
            self.levels["kind"] = sorted(self.tolerance["kind"])

    def draw_constraints(self, counts=(0, 1, 1, 2), depths=(0, 0, 0, 1)):
        drawn = [self.constraint(self.pick(*depths)) for _ in range(self.pick(*counts))]
        self.constraints += drawn
        ours = [constraint.ours for constraint in self.constraints]
        named = {f"rule {place}": own for place, own in enumerate(ours)}
        self.options["constraints"] = self.pick(ours, named)

    def inputs(self, rows):
        return Inputs(self.world, rows, self.tolerance)

    @functools.cached_property
    def grid(self):
        """Every allowed input; or, if b is continuous, those at its values in the data."""
        return self.inputs(self.world.rows(self.levels))

    @functools.cached_property
    def sample(self):
        return Inputs(self.world, self.world.rows(LEVELS), {})

    def holds(self, inputs, leniency=0.0, constraints=None):
        flags = np.ones(len(inputs.rows), bool)
        for constraint in self.constraints if constraints is None else constraints:
            flags &= constraint.values(inputs, leniency).all(axis=1)
        return flags

    @property
    def has_margin(self):
        """Whether d is kept off its thresholds, some of which lie at values of the grid."""
        is_smooth = self.is_continuous and len(self.levels["b"]) > 1
        return is_smooth and self.world.relation in ("product", "ratio")

    @property
    def has_slivers(self):
        """Whether the margin may hide points of the grid. It hides no row of the data."""
        return self.has_margin and bool(self.traits & {"tolerance", "shifted"})

    def is_rival(self, inputs, constraints=None):
        """Which inputs meet the constraints and must be searched, given what was evaluated."""
        flags = self.holds(inputs, constraints=constraints)
        if self.has_slivers:
            flags &= inputs.is_steady() if self.tolerance else inputs.is_clear()
        return flags

    def feature(self, column=None):
        if column is None:
            columns = ["a", "c", *"b" * 2, *"d" * ("d" in self.names)]
            column = self.pick(*(columns[:2] if "missing" in self.traits else columns))
        return Term(treeopt.feature(self.names[column]), lambda at: at.column(column).astype(float))

    def membership(self):
        self.traits.add("membership")
        column, values = self.pick(("kind", LABELS[:2]), ("kind", LABELS[2:]), ("a", [2, 5]))
        ours = self.feature(column).ours.isin([self.world.own(column, own) for own in values])
        return Term(ours, lambda at: 1.0 * np.isin(at.column(column), values))

    def draw_raw(self):
        """Whether to take a model's score before the link."""
        is_raw = self.chance(0.15)
        self.traits |= {"raw"} if is_raw else set()
        return is_raw

    def read(self, model, raw=False):
        """The model as the user passes it: as fitted, or read once."""
        self.in_use.add(model)
        if raw and (model.library, model.target) != ("boosting", "binary"):
            self.traits.add("score")
        elif model.target == "multiclass" and model.library not in ("forest", "optimal"):
            self.traits.add("softmax")
        elif (model.library, model.target) == ("boosting", "binary"):
            self.traits.add("blend")
        elif model.target == "count" or model.library not in ("forest", "optimal"):
            self.traits.add("link" if model.target != "number" else "score")
        if self.chance(0.1):
            return treeopt.Ensemble.from_model(model.fitted, self.options["data"])
        return model.fitted

    def output(self, model):
        return int(self.random.integers(model.n_classes)) if model.n_classes else None

    def prediction(self):
        model, fixed, scenario = self.pick(*self.models), None, None
        output = self.output(model)
        if self.chance(0.1):
            self.traits.add("scenario")
            fixed, scenario = {self.names["c"]: 1}, lambda rows: rows.assign(c=1)
        elif self.chance(0.1):
            self.traits.add("shifted")
            fixed = {self.names["a"]: self.feature("a").ours + 1}
            scenario = lambda rows: rows.assign(a=rows["a"] + 1)  # noqa: E731
        raw = self.draw_raw()
        ours = treeopt.prediction(self.read(model, raw), output, fixed=fixed, raw=raw)
        method = model.score if raw else model.predict
        return Term(ours, lambda at: at.predicted(method, output, scenario=scenario))

    def changes(self, rows, row):
        """How far each column of the rows is from a row, as a share of its range; by column."""
        sizes = {}
        for column, own in row.items():
            if column not in self.names:
                continue
            if column == "kind" and not self.world.is_array:
                sizes[column] = 1.0 * (rows[column].to_numpy() != own)
                continue
            new, span = rows[column], self.world.data[column]
            if column == "kind":
                new, own, span = new.map(LABELS.index), LABELS.index(own), pd.Series([0, 2])
            size = np.abs(new.to_numpy(float) - own) / (span.max() - span.min())
            sizes[column] = np.where(new.isna() & np.isnan(own), 0, np.nan_to_num(size, nan=1))
        return pd.DataFrame(sizes)

    def distance(self):
        row = {column: self.pick(*LEVELS[column]) for column in self.pick("ab", "abc", "ac")}
        norm, named = self.pick(0, 1, 1, 2, np.inf), {self.names[k]: v for k, v in row.items()}
        self.traits |= {"distance"} | ({"nonlinear"} if norm > 1 else set())
        ours = treeopt.distance(named, norm=norm) if norm else treeopt.changes(named)
        return Term(ours, lambda at: np.linalg.norm(self.changes(at.rows, row), norm, 1, True))

    def expression(self, depth):
        if depth == 0:
            leaves = [self.feature] * 3 + [self.prediction] * 6 + [self.distance, self.membership]
            return self.pick(*leaves)()
        one, two = self.expression(depth - 1), self.expression(self.random.integers(depth))
        k = self.pick(-2, -0.5, 0.25, 1, 1.5)
        ways = [
            *[lambda x, y, _: x + k * y] * 6,
            lambda x, y, _: (x + k) * y,
            lambda x, y, _: x * y,
            lambda x, y, _: x / (abs(y) + 1),
            lambda x, y, library: library.minimum(x, k * y),
            lambda x, y, library: library.maximum(x, y + k),
            lambda x, y, _: abs(x - k) - y,
            lambda x, y, _: x + k * np.log(y**2 + 1),
        ]
        way = self.pick(*ways)
        self.traits.add("sum" if way is ways[0] else "nonlinear")
        return Term(
            way(one.ours, two.ours, treeopt), lambda at: way(one.values(at), two.values(at), np)
        )

    def objective(self):
        """A bare model sets the option `output`."""
        if self.chance(0.7):
            return self.expression(self.pick(0, 1, 1, 2))
        model = self.models[0]
        output = self.options["output"] = self.output(model)
        return Term(self.read(model), lambda at: at.predicted(model.predict, output))

    def clear_limit(self, values, share):
        """A number near a quantile of the values, and so far from each that no rounding decides."""
        levels = np.unique(values)
        gaps = np.flatnonzero(np.diff(levels) > 1e-3)
        if not len(gaps):
            return float(levels[-1] + 1 if share > 0.5 else levels[0] - 1)
        place = gaps[np.abs(levels[gaps] - np.quantile(values, share)).argmin()]
        return float(levels[place] + 0.437 * (levels[place + 1] - levels[place]))

    def comparison(self, term):
        values, sign = term.values(self.sample), self.pick(1, -1)
        if (values % 1 == 0).all() and not self.is_continuous and self.chance(0.2):
            limit = self.pick(*values.ravel())
            return Term(term.ours == limit, lambda at, _: np.isclose(term.values(at), limit))
        limit = self.clear_limit(values, 0.5 + sign * self.random.uniform(-0.15, 0.4))
        return Term(
            term.ours <= limit if sign > 0 else term.ours >= limit,
            lambda at, leniency: sign * (term.values(at) - limit) <= leniency,
        )

    def predicts(self, model, label):
        return Term(
            treeopt.predicts(self.read(model), label),
            lambda at, _: at.predicted(model.classify) == label,
        )

    def near(self):
        """It counts at the chosen input, but for a window it must hold as predictions do."""
        self.traits.add("near")
        own, is_window = typical(self.world), "window" in self.traits
        return Term(
            own.near, lambda at, _: (at if is_window else at.nominal).predicted(own.score) >= 0
        )

    def constraint(self, depth):
        if depth:
            one, two = self.constraint(depth - 1), self.constraint(0)
            self.traits.add("logic")
            join = self.pick(operator.or_, operator.or_, operator.and_)
            if self.chance(0.3):
                inner = one
                one = Term(~inner.ours, lambda at, leniency: ~inner.values(at, -leniency))
            return Term(
                join(one.ours, two.ours),
                lambda at, leniency: join(one.values(at, leniency), two.values(at, leniency)),
            )
        # What `near` learns depends on the columns' order, which a model may or may not set.
        if self.chance(0.06) and self.form != "reordered":
            return self.near()
        model = self.pick(*self.models)
        if model.n_classes and self.chance(0.3):
            return self.predicts(model, self.output(model))
        if self.chance(0.1):
            member = self.membership()
            return Term(member.ours, lambda at, _: member.values(at) > 0)
        return self.comparison(self.expression(self.pick(0, 0, 1)))
