"""Small models on a grid of inputs, where `predict` on every point is the whole truth."""

import itertools
from functools import cache

import numpy as np
import pandas as pd

from support.models import predicted, small_model
from treeopt import Search
from treeopt.problem.solver import FromScratch

LEVELS = {"a": range(8), "b": range(0, 60, 10), "c": range(4), "kind": ["ash", "elm", "oak", "yew"]}
KINDS = ["xgboost", "lightgbm", "forest", "binary", "multiclass"]


class Grid:
    """Every numeric column of `data` is an integer, so `points` holds each allowed input."""

    def __init__(self, kind, seed):
        random = np.random.default_rng(seed)
        levels = {**LEVELS, "b": range(51)}
        self.points = self.frame(list(itertools.product(*levels.values())))
        coarse = self.frame(list(itertools.product(*LEVELS.values())))
        self.data = coarse.sample(500, random_state=seed, ignore_index=True)
        if kind == "forest":
            self.points = self.points[self.points.kind == "ash"].drop(columns="kind")
            self.points = self.points.reset_index(drop=True)
        codes = self.data.assign(b=self.data.b // 10, kind=self.data.kind.cat.codes)
        self.data = self.data[list(self.points)]
        self.target = random.normal(size=(8, 6))[codes.a, codes.b] + 0.2 * codes.a.to_numpy()
        self.target += random.normal(size=(6, 4, 4))[codes.b, codes.c, codes.kind]
        self.model = _fit(kind, self.data, self.target, seed)
        self.data.loc[0, "b"] = 1  # or else the numbers between 0 and 10 would count as traces
        self.output = {"multiclass": {"output": 2}}.get(kind, {})
        self.values = self.predict(self.points)
        assert len(np.unique(self.values)) > 20

    @staticmethod
    def frame(rows):
        kinds = pd.CategoricalDtype(LEVELS["kind"])
        return pd.DataFrame(rows, columns=list(LEVELS)).astype({"kind": kinds})

    def predict(self, frame):
        return predicted(self.model, frame[list(self.data)])


def _fit(kind, data, target, seed):
    if kind == "binary":
        return small_model("lightgbm", 8, 4, True, seed).fit(data, target > np.median(target))
    if kind == "multiclass":
        return small_model("lightgbm", 3, 4, True, seed).fit(data, pd.qcut(target, 3, labels=False))
    return small_model(kind, 8, 4, seed=seed).fit(data, target)


@cache
def grid(kind, seed=0):
    return Grid(kind, seed)


class Interrupting:
    """The search, until Ctrl-C comes at the start of one of its solves."""

    name = "search"

    def __init__(self, solves):
        self.left = solves

    def prepare(self, problem):
        return FromScratch(problem, self._solve)

    def _solve(self, problem, run, starts):
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt
        return Search().prepare(problem).solve(run, starts=starts)
