"""A result as short tables, for a terminal or a notebook."""

import html
import math
import unicodedata
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treeopt.compiler.domain import decoded
from treeopt.compiler.formulas import Formula
from treeopt.core.run import Status
from treeopt.model.ranges import Interval, is_missing
from treeopt.solve.background import Background
from treeopt.solve.cautions import cautions
from treeopt.solve.nearby import ERROR, harm_of_errors, has_prediction
from treeopt.solve.standing import Standing

if TYPE_CHECKING:
    from treeopt.solve.region import Region
    from treeopt.solve.result import Result

MOST_ROWS = 30
_MOST_OTHER_ROWS = 12  # of predictions, and of constraints
_MOST_NAMES = 6
_WIDEST = 60
_X_DIGITS = 7
_ON_FEASIBILITY = (
    "x meets the constraints. Predictions hold throughout the ranges, "
    "but not all of those inputs need be feasible."
)


Table = list[tuple[str, ...]]  # the first row is the header


class Summary(NamedTuple):
    headline: str
    tables: list[Table]
    notes: list[str]


def summarise(result: "Result", standing: Standing, ends: np.ndarray) -> Summary:
    """`ends` are those of the result's ranges, shape (2, features)."""
    background, x = standing.background, standing.x
    parts = _features(result, background, x), _predictions(standing), _constraints(standing)
    tables = [[tuple(map(_shortened, row)) for row in table] for table, _ in parts if table]
    notes = [note for _, own in parts for note in own]
    if len(background.tolerances.feature):
        notes += _on_tolerances(background)
    else:
        notes += [_ON_FEASIBILITY] * background.is_constrained + _on_errors(result, standing, ends)
    notes += on_relations(background)
    notes += cautions(background, x, standing.predictions)
    return Summary(_headline(result, background), tables, notes)


def _features(result: "Result", background: Background, x: np.ndarray) -> tuple[Table, list[str]]:
    """A table of the features that were decided, and a note for each group of the others."""
    names = background.space.names
    measured, values = (part.tolist() for part in background.origin)
    was = dict(zip(measured, values, strict=True))
    if not np.array_equal([was[index] for index in measured], values, equal_nan=True):
        was = {}  # Distances from several rows have no one input that came before.
    groups = _feature_groups(result, background, x, was)
    shown, origin = groups.pop("shown"), x.copy()
    origin[list(was)] = list(was.values())
    before = decoded(background.space.features, background.kinds, origin) if was else []
    table = [("feature", *["was"] * bool(was), "x", "range")] if shown else []
    for index in shown[:MOST_ROWS]:
        name, old = names[index], [_text(before[index]) if index in was else ""] if was else []
        table.append((str(name), *old, _value(result, name), _range(result, name)))

    notes = []
    if len(shown) > MOST_ROWS:
        notes.append(f"... and {len(shown) - MOST_ROWS:,} more features; see to_frame().")
    for group, indices in groups.items():
        if indices:
            items = [str(names[index]) for index in indices[:_MOST_NAMES]]
            if group == "Fixed":
                items = [f"{names[i]} = {_value(result, names[i])}" for i in indices[:_MOST_NAMES]]
            more = f" and {len(indices) - _MOST_NAMES:,} more" * (len(indices) > _MOST_NAMES)
            title = "Free (no effect here)" if group == "Free" else group
            notes.append(f"{title}: {', '.join(map(_shortened, items))}{more}.")
    return table, notes


def _feature_groups(
    result: "Result", background: Background, x: np.ndarray, was: dict[int, float]
) -> dict[str, list[int]]:
    """The features by how they are printed. `was` has their values in the row of a distance."""
    is_fixed, has_term = background.is_fixed, background.has_term
    free, deviating = set(result.free), set(background.tolerances.feature.tolist())
    groups: dict[str, list[int]] = {"shown": [], "Fixed": [], "Unchanged": [], "Free": []}
    for index, name in enumerate(background.space.names):
        if is_fixed[index] and index in deviating:
            group = "shown"
        elif index in was:
            is_same = np.array_equal(was[index], x[index], equal_nan=True)
            group = "Unchanged" if is_same else "shown"
        elif is_fixed[index]:
            group = "Fixed"
        else:
            group = "Free" if name in free and not has_term[index] else "shown"
        groups[group].append(index)
    return groups


def _predictions(standing: Standing) -> tuple[Table, list[str]]:
    """Nothing if the headline has the only prediction."""
    background, predicted = standing.background, list(standing.predictions.items())
    alone = Formula(dict.fromkeys(background.predictions.values(), background.sign))
    if not predicted or (len(predicted) == 1 and background.objective == alone):
        return [], []
    rows = [(name, _text(value)) for name, value in predicted[:_MOST_OTHER_ROWS]]
    more = len(predicted) - len(rows)
    notes = [f"... and {more:,} more predictions; see to_dict()."] * bool(more)
    return [("prediction", "at x"), *rows], notes


