"""Profiles and Pareto fronts."""

from typing import TYPE_CHECKING

import numpy as np

from treeopt.plotting.canvas import ANSWER, SECOND, axes, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from treeopt.explore.pareto import Front
    from treeopt.explore.profile import Profile

_MOST_LABELS = 30
_OPEN_SHARE = 0.08  # of the axis, for a side that has no end
_LONGEST = 60


def plot_profile(profile: "Profile", ax: "Axes | None") -> "Axes":
    labels = profile._layout.space.features[profile._index].categories
    best = "highest reachable value" if profile.sense == "max" else "lowest reachable value"
    if labels is None:
        ax = axes(ax)
        _draw_numbers(ax, profile)
        ax.set(xlabel=label(profile.feature, _LONGEST), ylabel=best)
    else:
        ax = axes(ax, height=1.5 + 0.25 * min(len(profile), _MOST_LABELS))
        _draw_labels(ax, profile, labels)
        ax.set_xlabel(best)
    if len(ax.get_legend_handles_labels()[0]) > 1:
        ax.legend(frameon=False)
    return ax


def _draw_numbers(ax: "Axes", profile: "Profile") -> None:
    solved, is_number = profile._solved, ~np.isnan(profile._low)
    value, bound, x = (
        a[is_number] for a in (solved.value, solved.bound, solved.x[:, profile._index])
    )
    ends = np.column_stack((profile._low, profile._high))[is_number]
    finite = np.append(ends[np.isfinite(ends)], x)
    if len(finite):
        margin = _OPEN_SHARE * (np.ptp(finite) or 1.0)
        ends = np.clip(ends, finite.min() - margin, finite.max() + margin)
    is_point = ends[:, 0] == ends[:, 1]
    if profile.is_stepwise and not is_point.all():
        ax.plot(ends.ravel(), value.repeat(2), color=ANSWER, label="best found")
        ax.plot(x[is_point], value[is_point], ".", color=ANSWER)
    else:
        ax.plot(x, value, ".-", color=ANSWER, linewidth=0.8, label="best found")
    if (is_open := np.isfinite(bound) & (bound != value)).any():
        limits = np.where(is_open, bound, value).repeat(2)
        ax.plot(ends.ravel(), limits, "--", color=SECOND, linewidth=1, label="bound", zorder=1)
    is_infeasible = np.isnan(bound)
    if is_infeasible.any():
        ax.fill_between(
            ends.ravel(),
            0,
            1,
            is_infeasible.repeat(2),
            color="0.92",
            zorder=0,
            transform=ax.get_xaxis_transform(),
            label="infeasible",
        )
    for missing in solved.value[~is_number & np.isfinite(solved.value)]:
        ax.axhline(missing, color="0.4", linestyle=":", label="if missing")


def _draw_labels(ax: "Axes", profile: "Profile", labels: tuple) -> None:
    solved, sign = profile._solved, 1.0 if profile.sense == "max" else -1.0
    order = np.argsort(-sign * solved.value, kind="stable")[:_MOST_LABELS]
    value, bound, rows = solved.value[order], solved.bound[order], np.arange(len(order))
    ax.plot(value, rows, "o", color=ANSWER, label="best found")
    if (is_open := np.isfinite(bound) & (bound != value)).any():
        ax.plot(bound[is_open], rows[is_open], "|", color=SECOND, label="bound")
    for row in rows[np.isnan(bound)]:
        ax.text(0.01, row, "infeasible", transform=ax.get_yaxis_transform(), va="center")
    names = ["missing" if np.isnan(code) else labels[int(code)] for code in profile._low[order]]
    ax.set_yticks(rows, map(label, names))
    ax.set_ylim(len(order) - 0.5, -0.5)
    ax.grid(axis="y", color="0.92")
    count = f"\nthe best {len(order)} of {len(profile):,} labels" * (len(order) < len(profile))
    ax.set_title(label(profile.feature, _LONGEST) + count, fontsize="medium")


def plot_front(front: "Front", ax: "Axes | None") -> "Axes":
    ax = axes(ax)
    first, second = front.values.T
    # Between two points, the value that is known to be reachable is the worse one.
    style = "-" if front.is_complete else ":"
    ax.step(second, first, style, where="pre", color=ANSWER, linewidth=1)
    is_proved = np.array([result.status == "optimal" for result in front], bool)
    size = 5 if len(front) <= 60 else 2
    ax.plot(second[is_proved], first[is_proved], "o", color=ANSWER, markersize=size)
    if not is_proved.all():
        ax.plot(second[~is_proved], first[~is_proved], "o", color=SECOND, mfc="w", label="unproved")
        ax.legend(frameon=False)
    y, x = (f"{label(n)} ({sense})" for n, sense in zip(front.names, front.senses, strict=True))
    ax.set(xlabel=x, ylabel=y)
    return ax
