"""The optimal tree by trying every tree, and seeded cases to try it on."""

from functools import cache
from itertools import combinations

import numpy as np

import treeopt


def estimator(criterion, **parameters):
    if criterion == "squared_error":
        return treeopt.OptimalTreeRegressor(**parameters)
    return treeopt.OptimalTreeClassifier(criterion=criterion, **parameters)


def leaf_loss(y, weights, criterion):
    if criterion == "squared_error":
        y = y - y[weights.argmax()]
        return weights @ (y - np.average(y, weights=weights)) ** 2
    totals = np.sort(np.bincount(y, weights))
    if criterion == "gini":
        return 2 * totals[1:] @ totals[:-1].cumsum() / totals.sum()
    return totals[:-1].sum()


def every_split(column, is_category):
    """Masks of the rows that go left: by each threshold or set, with missing values either way."""
    missing = np.isnan(column)
    values = np.unique(column[~missing])
    if is_category:
        sets = (chosen for size in range(len(values)) for chosen in combinations(values, size + 1))
        masks = [np.isin(column, chosen) for chosen in sets]
    else:
        masks = [column <= value for value in values]
    return masks + [mask | missing for mask in masks if missing.any()]


def brute_force(
    X,
    y,
    weights,
    max_depth,
    min_samples_leaf,
    alpha,
    min_weight_fraction_leaf=0,
    criterion="misclassification",
    max_leaf_nodes=None,
    categorical_features=(),
):
    """The least objective, and the fewest splits of a tree that has it."""
    kept = weights > 0
    X, y, weights = X[kept], y[kept], weights[kept]
    baseline = leaf_loss(y, weights, criterion) or 1.0
    least_weight = min_weight_fraction_leaf * weights.sum() * (1 - 1e-12)
    masks = [m for i, x in enumerate(X.T) for m in every_split(x, i in categorical_features)]
    splits = {frozenset(np.flatnonzero(mask).tolist()) for mask in masks}

    @cache
    def leaf(rows):
        index = list(rows)
        allowed = len(rows) >= min_samples_leaf and weights[index].sum() >= least_weight
        return leaf_loss(y[index], weights[index], criterion) / baseline if allowed else None

    @cache
    def best(rows, depth, leaves):
        options = [(leaf(rows), 0)]
        shares = [(own, leaves - own) for own in range(1, leaves)] if leaves else [(None, None)]
        for left in {rows & split for split in splits} if depth and leaf(rows) else ():
            right = rows - left
            if leaf(left) is not None and leaf(right) is not None:
                for on_left, on_right in shares:
                    one, other = best(left, depth - 1, on_left), best(right, depth - 1, on_right)
                    options.append((one[0] + other[0] + alpha, one[1] + other[1] + 1))
        least = min(options)[0] * (1 + 1e-11)
        return min((option for option in options if option[0] <= least), key=lambda o: o[::-1])

    return best(frozenset(range(len(y))), max_depth, max_leaf_nodes)


def objective_of(model, X, y, weights, criterion="misclassification"):
    """A fitted tree's objective, from its predictions alone."""
    if criterion == "squared_error":
        losses = (model.predict(X) - y) ** 2
    elif criterion == "gini":
        losses = ((model.predict_proba(X) - (y[:, None] == model.classes_)) ** 2).sum(axis=1)
    else:
        losses = model.predict(X) != y
    baseline = leaf_loss(y[weights > 0], weights[weights > 0], criterion) or 1.0
    return weights @ losses / baseline + getattr(model, "alpha", 0.0) * (model.get_n_leaves() - 1)


def random_case(seed, rows, depths):
    """Inputs with ties and at awkward scales, labels, weights and parameters."""
    rng = np.random.default_rng(seed)
    size, features = rng.integers(rows // 2, rows + 1), rng.integers(1, 4)
    X = rng.integers(0, rng.choice([2, 4, 7, 1000], features), (size, features)).astype(float)
    y = rng.integers(0, rng.choice([2, 2, 3, 5]), size)
    if rng.random() < 0.5:
        y = np.where(rng.random(size) < 0.75, (np.median(X, axis=0) < X).sum(axis=1) % 2, y)
    X = X * rng.choice([1, 1e-8], features) + rng.choice([0, 0, 1e8]) * (rng.random() < 0.5)
    weights = [
        np.ones(size),
        np.ones(size),
        rng.integers(0, 4, size) + (np.arange(size) == 0.0),
        rng.integers(1, 100_000, size).astype(float),  # past 16 bits
        rng.lognormal(size=size),  # past 32 bits
    ][rng.integers(5)]
    parameters = {
        "max_depth": int(rng.choice(depths)),
        "min_samples_leaf": int(rng.choice([1, 1, 2, 3, max(size // 6, 1)])),
        "alpha": float(rng.choice([0, 0, 0.02, 0.125])),
        "min_weight_fraction_leaf": float(rng.choice([0, 0, 0, 0.05, 0.15])),
    }
    return X, y, weights.astype(float), parameters


def random_table(seed, rows, depths, criterion):
    """A case that may also have missing values, categories, a limit on leaves and a number as y."""
    X, y, weights, parameters = random_case(seed, rows, depths)
    rng = np.random.default_rng([seed, 1])
    categories = np.flatnonzero(rng.random(X.shape[1]) < 0.3).tolist()
    for index in categories:
        X[:, index] = rng.integers(0, rng.integers(2, 6), len(y))
    X[rng.random(X.shape) < rng.choice([0, 0, 0.2], X.shape[1])] = np.nan
    if criterion == "squared_error":
        y = y + [0, rng.normal(size=len(y)), rng.lognormal(0, 3, len(y))][rng.integers(3)]
        y = [y * 1.0, y * 1e-8, y + 1e8][rng.integers(3)]
    leaves = int(rng.integers(2, min(2 ** parameters["max_depth"], 8) + 1))
    parameters["max_leaf_nodes"] = leaves if rng.random() < 0.5 else None
    return X, y, weights, parameters | {"categorical_features": categories}
