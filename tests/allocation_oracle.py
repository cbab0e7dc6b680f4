"""Small allocations, and their optima by listing every plan. Only `predict` is asked."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
import xgboost

import treeopt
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
    small = {"n_estimators": 12, "max_depth": 3, "n_jobs": 1}
    sales = xgboost.XGBRegressor(**small, enable_categorical=True).fit(X, y)
    waste = lightgbm.LGBMRegressor(**small, verbose=-1).fit(X, np.cos(y) + data.staff * code)
    buys = lightgbm.LGBMClassifier(**small, verbose=-1).fit(X, y + random.normal(size=count) > 4)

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
        "spend": Term(spend, lambda r: r.spend),
        "staff": Term(staff, lambda r: r.staff),
        "gifts": Term(feature("offer").isin(["gift"]), lambda r: r.offer == "gift"),
        "outlay": Term(2 * spend + 3 * staff + cost, lambda r: 2 * r.spend + 3 * r.staff + r.cost),
    }
    return Shop(data, terms)


def inputs_of(context: pd.Series, free: list[str]) -> pd.DataFrame:
    """Every input of one row."""
    rows = pd.DataFrame(itertools.product(*(CHOICES[name] for name in free)), columns=free)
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
