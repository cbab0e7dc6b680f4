"""The optimal classification tree by trying every tree, and seeded cases to try it on."""

from functools import cache

import numpy as np


def brute_force(X, y, weights, max_depth, min_samples_leaf, alpha, min_weight_fraction_leaf=0):
    """The least objective, and the fewest splits of a tree that has it."""
    kept = weights > 0
    X, y, weights = X[kept], y[kept], weights[kept]

    def errors(rows):
        totals = np.bincount(y[rows], weights[rows])
        return totals.sum() - totals.max()

    baseline = errors(np.arange(len(y))) or 1.0
    least_weight = min_weight_fraction_leaf * weights.sum() * (1 - 1e-12)

    @cache
    def best(members, depth):
        rows = np.array(members)
        options = [(errors(rows) / baseline, 0)]
        for column in X[rows].T if depth and options[0][0] else ():
            for value in np.unique(column)[:-1]:
                sides = rows[column <= value], rows[column > value]
                lightest = min(weights[side].sum() for side in sides)
                if min(map(len, sides)) >= min_samples_leaf and lightest >= least_weight:
                    left, right = (best(tuple(side.tolist()), depth - 1) for side in sides)
                    options.append((left[0] + right[0] + alpha, left[1] + right[1] + 1))
        return min(options, key=lambda option: (round(option[0], 11), option[1]))

    return best(tuple(range(len(y))), max_depth)


def objective_of(model, X, y, weights):
    """A fitted classifier's objective, from its predictions alone."""
    totals = np.bincount(y, weights)
    errors = weights[model.predict(X) != y].sum()
    alpha = getattr(model, "alpha", 0.0)
    return errors / (totals.sum() - totals.max() or 1.0) + alpha * (model.get_n_leaves() - 1)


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
