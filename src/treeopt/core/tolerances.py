"""Every tolerance that can decide an answer. docs/numerics.md explains them.

Each is a share of the size of the numbers that are added up, so none depends on the user's units.
"""

import numpy as np

# The most that a float64 sum of ours is off. Bounds are raised by it, so they cut off no input.
SUM_ROUNDING = 1e-14

# How far a row may be below 0 at a solver's answer, and at the input that the user gets.
SOLVER_FEASIBILITY = 1e-12
ANSWER_FEASIBILITY = 1e-10

# A bound this close to the best value found counts as a tie.
TIE = 1e-11

# A tie that is at most this share of the optimum itself needs no sharper solve.
WIDEST_TIE = 1e-9

# Products, ratios and curves are approached by ever closer linear rows. This is the share of their
# size within which the search stops, and their constraints hold.
NONLINEAR_TIE = 1e-10

# A negated comparison is strict, and must hold by this share of how much its formula varies.
STRICT_MARGIN = 1e-8

# Columns of `data` are related if they agree to this share, which allows for a trip through text.
RELATION_ROUNDING = 1e-11

# A node with no trees left is closed once its bound is this close to that, as a share of the
# objective's range. Closer than this, the search's own LP is not reliable.
CLOSED_GAP = 1e-10

# The most that a row's constant is off once the inputs' own offsets have been moved into it.
CONSTANT_ROUNDING = 2.0**-50

# Values this close to whole multiples of one step, as a share of that step, lie on a grid.
GRID_ROUNDING = 1e-9

# The most that a model's link, which it may compute in float32, is off.
LINK_ROUNDING = 2.0**-22

# Mixed-integer solvers break rows, and misjudge a column's gain, by up to this much. It is
# absolute, so a program is scaled before a solver sees it.
MIP_TOLERANCE = 1e-6

# With no gap allowed, Gurobi still passes over gains of some tenths of this share of its objective.
MIP_TIE = 3e-10

# The furthest from feasible that the solution of any such solver is taken to be.
MIP_LOOSEST_TOLERANCE = 1e-3

# The most by which one term of a row may exceed the ordinary ones, for a solver to see both.
MIP_SPREAD = 1e6

# The most that storing a number as float32 moves it, with room for a few operations.
FLOAT32_ROUNDING = 2.0**-22

# Libraries put a threshold as near as this to 0 to set 0 itself apart.
NEAR_ZERO = 1e-30

# By default a cell's ends are multiples of the power of ten this many digits below its feature's
# range.
WRITTEN_DIGITS = 5

# The share of their range by which a derived feature keeps off its thresholds.
KEPT_OFF = 10.0**-WRITTEN_DIGITS

# A class that loses ties must lead by this much, in the units of the model's scores.
WINNING_LEAD = 1e-7

# A bound this many times its feature's usual size stands for "no limit".
FAR = 1e3

# A row whose range is this many times its median step between neighbouring leaves or cells has
# outliers, which would hide the other steps from a solver.
OUTLYING = 1e6

# An optimum is refused if better inputs may hide within this share of that median step, unless
# that is also within WIDEST_TIE.
COARSEST_ACCURACY = 1e-4

# Two values on a Pareto front count as equal within this share of how much their objective varies.
FRONT_RESOLUTION = 1e-9

# A window is the widest if none covers this much more of every free number's range.
WIDTH_RESOLUTION = 1e-7


def holds(values: np.ndarray, sizes: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether each sum is at least 0, given the size of what was added up."""
    return values >= -tolerance * sizes
