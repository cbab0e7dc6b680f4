import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.adapter_oracle import LABELS, sample

import treeopt
from treeopt.model.columns import read_table
from treeopt.model.feature import Feature

FEATURES = Feature("größe"), Feature("n"), Feature("flag"), Feature("kind", ("y", "x", "日本"))
PLAIN = {"größe": [0.5, None, 2.0], "n": [3, 1, 2], "flag": [True, False, True]}
PLAIN["kind"] = ["x", "日本", None]
FRAME = pd.DataFrame(PLAIN)
ENCODED = np.array([[0.5, 3, 1, 1], [np.nan, 1, 0, 2], [2, 2, 1, np.nan]])

FORMS = {
    "pandas": FRAME,
    "nullable": FRAME.convert_dtypes(),
    "arrow-backed": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "category": FRAME.astype({"kind": "category", "n": "uint8"}),
    "reordered, with a target": FRAME.assign(target="high").iloc[:, ::-1],
    "duplicated index": FRAME.set_axis([7, 7, 7]),
    "polars": pl.DataFrame(PLAIN),
    "polars enum": pl.DataFrame(PLAIN).cast({"kind": pl.Enum(["日本", "x"])}),
    "polars categorical": pl.DataFrame(PLAIN).cast({"kind": pl.Categorical}),
    "arrow": pa.table(PLAIN),
    "dict": PLAIN,
    "records": FRAME.to_dict("records"),
    "lists": [list(row) for row in zip(*PLAIN.values(), strict=True)],
    "record array": FRAME.to_records(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(form):
    columns = read_table(FORMS[form], FEATURES)
    np.testing.assert_array_equal(columns.dense(), ENCODED)
    assert columns.integer.tolist() == [False, True, True, False]
    assert columns.boolean.tolist() == [False, False, True, False]


@pytest.mark.parametrize("data", [FRAME.astype(object), FRAME.to_numpy()], ids=["frame", "array"])
def test_objects(data):
    np.testing.assert_array_equal(read_table(data, FEATURES).dense(), ENCODED)


@pytest.mark.parametrize("row", [FRAME.iloc[0], dict(FRAME.iloc[0]), list(FRAME.iloc[0])], ids=type)
def test_one_row(row):
    np.testing.assert_array_equal(read_table(row, FEATURES).dense(), ENCODED[:1])


@pytest.mark.parametrize(
    "convert",
    [np.array, np.ma.masked_invalid, scipy.sparse.csr_matrix, scipy.sparse.coo_array, pd.DataFrame],
)
def test_extent_skips_what_is_not_finite(convert):
    numbers = np.array([[0, np.inf, np.nan, -1], [4, 2, np.nan, np.nan], [1, -np.inf, np.nan, 0]])
    low, high = read_table(convert(numbers), list(map(Feature, range(4)))).extent()
    np.testing.assert_array_equal([low, high], [[0, 2, np.nan, -1], [4, 2, np.nan, 0]])


def test_sparse_stays_sparse_and_arrays_are_not_copied():
    features, numbers = list(map(Feature, range(3))), np.eye(3, dtype=np.float32)
    assert scipy.sparse.issparse(read_table(scipy.sparse.csr_array(numbers), features).values)
    columns = read_table(numbers, features)
    assert np.shares_memory(columns.values, numbers)
    assert columns.float32.all()


def test_unknown_labels_and_absent_columns():
    data = pd.DataFrame({"kind": ["x", "new"]})
    columns = read_table(data, FEATURES, partial=True)
    assert columns.present.tolist() == [False, False, False, True]
    np.testing.assert_array_equal(columns.dense([3]), [[1], [np.nan]])
    with pytest.raises(treeopt.InputError, match="'new', but the model knows only"):
        read_table(data, FEATURES, partial=True, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME[:0], "is empty"),
        ([], "is empty"),
        (FRAME.rename(columns={"flag": "flags"}), "lacks the model's columns 'flag'. Is 'flags'"),
        (pd.concat([FRAME, FRAME["n"]], axis=1), "several columns named 'n'"),
        (np.zeros((2, 5)), "has 5 columns but the model has 4"),
        (np.zeros((2, 2, 4)), "rows and columns"),
        (FRAME.assign(n="many"), "'n' of `data` holds 'many'"),
        (FRAME.assign(n=pd.Timestamp("2020")), "takes a number"),
        (FRAME.assign(kind=[0, 1, 2]), "knows only the labels"),
        ([[1, 2, 3, "x"], [1]], "cannot be read as a table"),
        ("data.csv", "not str"),
    ],
)
def test_bad_tables(data, message):
    with pytest.raises(treeopt.InputError, match=message):
        read_table(data, FEATURES)


def test_columns_numbered_out_of_order_are_ambiguous():
    with pytest.raises(treeopt.InputError, match="out of order"):
        read_table(pd.DataFrame([[5, 6]], columns=[1, 0]), [Feature(0), Feature(1)])


MODELS = {
    "xgboost": xgb.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1),
    "lightgbm": lgb.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1, min_data_per_group=2),
    "histogram": HistGradientBoostingRegressor(max_iter=5, categorical_features=["b"]),
    "pipeline": make_pipeline(
        make_column_transformer((OneHotEncoder(), ["b"]), remainder="passthrough"),
        xgb.XGBRegressor(n_estimators=5, n_jobs=1),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_form_gives_the_same_result(name):
    X, y = sample(LABELS, missing=True)
    X["c"] = (10 * X["c"].fillna(5)).astype(int)
    model = MODELS[name].fit(X, y)
    expected = treeopt.optimize(model, data=X)
    before = X.copy()
    as_polars = pl.from_pandas(X.astype({"b": object})).cast({"b": pl.Enum(LABELS)})
    shuffled = X.assign(y=y).iloc[::-1, ::-1].set_axis([0] * len(X))
    for data in [
        X.convert_dtypes(),
        X.convert_dtypes(dtype_backend="pyarrow"),
        as_polars,
        shuffled,
    ]:
        result = treeopt.optimize(model, data=data)
        assert (result.value, result.ranges) == (expected.value, expected.ranges)
        assert model.predict(result.to_input())[0] == result.value
    pd.testing.assert_frame_equal(X, before)


def test_input_keeps_a_dtype_only_if_the_value_fits():
    X, y = sample(levels=[0, 1, 2, 3])
    X = X.astype({"a": "int8", "b": bool, "c": "float32"})
    model = xgb.XGBRegressor(n_estimators=3, n_jobs=1).fit(X, y)
    assert treeopt.optimize(model, data=X).to_input().dtypes.equals(X.dtypes)
    assert treeopt.optimize(model, data=X, fixed={"a": 300}).to_input()["a"][0] == 300
