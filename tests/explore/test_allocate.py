import os

import numpy as np
import pytest
from allocation_oracle import CHOICES, all_plans, compared, holds, inputs_of, shop

import treeopt
from treeopt import total
from treeopt.explore.allocate import table

SEEDS = int(os.environ.get("TREEOPT_SEEDS", 12))
OBJECTIVES = ["sales", "profit", "waste", "chance", "margin", "volume", "outlay"]
TOTALS = ["spend", "staff", "gifts", "outlay", "waste", "sales", "chance", "volume"]
ROW_LIMITS = [("outlay", "<=", 12), ("waste", "<=", 1.0), ("spend", ">=", 2), ("profit", ">=", 1.0)]


@pytest.fixture(params=["table", "solves"])
def method(request, monkeypatch):
    """Small problems would all be listed in a table, so half the tests forbid that."""
    if request.param == "solves":
        monkeypatch.setattr(table, "MOST_ENTRIES", 0)
    return request.param


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_plan_is_the_best_of_all_plans(seed, method):
    random, (data, terms) = np.random.default_rng(seed), shop()
    linear = {"chance", "margin", "volume"} if method == "solves" else set()
    free = random.permutation(list(CHOICES))[: random.integers(1, 4)].tolist()
    count = {1: 6, 2: 4, 3: 3}[len(free)]
    contexts = data.drop(columns=free).iloc[random.integers(0, 3 * count, count)]
    objective = terms[random.choice([o for o in OBJECTIVES if o not in linear])]
    sense = random.choice(["max", "min"])
    names = random.permutation([t for t in TOTALS if t not in linear])[: 1 + seed % 3]
    tables, own = [inputs_of(row, free) for _, row in contexts.iterrows()], []
    if random.random() < 0.4:
        name, relation, limit = own = ROW_LIMITS[random.integers(len(ROW_LIMITS))]
        tables = [t[holds(terms[name].values(t), relation, limit)] for t in tables]
    constraints = [compared(terms[own[0]].expression, *own[1:])] if own else []

    def solve():
        return treeopt.allocate(
            objective.expression, contexts, str(sense), data=data, constraints=constraints
        )

    if not all(map(len, tables)):
        with pytest.raises(treeopt.InfeasibleError, match=r"in the row|No input"):
            solve()
        return
    used = [objective, *(terms[name] for name in names)]
    plans, limits = all_plans(tables, used), []
    example, is_feasible = plans[random.integers(len(plans))], np.ones(len(plans), bool)
    for column, name in enumerate(names, 1):
        is_whole = name in TOTALS[:4]
        relation = random.choice(["<=", ">=", "=="][: 2 + is_whole])
        limit = example[column] + random.choice([0, 0, 1, -1]) * (1 if is_whole else 0.1)
        limits.append((relation, limit))
        constraints.append(compared(total(terms[name].expression), relation, limit))
        is_feasible &= holds(plans[:, column], relation, limit)
    if not is_feasible.any():
        with pytest.raises(treeopt.InfeasibleError, match="No plan meets"):
            solve()
        return

    plan = solve()
    best = {"max": np.max, "min": np.min}[sense](plans[is_feasible, 0])
    assert plan.status == "optimal"
    assert plan.value == plan.bound == pytest.approx(best, rel=1e-6, abs=1e-6)
    frame = plan.to_frame()
    assert frame.index.equals(contexts.index)
    chosen = contexts.assign(**{name: frame[name].array for name in free if name in frame})
    chosen = chosen.assign(**{name: data[name][0] for name in free if name not in frame})
    chosen = chosen.astype(data.dtypes.to_dict())
    assert np.asarray(objective.values(chosen), float) == pytest.approx(frame["value"].to_numpy())
    totals = [np.sum(term.values(chosen)) for term in used[1:]]
    assert plan.totals["value"].tolist() == pytest.approx(totals)
    assert all(holds(value, *limit) for value, limit in zip(totals, limits, strict=True))
    assert not own or holds(terms[own[0]].values(chosen), *own[1:]).all()
