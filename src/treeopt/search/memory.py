"""How one solve divides its memory limit. The sizes were measured with `tracemalloc`."""

from typing import NamedTuple

from treeopt.search.node import Node

BYTES_PER_ENTRY = 130  # With less for each entry, a root is not even built.
MOST_CUT_ENTRIES = 1_000_000  # Past this, a round of cuts takes too long to be of use.
_BYTES_PER_LEAF = 100  # for the copies of the trees
# In sizes of the root: what all threads share, and what each works in.
_SHARED_COPIES, _THREAD_COPIES = 2.0, 3.6
_SHARED_CUT_COPIES, _THREAD_CUT_COPIES = 4.5, 2.5
_THREAD_BYTES, _THREAD_CUT_BYTES = 1e6, 8e6  # scratch space that even a small root needs
# Cuts, and more threads than one, are used only while working takes at most this share.
_MOST_WORKING = 0.7


class MemoryPlan(NamedTuple):
    threads: int  # 0 if no search fits
    has_cuts: bool
    spare: float  # bytes for what can be dropped or lightened: waiting branches, and pools


NO_SPACE = MemoryPlan(0, False, 0.0)


def plan_memory(root: Node, limit: float, threads: int, may_cut: bool) -> MemoryPlan:
    """Space goes to one thread first, then to cuts, and then to more threads."""
    shared = _BYTES_PER_LEAF * len(root.leaves) + _SHARED_COPIES * root.nbytes
    own = _THREAD_COPIES * root.nbytes + _THREAD_BYTES
    if shared + own > limit:
        return NO_SPACE
    # Cuts begin at a later node, which may be small enough for them though the root is not.
    size = root.nbytes * min(MOST_CUT_ENTRIES / max(len(root.entries), 1), 1.0)
    shared_cuts, own_cuts = _SHARED_CUT_COPIES * size, _THREAD_CUT_COPIES * size + _THREAD_CUT_BYTES
    if has_cuts := may_cut and shared + own + shared_cuts + own_cuts <= _MOST_WORKING * limit:
        shared, own = shared + shared_cuts, own + own_cuts
    threads = int(min(max((_MOST_WORKING * limit - shared) / own, 1), threads))
    return MemoryPlan(threads, has_cuts, limit - shared - threads * own)
