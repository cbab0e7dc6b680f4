"""A fitted tree in the user's own names and labels."""

from typing import Any

import numpy as np

from treeopt.errors import InputError
from treeopt.plotting.trees import Worded


def in_words(model: Any, names: Any, most_labels: int | None = None) -> Worded:
    """The root of a fitted estimator's tree. `names` replace those of its features."""
    tree, count = model.tree_, model.n_features_in_
    if names is None:
        names = getattr(model, "feature_names_in_", [f"x[{index}]" for index in range(count)])
    names = list(names)
    if len(names) != count:
        raise InputError(f"feature_names has {len(names)} names, but X had {count} columns.")

    def word(node: int) -> Worded:
        if tree.children_left[node] < 0:
            return Worded(_outcome(model, node))
        sides = word(tree.children_left[node]), word(tree.children_right[node])
        name = _plain(names[tree.feature[node]])
        return Worded(_conditions(model, node, name, most_labels), sides)

    return word(0)


def as_text(node: Worded, indent: str = "") -> str:
    """The layout is that of scikit-learn's `export_text`."""
    if not node.sides:
        return f"{indent}|--- {'; '.join(node.lines)}\n"
    return "".join(
        f"{indent}|--- {condition}\n" + as_text(side, indent + "|   ")
        for condition, side in zip(node.lines, node.sides, strict=True)
    )


def _conditions(model: Any, node: int, name: str, most_labels: int | None) -> list[str]:
    """What sends a row left, and what sends it right."""
    tree = model.tree_
    threshold = tree.threshold[node]
    if threshold == np.inf:
        return [f"{name} is not missing", f"{name} is missing"]
    if node in model.left_categories_:
        left = model.left_categories_[node]
        shown = [_plain(label) for label in left[:most_labels]]
        rest = f" and {len(left) - len(shown):,} more" if len(shown) < len(left) else ""
        labels = "{" + ", ".join(shown) + rest + "}"
        conditions = [f"{name} in {labels}", f"{name} not in {labels}"]
    else:
        conditions = [f"{name} <= {threshold:.15g}", f"{name} > {threshold:.15g}"]
    if model._had_missing[tree.feature[node]]:
        conditions[0 if tree.missing_go_to_left[node] else 1] += " or missing"
    return conditions


def _outcome(model: Any, node: int) -> list[str]:
    tree = model.tree_
    value, rows = tree.value[node, 0], tree.n_node_samples[node]
    size = f"{rows:,} row" + "s" * int(rows != 1)
    if hasattr(model, "classes_"):
        # One decimal, and more where that would round a rare outcome away.
        decimals = max(int(-np.log10((1 - value.max()) or 1)) - 1, 1)
        return [f"{_plain(model.classes_[value.argmax()])} ({value.max():.{decimals}%})", size]
    # Four digits, and more where the leaves share their first ones.
    shared = np.abs(tree.value).max() / (np.ptp(tree.value) or np.inf)
    digits = 4 + int(np.log10(max(shared, 1)))
    return [f"{float(f'{value[0]:.{digits}g}'):.15g}", size]


def _plain(label: Any) -> str:
    """A name or label, quoted if it could be taken for a part of the layout."""
    text = str(label)
    is_plain = text and text.isprintable() and text == text.strip() and not set(text) & set(",{}")
    return text if is_plain else repr(text)
