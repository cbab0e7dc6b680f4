"""How far each feature's values reach."""

import numpy as np

from treeopt.problem.structure import Problem


def finite_extent(problem: Problem) -> np.ndarray:
    """The least and greatest finite end of each feature's allowed cells, or NaN; (2, features)."""
    cells = problem.cells
    ends = np.stack((cells.low, cells.high))
    ends[np.isinf(ends) | ~problem.allowed] = np.nan
    return np.array(
        [way.reduceat(way.reduce(ends), cells.start[:-1]) for way in (np.fmin, np.fmax)]
    )
