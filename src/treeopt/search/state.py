"""What all branches of one solve share."""

import threading

import numpy as np

from treeopt.core.run import Run
from treeopt.problem.structure import Forest, Points
from treeopt.search.compact import compacted
from treeopt.search.goal import drop_hopeless, from_original, set_value
from treeopt.search.incumbent import Incumbent
from treeopt.search.leaves import Listing, list_leaves, new_listing
from treeopt.search.memory import BYTES_PER_ENTRY, NO_SPACE, plan_memory
from treeopt.search.messages.loop import stall_share
from treeopt.search.messages.pairs import with_pairs
from treeopt.search.messages.probe import Thread, new_thread
from treeopt.search.node import DEAD, INDEX, MARK, Node
from treeopt.search.prepared import Prepared, set_up
from treeopt.search.root import fill_root, with_space_for
from treeopt.search.rows import scale_rows
from treeopt.search.sets import with_sets

_POOL_BYTES, _POOL_SHARE = 16e6, 0.1  # for each thread unless the root needs more; for them all
_MOST_CUT_ROWS = 50  # With more, a round of cuts takes too long to be of use.
# Local search gets this share of the work at first, and less as the pauses between runs grow.
_LOCAL_SEARCH_SHARE, _PAUSE_GROWTH = 0.1, 1.01
_MOSTLY = 0.8  # With more of the root's leaves alive, it does not pay to drop the others' entries.


class SearchState:
    """The root of a variant, the incumbent, and each thread's space to work in."""

    def __init__(self, prepared: Prepared, run: Run, memory_limit: float) -> None:
        self.problem, self.standard, self.axes = prepared.problem, prepared.standard, prepared.axes
        setup = set_up(prepared, np.ones(len(self.problem.cells.integer), bool))
        self.terms, self.scaled, goal = setup.terms, setup.scaled, setup.goal[0]
        n_rows, n_scores = self.standard.weights.shape
        table_bytes = 8 * len(setup.root.slots) * (4 * n_rows + n_scores)
        self._run, self._free_bytes, self.memory = run, memory_limit - table_bytes, NO_SPACE
        self._most_entries = max(self._free_bytes, -1.0) / BYTES_PER_ENTRY
        listing, size = _list_root(prepared, setup.root, self._most_entries)
        self.root, self._unfilled = setup.root.cut_to(size), (prepared.forest, listing, size)
        if self.scaled is None:
            goal["shift"] = (
                self.terms.constant["value"][0] + goal["scale"] * listing.scores["base"][0]
            )
            drop_hopeless(self.root, goal)
        else:
            scale_rows(self.scaled, self.terms.constant, listing.scores, goal, self.root.duals)
        set_value(goal, from_original(goal, run.cutoff))
        self.incumbent = Incumbent(prepared, setup, self.root, listing.centre)

        self._threads = threading.local()
        n_trees, n_cells = len(self.standard.forest.score), len(self.problem.allowed)
        per_cell = 0.1 * max(n_rows * max(n_scores, 4) / 8, 1)
        self.local_search_work = self._pause = 50 + 2 * n_trees + per_cell * n_cells
        self._local_search_credit = -self._pause

    def middle(self) -> Points:
        """The input with the middle slot of each of the root's axes."""
        root, n_features = self.root, len(self.problem.cells.integer)
        cell, starts = root.point.copy(), root.axes["slot"]
        cell[root.axes["origin"][:-1]] = root.slots["first"][(starts[:-1] + starts[1:]) // 2]
        return Points(cell[:n_features], np.zeros(n_features))

    def find_first_input(self) -> None:
        """Search locally from the middle, and drop what cannot beat the result."""
        self.incumbent.offer(self.middle())
        if self.scaled is None:
            self.incumbent.drop_hopeless(self.root)

    def complete_root(self) -> None:
        """Give the root's live leaves their entries if there is space, and divide the rest."""
        forest, listing, size = self._unfilled
        del self._unfilled
        if size["entries"] <= self._most_entries:
            listing = with_sets(forest, listing, self.root, size, self._most_entries)
            self.root = self.root.cut_to(size)
            listing = _without_dead_leaves(listing, self.root, size)
            root, sort = with_space_for(self.root, forest, size["entries"])
            fill_root(listing, sort, root, size)
            self.root = root.cut_to(size)
            if self.scaled is None and _is_symmetric(self.standard.forest):
                compact = compacted(self.root)
                self.root = with_pairs(compact) if compact else self.root
            may_cut = len(self.standard.weights) <= _MOST_CUT_ROWS and not len(self.standard.logits)
            self.memory = plan_memory(self.root, self._free_bytes, self._run.threads, may_cut)

    def thread(self) -> Thread:
        """The calling thread's own space."""
        if not hasattr(self._threads, "own"):
            root = self.root
            most_segments = int(np.diff(root.axes["segment"]).max(initial=1))
            pool_bytes = min(_POOL_BYTES, _POOL_SHARE * self.memory.spare / self.memory.threads)
            self._threads.own = own = new_thread(root, self.scaled, pool_bytes, most_segments)
            own.stack.probe["stall"] = stall_share(root.crowding)
            own.stack.probe["stops_at_input"] = self._run.first_feasible
        return self._threads.own

    def should_search_locally(self, work: float) -> bool:
        """Whether the work since the last local search has earned another.

        Threads may lose each other's updates, which only changes how often that is.
        """
        self._local_search_credit += _LOCAL_SEARCH_SHARE * work
        if self._local_search_credit < 0:
            return False
        self._pause *= _PAUSE_GROWTH
        self._local_search_credit = -self._pause
        return True


def _is_symmetric(forest: Forest) -> bool:
    """Whether in most trees both children of the root have the same split."""
    left, right = forest.split[forest.root[:-1] + 1], forest.split[forest.right[forest.root[:-1]]]
    return bool(2 * np.count_nonzero((left == right) & (left >= 0)) > len(left))


def _list_root(prepared: Prepared, root: Node, most_entries: float) -> tuple[Listing, np.void]:
    """List the root's leaves, and return its size too. Past `most_entries`, those are missing."""
    forest, size = prepared.forest, np.array([tuple(map(len, root))], MARK)[0]
    n_entries = int(min(8 * len(root.leaves), most_entries))
    listing = new_listing(forest, root, prepared.axes.start[-1], n_entries)
    list_leaves(forest, listing, root, size)
    if n_entries < size["entries"] <= most_entries:
        listing = new_listing(forest, root, prepared.axes.start[-1], size["entries"])
        list_leaves(forest, listing, root, size)
    return listing, size


def _without_dead_leaves(listing: Listing, root: Node, size: np.void) -> Listing:
    """The listing with the entries of live leaves only, which `size` then counts."""
    entries, is_alive = listing.entries[: size["entries"]], root.adjusted > DEAD
    if np.count_nonzero(is_alive) >= _MOSTLY * len(is_alive):
        return listing
    plain = entries.view(INDEX).reshape(len(entries), -1)  # Records are slow to filter.
    entries = plain.compress(is_alive.take(entries["leaf"]), axis=0).ravel().view(entries.dtype)
    listing.boxes["entries"] = np.bincount(entries["axis"], minlength=len(listing.boxes))
    size["entries"] = len(entries)
    return listing._replace(entries=entries)
