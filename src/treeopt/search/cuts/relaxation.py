"""What all branches under one root share of the linear relaxation."""

import numpy as np

from treeopt.core.tolerances import SUM_ROUNDING
from treeopt.problem.structure import Points, Problem
from treeopt.search.cuts.boxes import Blocks, make_boxes
from treeopt.search.cuts.branching import Branching
from treeopt.search.cuts.intervals import interval_rows
from treeopt.search.cuts.pool import CutPool
from treeopt.search.node import DEAD, Node
from treeopt.search.state import SearchState


class Relaxation:
    """There is one column per leaf of the node, and then one per slot, which is 1 if the input is
    at or above that slot. That each tree picks one leaf, and each axis one slot, needs no row.
    """

    def __init__(self, shared: SearchState, node: Node) -> None:
        problem = shared.incumbent.problem
        self.shared, self.node, self.n_leaves = shared, node, len(node.leaves)
        self.boxes = boxes = make_boxes(node, problem.forest)
        self.intervals = interval_rows(node)
        starts = np.append(boxes.tree_start[:-1], self.n_leaves + boxes.axis_start)
        of_column = np.arange(len(starts) - 1, dtype=np.uint32).repeat(np.diff(starts))
        self.blocks = Blocks(starts.astype(np.uint32), of_column, self.n_leaves)
        self.pool = CutPool(shared.memory.spare)
        self.random = np.random.default_rng(0)
        self.first_slot = boxes.axis_start[boxes.slot_axis]  # of each slot's axis

        rows, by_slot = problem.rows, _slot_values(problem, node, boxes.slot_axis)
        steps = np.diff(by_slot, prepend=0.0)
        steps[:, boxes.axis_start[:-1]] = by_slot[:, boxes.axis_start[:-1]]
        by_leaf = rows.weights[:, node.trees["score"][node.leaves["tree"]]] * node.leaves["value"]
        matrix = np.hstack([by_leaf, steps])
        constant = rows.constant + rows.weights @ node.decided
        if shared.scaled:
            constant += SUM_ROUNDING * shared.scaled.rows["magnitude"]
        self.objective, self.constant = matrix[0].copy(), float(constant[0])
        self.branching = Branching(boxes, self.objective)

        # Constraints, as `constraints @ point <= constraint_limit`, with coefficients of about 1.
        size = np.array([_typical(row) for row in matrix])
        self.constraints = np.ascontiguousarray(-matrix[1:] / size[1:, None])
        self.constraint_limit, self.usual_cost = constant[1:] / size[1:], float(size[0])

    def input_at(self, chosen: np.ndarray) -> Points:
        """The input with one of the node's slots on each of its axes."""
        cell, n_features = self.node.point.copy(), len(self.shared.problem.cells.integer)
        cell[self.node.axes["origin"][:-1]] = self.node.slots["first"][chosen]
        return Points(cell[:n_features], np.zeros(n_features))

    def node_with(self, alive: np.ndarray) -> Node:
        """The node with only these columns' leaves and slots."""
        adjusted = np.where(alive[: self.n_leaves], self.node.adjusted, DEAD)
        return self.node.with_slots(alive[self.n_leaves :])._replace(adjusted=adjusted)


def _slot_values(problem: Problem, node: Node, slot_axis: np.ndarray) -> np.ndarray:
    """What each slot adds to each row, which takes the end of the slot that suits it best."""
    cells, rows = problem.cells, problem.rows
    values = rows.weights[:, :1] * node.slots["value"]
    has_terms = node.axes["has_terms"][slot_axis]
    first, last = node.slots["first"][has_terms], node.slots["last"][has_terms]
    slope = rows.slope[:, first]
    terms = np.maximum(slope * cells.low[first], slope * cells.high[last]) + rows.offset[:, first]
    values[:, has_terms] += terms
    return values


def _typical(coefficients: np.ndarray) -> float:
    sizes = np.abs(coefficients)
    sizes = sizes[sizes > 1e-9 * sizes.max()]  # A cell around zero can be 1e-35 wide.
    return float(np.median(sizes)) if len(sizes) else 1.0