def _constraints(standing: Standing) -> tuple[Table, list[str]]:
    """In their own order. If they do not all fit, the binding ones have the first claim."""
    given = list(standing.constraints.items())
    order = sorted(range(len(given)), key=lambda index: not given[index][1].binding)
    is_worst = len(standing.background.tolerances.feature) > 0
    table: Table = [("constraint", "worst case" if is_worst else "value", "limit", "")]
    for label, row in (given[index] for index in sorted(order[:_MOST_OTHER_ROWS])):
        mark = "likely binding" if row.is_estimate else "binding"
        limit = f"{row.relation} {_text(row.limit)}"
        table.append((str(label), _text(row.value), limit, mark * row.binding))
    rest = [given[index][1].binding for index in order[_MOST_OTHER_ROWS:]]
    some = f", {sum(rest):,} of them binding" * any(rest)
    notes = [f"... and {len(rest):,} more constraints{some}; see explain()."] * bool(rest)
    if not rest and not all(row.binding for _, row in given):
        notes.append("Unmarked constraints may bind too: explain() proves what each one costs.")
    return table if given else [], notes


def on_relations(background: Background) -> list[str]:
    relations = background.space.relations
    notes = [f"Derived: {_shortened(str(own), 2 * _WIDEST)}." for own in relations[:_MOST_NAMES]]
    if more := len(relations) - len(notes):
        notes.append(f"... and {more:,} more relations.")
    is_found = any(own.is_found for own in relations)
    return notes + ["Pass derived={} to treat all features as independent."] * is_found


def _on_tolerances(background: Background) -> list[str]:
    note = "The ranges are x with its tolerances. Predictions count at their worst within them"
    has_terms = background.has_term.any() or not all(
        condition.has_worst_case for condition in background.conditions
    )
    return [note + ", and all else at x" * bool(has_terms) + "."]


def _on_errors(result: "Result", standing: Standing, ends: np.ndarray) -> list[str]:
    """The note for ranges so narrow that small errors in the inputs do harm."""
    background = standing.background
    broken, loss = harm_of_errors(background, standing.x, ends)
    harms = []
    if loss:
        way = "fall" if result.sense == "max" else "rise"
        harms.append(f"the value can {way} to {_telling(result.value, -background.sign * loss)}")
    if broken:
        name = _shortened(str(list(standing.constraints)[broken[0]]))
        more = f" and {len(broken) - 1:,} more" * (len(broken) > 1)
        harms.append(f"the constraint {name}{more} can fail")
    note = (
        f"The ranges leave x little room: with inputs off by {ERROR:.0%}, {' and '.join(harms)}. "
        f'Pass tolerance="{ERROR:.0%}", or your own, to allow for that.'
    )
    return [note] * bool(harms)


def _telling(value: float, change: float) -> str:
    """A changed value, with enough digits to show the change."""
    digits = 3 + max(math.floor(math.log10(abs(value / change) or 1.0)), 1)
    return f"{float(f'{value + change:.{digits}g}'):.15g}"


def as_text(summary: Summary) -> str:
    blocks = ([summary.headline], *map(_lines, summary.tables), summary.notes)
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _lines(table: Table) -> list[str]:
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            text + " " * (width - _width(text)) for text, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in table
    ]


def as_html(summary: Summary) -> str:
    tables = "".join(map(_html_table, summary.tables))
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in summary.notes)
    # These classes keep a notebook from reading a name with dollar signs as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><strong>{html.escape(summary.headline)}</strong></p>{tables}{notes}</div>"
    )


def _html_table(table: Table) -> str:
    rows = "".join(
        "<tr>"
        + "".join(f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in row)
        + "</tr>"
        for row, tag in zip(table, ["th"] + ["td"] * len(table), strict=False)
    )
    return f"<table>{rows}</table>"


def _headline(result: "Result", background: Background) -> str:
    seconds = sum(result.stats.seconds.values())
    duration = f"{seconds:.2g}" if seconds < 10 else f"{seconds:,.0f}"
    effort = f"{result.stats.solver}, {duration} s"
    value = f"{result.value:.7g}"
    if len(background.tolerances.feature) and has_prediction(background.objective):
        value += f" in the worst case (nominal {result.nominal:.7g})"
    if result.status == Status.OPTIMAL:
        extreme = "Maximum" if result.sense == "max" else "Minimum"
        return f"{extreme} {value}, proved optimal ({effort})"
    if result.status == Status.FEASIBLE:
        return f"Value {value}, not known to be optimal"
    reason = result.status.replace("_", " ")
    return (
        f"Best found {value}, bound {result.bound:.7g}, gap {result.gap:.2%} ({reason}; {effort})"
    )


def _value(result: "Region", name: Any) -> str:
    value, values = result.x[name], result.ranges[name]
    if isinstance(values, Interval) and isinstance(value, float) and not is_missing(value):
        return values.show(value, _X_DIGITS)
    return _text(value)


def _range(result: "Region", name: Any) -> str:
    """With more digits where fewer would seem to leave x outside."""
    value, values = result.x[name], result.ranges[name]
    if isinstance(values, Interval) and isinstance(value, float) and not is_missing(value):
        low, high = float(values.show(values.low)), float(values.show(values.high))
        if not low <= float(values.show(value, _X_DIGITS)) <= high:
            return values.describe(_X_DIGITS)
    return str(values)


def _text(value: Any) -> str:
    if is_missing(value):
        return "missing"
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def short_text(value: Any) -> str:
    """A name or a feature's value, for a table."""
    return _shortened(_text(value))


def _shortened(text: str, widest: int = _WIDEST) -> str:
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= widest else text[: widest - 3] + "..."


def _width(text: str) -> int:
    """The columns that a text takes on a terminal."""
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def feature_row(result: "Region", name: Any) -> tuple[str, str, str]:
    """A feature's name, value and range, short enough for a table."""
    return _shortened(str(name)), _shortened(_value(result, name)), _shortened(_range(result, name))
