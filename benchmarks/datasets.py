"""The data sets, read from a folder with `regression/`, `classification/` and `ox2/` in it.

A table is `NAME.csv.gz` or a SciPy sparse `NAME.npz`; its last column is the target.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

# Nothing in treeopt was tuned on these.
HELD_OUT = {"ailerons", "ames_housing", "aqsoldb_atompairs", "california_housing"}
# These have over a hundred features.
WIDE = {
    "aqsoldb_atompairs",
    "chembl_ox2_atompairs",
    "merck_3a4_subsample",
    "permeability",
    "solubility",
}


def load(folder: Path | str, name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """The inputs, with text as categories, and the target."""
    paths = sorted(Path(folder).glob(f"*/{name}.*"))
    if not paths:
        raise SystemExit(f"{folder} has no data set named {name}.")
    if paths[0].suffix == ".npz":
        matrix = sparse.load_npz(paths[0]).tocsc()
        inputs = pd.DataFrame(matrix[:, :-1].astype(np.float32).toarray())
        return inputs.add_prefix("x"), matrix[:, [-1]].toarray().ravel()
    inputs = pd.read_csv(paths[0])
    target = inputs.pop("target").to_numpy()
    text = inputs.select_dtypes(exclude="number").columns
    return inputs.astype(dict.fromkeys(text, "category")), target


def as_numbers(inputs: pd.DataFrame) -> np.ndarray:
    """A float matrix with category codes, which every peer can read."""
    codes = {name: inputs[name].cat.codes for name in inputs.select_dtypes("category")}
    return inputs.assign(**codes).to_numpy(float)


def published_optima(folder: Path | str) -> dict[str, float]:
    """The optima that Reijonen (2023) proved for the ox2 models, by model name."""
    runs = pd.read_csv(Path(folder) / "ox2" / "published_runs.csv")
    runs = runs[runs["dataset"] == "OX2"].dropna(subset="full_optimum")
    return {f"ox2:{run.levels}:{run.trees}": run.full_optimum for run in runs.itertuples()}
