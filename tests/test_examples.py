"""The examples run, and the models' own `predict` bears out the answers that they print."""

import ast
import itertools
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from support.printed import printed_answers, printed_numbers

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(capsys, monkeypatch):
    """Run an example, and give its module and what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, **options):
        example = import_module(name)
        example.main(**options)
        return example, capsys.readouterr().out

    return run


def grid(**values):
    return pd.DataFrame(itertools.product(*values.values()), columns=list(values))


def weighed_at_the_extremes(mix):
    errors = grid(**dict.fromkeys(mix, (0.9801, 1.0199)))
    return (errors * mix.iloc[0]).assign(age=28)


def test_concrete(run):
    example, text = run("concrete")
    model, mixes = example.fit_strength()
    (guaranteed, safe_mix), (highest, wild_mix) = printed_answers(text)

    assert guaranteed - 1e-4 <= model.predict(weighed_at_the_extremes(safe_mix)).min()
    assert model.predict(wild_mix.assign(age=28))[0] == pytest.approx(highest)
    assert 60 < guaranteed < model.predict(mixes).max() < highest


def test_mix_design(run):
    example, text = run("mix_design")
    model, _ = example.fit_strength()
    (strength, strongest), (price, recipe) = printed_answers(text)
    prices = pd.Series(example.PRICES)

    assert model.predict(strongest.assign(age=28))[0] == pytest.approx(strength)
    assert strongest.iloc[0] @ prices <= 70.01  # The printed amounts are rounded.
    assert recipe.iloc[0] @ prices == pytest.approx(price)
    assert (recipe.iloc[0] % 1 == 0).all()
    assert 2300 <= recipe.iloc[0].sum() <= 2450
    assert model.predict(weighed_at_the_extremes(recipe)).min() >= example.TARGET
    cheapest, too_weak = printed_numbers(r"costs \$#, but #%", text)
    assert cheapest < price
    assert too_weak > 50
    assert printed_numbers("Of its batches, #%", text) == [0]


def test_pricing(run):
    example, text = run("pricing")
    model, offers = example.fit_demand()
    (weekday, _), (weekend, offer) = printed_answers(text)

    def outcomes(**values):
        table = grid(**values).astype(offers.dtypes)
        sold = model.predict(table)
        return table.assign(sold=sold, profit=(table.price - example.UNIT_COST) * sold)

    displays = offers.display.cat.categories
    cents = outcomes(price=np.arange(500, 2001) / 100, display=displays, weekend=[False])
    assert cents.profit.max() - 1e-3 <= weekday <= cents.profit.max() + 0.01 * cents.sold.max()

    ladder = outcomes(price=np.arange(5, 20) + 0.99, display=displays, weekend=[True])
    best = ladder.query("display != 'entrance' and sold >= 110").nlargest(1, "profit").iloc[0]
    assert weekend == pytest.approx(best.profit)
    assert offer.iloc[0].tolist() == [pytest.approx(best.price), best.display]


def test_cross_prices(run):
    example, text = run("cross_prices")
    models, past = example.fit_demand()
    [floor] = printed_numbers("a revenue of at least #", text)

    def profit_and_revenue(prices):
        sold = pd.DataFrame({name: model.predict(prices) for name, model in models.items()})
        return ((prices - example.COSTS) * sold).sum(axis=1), (prices * sold).sum(axis=1)

    rivals = past.round(2)[past.round(2).ge(past.min()) & past.round(2).le(past.max())].dropna()
    profits, revenues = profit_and_revenue(rivals.reset_index(drop=True))
    for (value, prices), least in zip(printed_answers(text), (0, floor), strict=True):
        profit, revenue = profit_and_revenue(prices)
        assert profit[0] == pytest.approx(value)
        assert revenue[0] >= least
        assert profit[0] >= profits[revenues >= least].max()


def test_shared_budget(run):
    example, text = run("shared_budget")
    model, campaigns = example.fit_sales()
    lines = re.findall(r"^\d +([\d.]+) +(\d) +(\d+) +(True|False) +([\d.]+)$", text, re.M)
    rows = [[ast.literal_eval(word) for word in line] for line in lines]
    stores = pd.DataFrame(rows, columns=["visitors", "rivals", "spend", "display", "value"])

    assert len(stores) == 8
    assert "over 500 rows (proved optimal)" in text
    profit = example.MARGIN * model.predict(stores[campaigns.columns]) - stores.spend
    np.testing.assert_allclose(stores.value, profit)
    assert (stores.spend <= 0.2 * stores.visitors).all()
    assert 0 < printed_numbers(r"budget +#", text)[0] <= example.BUDGET
    assert 0 < printed_numbers(r"displays +#", text)[0] <= example.DISPLAYS
    assert printed_numbers("The plan earns # more", text)[0] > 0


def test_counterfactual(run):
    example, text = run("counterfactual")
    model, applicants = example.fit()

    declined, advised = printed_numbers("Of # declined applicants, # get", text)
    assert declined == (model.predict(applicants) == "bad").sum()
    assert printed_numbers("The model accepts #", text) == [advised]
    assert advised > 0.9 * declined

    def chance(**changes):
        return model.predict_proba(applicants.assign(**changes))[:, 1]

    seen = abs(chance(Age=25) - chance(Age=60)).max()
    assert 0 < seen <= printed_numbers("Age alone .* up to #", text)[0] + 1e-3
    # The model is fitted to rise with income, and is free to go either way with the amount.
    assert "More Income never lowers it. That is proved." in text
    assert (chance(Amount=applicants.Amount.clip(upper=4900) + 100) > chance()).any()
    assert "More Amount never raises it. That does not hold" in text


def test_next_experiments(run):
    example, text = run("next_experiments")
    models, runs = example.fit_yield()
    widths = runs.max() - runs.min()
    rivals = grid(temperature=range(40, 121, 4), minutes=range(5, 91, 5), catalyst=range(1, 6))

    def hope_and_distance(points, earlier):
        hope = np.max([model.predict(points) for model in models], axis=0)
        return np.array([hope, cdist(points / widths, earlier / widths).min(axis=1)])

    planned = re.findall(r"\(optimal\): (\{.*\})\n(.*)", text)
    assert len(planned) == 3
    for inputs, line in planned:
        point = pd.DataFrame([ast.literal_eval(inputs)])
        own = hope_and_distance(point, runs)[:, 0]
        assert printed_numbers("up to #%, at a distance of #", line) == pytest.approx(
            [round(own[0]), round(own[1], 2)]
        )
        weights = np.array([1, example.CURIOSITY])
        assert weights @ own >= (weights @ hope_and_distance(rivals, runs)).max() - 1e-9
        runs = pd.concat([runs, point])


def test_optimal_tree(run):
    _, text = run("optimal_tree", measures=["training"])

    optimal, greedy = map(int, re.findall(r"gets (\d+) of 178 wines wrong", text))
    assert optimal < greedy
    # With alpha, a tree may give up accuracy for fewer splits, so those columns prove nothing.
    header, _, *rows = re.findall(r"^\| (?:Set|---|iris|wine) \|(.*)\|$", text, re.M)
    assert len(rows) == 2
    for row in rows:
        for setting, cell in zip(header.split("|"), row.split("|"), strict=True):
            optimal, greedy = printed_numbers("# / #", cell)
            assert optimal >= greedy or "alpha" in setting
