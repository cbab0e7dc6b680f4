"""Rows that hold a class's log odds, and the linear rows that stand in for them."""

import numpy as np

from treeopt.search.standard import Logit, Standard


def rival_shares(logit: Logit, scores: np.ndarray) -> tuple[np.ndarray, float]:
    """Each rival's share of the sum of exponentials, and the logarithm of that sum."""
    exponents = logit.shift - logit.sign * scores[logit.rivals]
    total = float(np.logaddexp.reduce(exponents))
    return np.exp(exponents - total), total


def exact_rows(standard: Standard, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows without their terms, and the size of the parts that were added up."""
    rows = standard.problem.rows
    trees = rows.weights @ scores
    values, size = rows.constant + trees, np.abs(rows.constant) - trees
    for logit in standard.logits:
        values[logit.row] += scores[logit.own] - logit.sign * rival_shares(logit, scores)[1]
        size[logit.row] = standard.magnitude[logit.row]
    return values, size


def tangent_rows(standard: Standard, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Constants and weights of the linear rows that touch the true ones at these scores.

    They lie above the true rows where a logit's sign is 1, and below them where it is -1.
    """
    weights = standard.problem.rows.weights.copy()
    for logit in standard.logits:
        weights[logit.row, logit.own] = 1.0
        weights[logit.row, logit.rivals] = rival_shares(logit, scores)[0]
    return exact_rows(standard, scores)[0] - weights @ scores, weights


def rival_rows(standard: Standard) -> list[np.ndarray]:
    """For each logit, the weights of one row per rival: its score plus the class's own."""
    identity = np.eye(standard.problem.rows.weights.shape[1] if standard.logits else 0)
    return [identity[logit.own] + identity[logit.rivals] for logit in standard.logits]


def rival_minima(logit: Logit, highest: np.ndarray, need: float) -> np.ndarray:
    """The least that each rival row must reach for the logit to reach `need`; may be infinite."""
    exponents = logit.shift - logit.sign * highest
    scale = max(exponents.max(), -logit.sign * need)
    parts = np.exp(exponents - scale)
    left_over = np.exp(-logit.sign * need - scale) - (parts.sum() - parts) + logit.sign * 1e-12
    with np.errstate(divide="ignore"):
        return logit.sign * (logit.shift - scale - np.log(np.maximum(left_over, 0.0)))
