"""What all the plots share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ANSWER, SECOND, GREY = "C0", "C1", "0.6"

_LONGEST = 36


def axes(ax: "Axes | None", width: float = 7.0, height: float = 4.2) -> "Axes":
    """The user's axes, or those of a new figure."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Plots need matplotlib: pip install 'treeopt[plot]'.") from error
    ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def label(name: Any, longest: int = _LONGEST) -> str:
    """A user's text on one short line, and never read as mathematics.

    The middle is cut, since long names often differ only at the end.
    """
    text = " ".join(str(name).split())
    if len(text) > longest:
        text = text[: longest * 2 // 3 - 1] + "…" + text[-(longest // 3) :]
    return text.replace("$", r"\$")
