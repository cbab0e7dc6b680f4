"""Operations on arrays that NumPy lacks."""

import numpy as np


def expand(first: np.ndarray | int, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every member of the ranges `first[i]:end[i]`, its range i and its value."""
    length = end - first
    owner = np.repeat(np.arange(len(length)), length)
    return owner, np.arange(len(owner)) + (end - np.cumsum(length))[owner]
