"""The least probability of a class, from linear solves alone, against every input."""

import functools
import signal

import numpy as np
import pytest
from support.models import every_row, small_model
from support.seeds import seed_count

import treeopt
from treeopt.search import outer_approximation

INPUTS = every_row({name: range(4) for name in "abcde"}).astype(float)
TOTAL = sum(map(treeopt.feature, "abc"))
OPTIONS = {"data": INPUTS, "integer": list(INPUTS), "threads": 1}


@pytest.fixture(autouse=True)
def no_head_start(monkeypatch):
    monkeypatch.setattr(outer_approximation, "HEAD_START", 0)


@functools.cache
def classifier(seed):
    random = np.random.default_rng(seed)
    model = small_model("lightgbm", 6, 3, True, seed, learning_rate=(0.1, 1.0)[seed % 2])
    return model.fit(INPUTS.sample(300, random_state=seed), random.integers(3 + seed % 5, size=300))


@pytest.mark.parametrize("limit", [9, 3, -1])
@pytest.mark.parametrize("seed", range(seed_count(5)))
def test_the_least_probability_is_that_of_enumeration(seed, limit):
    model, options = classifier(seed), OPTIONS | {"constraints": [limit >= TOTAL]}
    if limit < 0:
        with pytest.raises(treeopt.InfeasibleError):
            treeopt.optimize(model, "min", output=1, **options)
        return
    chances = model.predict_proba(INPUTS.query(f"a + b + c <= {limit}"))[:, 1]
    result = treeopt.optimize(model, "min", output=1, **options)
    assert (result.status, result.value) == ("optimal", pytest.approx(chances.min(), rel=1e-9))


@pytest.mark.parametrize(
    ("limit", "status"),
    [({"solver": treeopt.Search(node_limit=3)}, "node_limit"), ({"gap": 0.05}, "gap_limit")],
)
def test_a_limit_leaves_a_valid_bound(limit, status):
    least = classifier(4).predict_proba(INPUTS)[:, 1].min()
    result = treeopt.optimize(classifier(4), "min", output=1, **OPTIONS, **limit)
    assert result.status == status
    assert result.bound < least <= result.value * (1 + 1e-12)


def test_ctrl_c_between_two_solves_keeps_the_best_so_far(monkeypatch):
    least = classifier(4).predict_proba(INPUTS)[:, 1].min()
    interrupt = functools.partial(signal.default_int_handler, signal.SIGINT, None)
    monkeypatch.setattr(outer_approximation._Polytope, "cut", lambda *_: interrupt())
    with pytest.raises(treeopt.Interrupted) as caught:
        treeopt.optimize(classifier(4), "min", output=1, **OPTIONS)
    assert caught.value.result.bound < least <= caught.value.result.value * (1 + 1e-12)
