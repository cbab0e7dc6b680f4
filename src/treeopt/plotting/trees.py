"""A decision tree as boxes of text."""

import textwrap
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from treeopt.plotting.canvas import ANSWER, GREY, axes, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAF_WIDTH, _SPLIT_WIDTH = 16, 28  # in characters
_INCHES_PER_LEAF, _INCHES_PER_LINE = 1.35, 0.16


class Worded(NamedTuple):
    """A leaf with its lines of text, or a split with the condition for each of its two sides."""

    lines: list[str]
    sides: tuple["Worded", ...] = ()


def plot_tree(root: Worded, ax: "Axes | None") -> "Axes":
    """Leaves are evenly spaced, and each split shows the condition for going left."""
    boxes: list[tuple[float, int, list[str], list[float]]] = []  # x, level, text, the sides' x
    leaves = count()

    def place(node: Worded, level: int) -> float:
        below = [place(side, level + 1) for side in node.sides]
        texts, width = (node.lines[:1], _SPLIT_WIDTH) if below else (node.lines, _LEAF_WIDTH)
        lines = [label(line) for text in texts for line in textwrap.wrap(text, width)]
        boxes.append((sum(below) / 2 if below else next(leaves), level, lines, below))
        return boxes[-1][0]

    place(root, 0)
    width, levels = next(leaves), 1 + max(level for _, level, _, _ in boxes)
    pitch = 0.7 + _INCHES_PER_LINE * max(len(lines) for _, _, lines, _ in boxes)
    ax = axes(ax, max(width * _INCHES_PER_LEAF, 3), levels * pitch)
    centred: dict[str, Any] = {"ha": "center", "va": "center"}
    for x, level, lines, below in boxes:
        for side, answer in zip(below, ("yes", "no"), strict=False):
            ax.plot([x, side], [level, level + 1], color=GREY, linewidth=1)
            blank = {"color": "white", "pad": 1}
            ax.text((x + side) / 2, level + 0.5, answer, fontsize=8, bbox=blank, **centred)
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": GREY if below else ANSWER}
        ax.text(x, level, "\n".join(lines), fontsize=9, bbox=box, **centred)
    ax.set(xlim=(-0.5, width - 0.5), ylim=(levels - 0.5, -0.5))
    ax.set_axis_off()
    return ax
