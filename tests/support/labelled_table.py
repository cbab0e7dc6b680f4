"""A small table with text and missing values, whose target is a tree of depth 2."""

import itertools

import numpy as np
import pandas as pd

HOMES = ["rent", "own", "größe $1$", None]
X = pd.DataFrame(itertools.product(HOMES, [1.0, 2.0, 4.0, np.nan]), columns=["home", "income"])
RENTS = X["home"].isin(["rent", "größe $1$"])
Y = np.where(RENTS, np.where(X["income"] > 3, 1.5, 10), np.where(X["income"].isna(), 20, 30))
