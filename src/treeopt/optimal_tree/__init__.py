"""Training the provably best tree of a given depth.

From the top down:

- `classifier` and `regressor` share `estimator`. `inputs` gives labels their codes, `orderings`
  turns categories and missing values into thresholds, and `dataset` turns those into ranks and
  whole numbers. The loss is the weight of the errors, or the squared error of `squares`.
- `training` runs a solver, and runs it again where `rounding` finds those whole numbers too coarse.
- `nodes` holds trees and their costs, `greedy` grows CART's tree, `export` hands the result back,
  and `wording` prints it.
- `search` improves CART's tree by ever deeper exact solves. `program` is the alternative, on a
  mixed-integer solver.
- `exact` runs one such solve on threads, each of which has a `worker`.
- `frames` is the compiled branch and bound. Its memory is in `state`, its bounds are in
  `intervals`, and its solved subproblems in `cache`.
- `shallow` solves the last two levels for 32 splits at once, by a `sweep` or a `squared_sweep` over
  the sorted rows, or from `tables` of counts. All are written with the vectors of `lanes`.
"""
