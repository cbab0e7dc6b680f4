import gc
import os

import pytest

# Test workers already fill the cores, and OpenMP threads that wait on each other make fits crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# LightGBM takes every core regardless. Its threads then at least sleep while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

pytest.register_assert_rewrite("support", "combined")


def pytest_collection_modifyitems(items):
    """Start one worker on the tree trainer, so that two do not compile the same kernels at once."""
    items.sort(key=lambda item: item.path.parent.name != "optimal_tree")


def pytest_collection_finish():
    """Spare each later garbage collection the objects of all the libraries that tests import."""
    gc.freeze()
