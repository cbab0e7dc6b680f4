"""How many cases a property test draws."""

import os


def seed_count(default):
    """The default suits every run. `TREEOPT_SEEDS=500 pytest ...` is the long form."""
    return int(os.environ.get("TREEOPT_SEEDS", default))
