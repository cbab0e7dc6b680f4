import os

import pytest

# Test workers already fill the cores, and OpenMP threads that wait on each other make fits crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")

pytest.register_assert_rewrite("support")
