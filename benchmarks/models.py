"""The benchmark's models, each fitted once and cached.

A name is `LIBRARY:DATASET[:DEPTH:TREES][:OPTION...]`, such as `xgb:concrete:6:500`, or
`ox2:LEVELS:TREES`. Without depth and trees a model has its library's defaults, and with them a
learning rate of 0.1. The libraries are xgb, lgbm, hgb, rf and catboost. The options are `rows=75`
(per cent of the rows) and `bins=32`.

`table:DATASET:KIND` is fitted on the numeric columns, with a standardised target. A kind is a
library with its defaults, or `xgb1000` or `lgbm1000` for 1000 trees at a learning rate of 0.03.
`file:NAME` is the LightGBM model `models/NAME.txt.gz`.

    python benchmarks/models.py DATA [NAME...]    # fit ahead of time
"""

import gzip
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd

CACHE = Path(os.environ.get("TREEOPT_BENCHMARK_CACHE", "~/.cache/treeopt-benchmarks")).expanduser()

NARROW = [
    "xgb:concrete",
    "lgbm:concrete",
    "rf:concrete",
    "catboost:concrete",
    "xgb:concrete:4:200",
    "xgb:concrete:6:500",
    "xgb:concrete:11:1000",
    "hgb:winequality_red",
    "xgb:winequality_red:6:100",
    "xgb:winequality_red:6:500",
    "rf:winequality_red:8:100",
    "lgbm:cpu_act",
    "xgb:cpu_act:6:200",
    "xgb:california_housing",
    "lgbm:california_housing:4:500",
    "hgb:california_housing",
    "rf:california_housing:8:100",
    "lgbm:ames_housing",
    "xgb:ames_housing:4:200",
]
WIDE = [
    "xgb:solubility:6:100",
    "xgb:solubility:6:500",
    "hgb:solubility",
    "xgb:permeability:6:200",
    "rf:permeability",
    "lgbm:chembl_ox2_atompairs:6:200",
    "lgbm:merck_3a4_subsample",
    "ox2:4:200",
    "ox2:4:350",
    "ox2:4:500",
    "ox2:6:200",
    "ox2:6:350",
    "lgbm:aqsoldb_atompairs",
    "lgbm:aqsoldb_atompairs:4:300",
    "lgbm:aqsoldb_atompairs:8:200",
]
ALL = NARROW + WIDE
QUICK = [
    "lgbm:concrete",
    "xgb:concrete:4:200",
    "xgb:concrete:6:500",
    "xgb:winequality_red:6:100",
    "xgb:solubility:6:100",
    "xgb:permeability:6:200",
    "ox2:4:200",
]
# Models on three quarters of the rows, like those of the published study.
STUDY = [
    *(f"xgb:concrete:{size}:rows=75" for size in ("4:200", "6:100", "6:500")),
    *(f"xgb:concrete:{size}:rows=75:bins=64" for size in ("4:1000", "11:1000")),
    *(f"xgb:winequality_red:{size}:rows=75" for size in ("6:100", "6:500")),
]
TABLE_DATASETS = [
    "abalone",
    "ailerons",
    "ames_housing",
    "california_housing",
    "cpu_act",
    "solubility",
    "winequality_red",
]
TABLE_KINDS = ["xgb", "lgbm", "rf", "catboost", "xgb1000", "lgbm1000"]
TABLE = [f"table:{dataset}:{kind}" for dataset in TABLE_DATASETS for kind in TABLE_KINDS]


def load(folder: Path | str, name: str) -> Any:
    """The fitted model of that name."""
    library, *rest = name.split(":")
    if library == "ox2":
        return _booster(Path(folder, "ox2", f"levels{rest[0]}.txt.gz"), int(rest[1]))
    if library == "file":
        return _booster(Path(folder, "models", f"{rest[0]}.txt.gz"))
    path = CACHE / f"{name.replace(':', '-')}.pickle"
    if not path.exists():
        model = (
            _fit_for_table(folder, *rest) if library == "table" else _fit(folder, library, *rest)
        )
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(pickle.dumps(model))
        unfinished.replace(path)
    return pickle.loads(path.read_bytes())


def is_held_out(name: str) -> bool:
    return name.split(":")[1] in datasets.HELD_OUT


def is_wide(name: str) -> bool:
    return name.startswith("ox2:") or name.split(":")[1] in datasets.WIDE


def _booster(path: Path, trees: int | None = None) -> Any:
    from lightgbm import Booster

    text = gzip.decompress(path.read_bytes()).decode()
    return Booster(model_str=Booster(model_str=text).model_to_string(num_iteration=trees))


def _fit(folder: Path | str, library: str, dataset: str, *details: str) -> Any:
    size = [int(detail) for detail in details if "=" not in detail]
    options = {key: int(value) for key, value in (d.split("=") for d in details if "=" in d)}
    inputs, target = datasets.load(folder, dataset)
    rows = np.arange(len(target))
    if "rows" in options:
        rows = np.random.default_rng(0).permutation(rows)[: len(rows) * options["rows"] // 100]
    estimator = _estimator(library, size, options.get("bins"))
    return estimator.fit(datasets.as_numbers(inputs)[rows], target[rows])


def numeric_columns(folder: Path | str, dataset: str) -> tuple[pd.DataFrame, np.ndarray]:
    inputs, target = datasets.load(folder, dataset)
    return inputs.select_dtypes("number").fillna(0), (target - target.mean()) / target.std()


def _fit_for_table(folder: Path | str, dataset: str, kind: str) -> Any:
    estimator = _estimator(kind.removesuffix("1000"), [], None)
    if kind.endswith("1000"):
        estimator.set_params(n_estimators=1000, learning_rate=0.03)
    if kind == "xgb1000":
        estimator.set_params(subsample=0.8, colsample_bytree=0.8)
    return estimator.fit(*numeric_columns(folder, dataset))


def _estimator(library: str, size: list[int], bins: int | None) -> Any:
    def settings(trees: str, bins_name: str, **more: Any) -> dict[str, Any]:
        sized = {"max_depth": size[0], trees: size[1], **more} if size else {}
        return {"random_state": 0, **sized, **({bins_name: bins} if bins else {})}

    match library:
        case "xgb":
            from xgboost import XGBRegressor

            return XGBRegressor(n_jobs=1, **settings("n_estimators", "max_bin", learning_rate=0.1))
        case "lgbm":
            from lightgbm import LGBMRegressor

            return LGBMRegressor(n_jobs=1, verbose=-1, **settings("n_estimators", "max_bin"))
        case "hgb":
            from sklearn.ensemble import HistGradientBoostingRegressor

            return HistGradientBoostingRegressor(**settings("max_iter", "max_bins"))
        case "rf":
            from sklearn.ensemble import RandomForestRegressor

            return RandomForestRegressor(**settings("n_estimators", "max_bins"))
        case "catboost":
            from catboost import CatBoostRegressor

            quiet = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
            sized = settings("n_estimators", "border_count", learning_rate=0.1)
            return CatBoostRegressor(**quiet, **sized)
    raise SystemExit(f"Unknown library {library!r}; use xgb, lgbm, hgb, rf, catboost or ox2.")


if __name__ == "__main__":
    for model_name in sys.argv[2:] or ALL:
        load(sys.argv[1], model_name)
        print(model_name, flush=True)
