"""A size study's scores against its solve times."""

from itertools import cycle
from typing import TYPE_CHECKING, Any

from treeopt.plotting.canvas import axes, label

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_STYLES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))


def plot_sizes(
    ax: "Axes | None", study: "pd.DataFrame", chosen: "pd.Series", tolerance: float
) -> "Axes":
    """A colour for each model and a line style for each solver; a line runs through the sizes.

    `study` has the columns of a size study, and `chosen` is the row to mark.
    """
    ax = axes(ax, 8.5, 4.8)  # first, since it says how to get matplotlib
    from matplotlib.lines import Line2D
    from matplotlib.ticker import LogLocator

    colours = {model: f"C{i}" for i, model in enumerate(study["model"].unique())}
    styles = dict(zip(study["solver"].unique(), cycle(_STYLES)))
    for (model, solver), rows in study.groupby(["model", "solver"], sort=False):
        (line, marker), colour = styles[solver], colours[model]
        ax.plot(rows["seconds"], rows["score"], line, color=colour, linewidth=1)
        for is_proved, some in rows.groupby(rows["status"] == "optimal"):
            face = colour if is_proved else "white"
            ax.plot(some["seconds"], some["score"], marker, color=colour, mfc=face, markersize=4)
    best = study["score"].max()
    band = ax.axhspan(best - tolerance, best, color="0.93", zorder=0)
    (ring,) = ax.plot(chosen["seconds"], chosen["score"], "ko", mfc="none", markersize=12)

    keys: list[tuple[Any, str]]
    keys = [(Line2D([], [], color=colour), label(model, 28)) for model, colour in colours.items()]
    if len(styles) > 1:
        for solver, (line, marker) in styles.items():
            keys.append(
                (Line2D([], [], color="k", ls=line, marker=marker, ms=4), label(solver, 28))
            )
    if (study["status"] != "optimal").any():
        keys.append((Line2D([], [], color="k", ls="", marker="o", mfc="w", ms=4), "not proved"))
    keys.append((band, f"within {tolerance:g} of the best"))
    keys.append(
        (ring, f"smallest of those:\n{label(chosen['model'], 28)},\n{chosen['n_trees']} trees")
    )
    handles, texts = zip(*keys, strict=True)
    ax.legend(
        handles,
        texts,
        loc="upper left",
        bbox_to_anchor=(1.0, 1.0),
        ncols=1 + len(keys) // 22,
        frameon=False,
        fontsize="small",
    )
    ax.set(xscale="log", xlabel="seconds to optimize", ylabel="test score")
    ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
    return ax
