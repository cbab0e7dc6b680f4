"""Small allocations, and their optima by listing every plan. Only `predict` is asked."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

import treeopt
from support.models import every_row, small_model
from treeopt import feature, prediction

CHOICES = {"spend": range(7), "staff": range(3), "offer": ["none", "gift", "räbatt"]}
CONTEXT = ["size", "cost"]


class Term(NamedTuple):
    """An expression, and the same in NumPy for a table of inputs."""

    expression: Any
    values: Callable[[pd.DataFrame], np.ndarray]


class Shop(NamedTuple):
    data: pd.DataFrame
    terms: dict[str, Term]


@functools.cache
def shop() -> Shop:
    random, count = np.random.default_rng(0), 1500
    data = pd.DataFrame({name: random.choice(list(own), count) for name, own in CHOICES.items()})
    data["offer"] = pd.Categorical(data.offer, CHOICES["offer"])
    data["size"], data["cost"] = random.uniform(1, 3, count), random.integers(1, 5, count)
    X, code = data.drop(columns="cost"), data.offer.cat.codes
    y = data["size"] * np.sqrt(data.spend + code) + np.sin(data.spend * data["size"] + data.staff)
    light = functools.partial(small_model, "lightgbm", 12, 3, min_child_samples=20)
    sales = small_model("xgboost", 12, 3).fit(X, y)
    waste = light().fit(X, np.cos(y) + data.staff * code)
    buys = light(is_classifier=True).fit(X, y + random.normal(size=count) > 4)

    def sold(rows):
        return sales.predict(rows[X.columns]).astype(float)

    def chance(rows):
        return buys.predict_proba(rows[X.columns])[:, 1]

    spend, staff, cost = map(feature, ("spend", "staff", "cost"))
    terms = {
        "sales": Term(prediction(sales), sold),
        "waste": Term(prediction(waste), lambda rows: waste.predict(rows[X.columns])),
        "profit": Term(prediction(sales) - 0.3 * spend, lambda r: sold(r) - 0.3 * r.spend),
        "chance": Term(prediction(buys), chance),
        "margin": Term((7 - spend) * prediction(buys), lambda r: (7 - r.spend) * chance(r)),
        "volume": Term(spend * prediction(sales), lambda r: r.spend * sold(r)),
        "yield": Term(prediction(sales) / (spend + cost), lambda r: sold(r) / (r.spend + r.cost)),
        "capped": Term(
            treeopt.minimum(prediction(sales), spend), lambda r: np.minimum(sold(r), r.spend)
        ),
        "bowl": Term(
            prediction(buys) * np.log1p(spend) - (spend - 3) ** 2 / 9,
            lambda r: chance(r) * np.log1p(r.spend) - (r.spend - 3) ** 2 / 9,
        ),
        "shifts": Term(spend * staff, lambda r: r.spend * r.staff),
        "spend": Term(spend, lambda r: r.spend),
        "staff": Term(staff, lambda r: r.staff),
        "gifts": Term(feature("offer").isin(["gift"]), lambda r: r.offer == "gift"),
        "outlay": Term(2 * spend + 3 * staff + cost, lambda r: 2 * r.spend + 3 * r.staff + r.cost),
    }
    return Shop(data, terms)


def inputs_of(context: pd.Series, free: list[str]) -> pd.DataFrame:
    """Every input of one row."""
    rows = every_row({name: CHOICES[name] for name in free})
    return rows.assign(**context).astype(shop().data.dtypes.to_dict())


def holds(values: np.ndarray, relation: str, limit: float) -> np.ndarray:
    excess = np.asarray(values, float) - limit
    return {"<=": excess <= 1e-9, ">=": excess >= -1e-9, "==": abs(excess) <= 1e-9}[relation]


def compared(expression: Any, relation: str, limit: float) -> treeopt.Constraint:
    return {"<=": expression <= limit, ">=": expression >= limit, "==": expression == limit}[
        relation
    ]


def all_plans(tables: list[pd.DataFrame], terms: list[Term]) -> np.ndarray:
    """The total of each term for every choice of one input from each table; (plans, terms)."""
    totals = np.zeros((1, len(terms)))
    for table in tables:
        own = np.column_stack([np.asarray(term.values(table), float) for term in terms])
        totals = (totals[:, None] + own).reshape(-1, len(terms))
    return totals


@functools.cache
def campaign() -> tuple[Any, pd.DataFrame]:
    """A model of two amounts between 0 and 10, which may be any number."""
    random = np.random.default_rng(1)
    data = pd.DataFrame(random.uniform(0, 10, (300, 3)).round(), columns=["tv", "web", "size"])
    data += random.uniform(0, 0.1, data.shape) * [0, 0, 1]
    y = 3 + np.sin(data.tv + data["size"]) + np.cos(data.web * data["size"] / 9) + data.tv / 9
    return small_model("boosting", 8, 3, learning_rate=0.5).fit(data, y), data


def best_amounts(
    contexts: pd.DataFrame, gain: Callable, limits: list[tuple[Callable, float, float]], cap: float
) -> float:
    """The campaign's best sum of `gain`, from a column for each corner of each row's cells.

    Functions take (tv, web, prediction), and are linear in the first two. A row's amounts add up
    to at most `cap`, and each of `limits` is a function with the two ends of its total.
    """
    own = [boxes_of(row) for _, row in contexts.iterrows()]
    row, boxes, sales = zip(*((r, *box) for r, some in enumerate(own) for box in some), strict=True)
    corners = np.array([corner for box in boxes for corner in itertools.product(*box)])
    inputs, count = (*corners.T, np.repeat(sales, 4)), len(boxes)
    of_box = sparse.kron(sparse.eye(count), np.ones((1, 4))).tocsr()
    of_row = (np.array(row) == np.arange(len(contexts))[:, None]).astype(float)
    rows = [
        LinearConstraint(sparse.hstack((of_box, -sparse.eye(count))), 0, 0),
        LinearConstraint(np.hstack((np.zeros((len(contexts), 4 * count)), of_row)), 1, 1),
        LinearConstraint(
            sparse.hstack((of_box.multiply(corners.sum(axis=1)), -cap * sparse.eye(count))), ub=0
        ),
        *(
            LinearConstraint(np.append(use(*inputs), np.zeros(count)), *ends)
            for use, *ends in limits
        ),
    ]
    cost, is_whole = np.append(-gain(*inputs), np.zeros(count)), np.arange(5 * count) >= 4 * count
    return -milp(cost, integrality=is_whole, constraints=rows, options={"mip_rel_gap": 1e-9}).fun


def boxes_of(row: pd.Series) -> list[tuple[tuple, float]]:
    """The ends of tv and of web in each box, and its prediction. Idle thresholds are left out."""
    model, data = campaign()
    trees, ends = [tree.tree_ for tree in model.estimators_[:, 0]], []
    for column, name in enumerate(data.columns[:2]):
        cuts = np.concatenate([tree.threshold[tree.feature == column] for tree in trees])
        ends.append(np.array([row[name]] * 2) if name in row else np.unique([0, 10, *cuts]))
    middles = itertools.product(*((own[1:] + own[:-1]) / 2 for own in ends), [row["size"]])
    sales = model.predict(pd.DataFrame(middles, columns=data.columns)).reshape(len(ends[0]) - 1, -1)
    for axis in (0, 1):
        is_new = np.append(True, np.diff(sales, axis=axis).any(axis=1 - axis))
        sales, ends[axis] = sales.compress(is_new, axis), ends[axis][np.append(is_new, True)]
    return list(zip(itertools.product(*map(itertools.pairwise, ends)), sales.ravel(), strict=True))
