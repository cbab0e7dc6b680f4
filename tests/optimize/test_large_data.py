"""A large table is read once, and again only when it has changed."""

import gc
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

import treeopt
from treeopt.model.columns import Columns

ROWS = 12_001
STUMP = {"left": [1, -1, -1], "right": [2, -1, -1], "threshold": [5, 0, 0], "value": [0, 1, 2]}
ON_A = STUMP | {"feature": [0, 0, 0]}
ON_KIND = STUMP | {"feature": [1, 0, 0], "left_categories": {0: ["x", "y"]}}
NUMBERS = treeopt.Ensemble.from_arrays([ON_A], 2)
MIXED = treeopt.Ensemble.from_arrays(
    [ON_A, ON_KIND], ["a", "kind"], categories={"kind": ["x", "y", "z"]}
)


def numbers():
    return np.random.default_rng(0).integers(1, 5, size=(ROWS, 2)).astype(float)


def mixed(number=float, label=object):
    kind = pd.Series(np.resize(["x", "y"], ROWS)).astype(label)
    return pd.DataFrame({"a": pd.Series(numbers()[:, 0]).astype(number), "kind": kind})


@pytest.fixture
def readings(monkeypatch):
    """Grows whenever a whole large table is looked at."""
    seen = []
    for name, own in ("dense", Columns.dense), ("extent", Columns.extent):

        def counted(self, *arguments, method=own, **options):
            seen.extend([method] * (self.n_rows == ROWS))
            return method(self, *arguments, **options)

        monkeypatch.setattr(Columns, name, counted)
    return seen


@pytest.mark.parametrize("wrap", [lambda table: table, treeopt.Data])
def test_the_same_rows_are_read_once(readings, wrap):
    data = wrap(mixed())
    objective = treeopt.prediction(MIXED) - treeopt.feature("a")
    first = treeopt.optimize(objective, data=data), treeopt.optimize(MIXED, data=data)
    assert readings
    readings.clear()
    again = treeopt.optimize(objective, data=data), treeopt.optimize(MIXED, data=data)
    assert not readings
    assert [result.to_dict()["x"] for result in again] == [own.to_dict()["x"] for own in first]


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array,
        lambda array: array[::-1],
        lambda array: array[:, ::-1][:, ::-1].view(),
        lambda array: pd.DataFrame(array, copy=False),
    ],
)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("row", [0, 7777, -1])
def test_a_change_in_the_memory_behind_a_table_is_seen(view, order, row):
    array = np.array(numbers(), np.float32, order=order)
    data = view(array)
    assert treeopt.optimize(NUMBERS, data=data).value == 1
    array[row, 0] = 6
    assert treeopt.optimize(NUMBERS, data=data).value == 2


@pytest.mark.parametrize(
    ("number", "label"),
    [
        (float, object),
        ("Int64", "string[python]"),
        ("float64[pyarrow]", "string[pyarrow]"),
        (object, pd.CategoricalDtype(["x", "y", "z"])),
    ],
)
def test_a_change_to_any_kind_of_column_is_seen(number, label):
    data = mixed(number, label)
    assert treeopt.optimize(MIXED, data=data).value == 2
    data.loc[ROWS - 1, "kind"] = "z"
    assert treeopt.optimize(MIXED, data=data).value == 3
    data.loc[5, "a"] = 6
    assert treeopt.optimize(MIXED, data=data).value == 4


@pytest.mark.parametrize("layout", ["csr", "csc", "lil", "dok"])
def test_a_change_to_a_sparse_matrix_is_seen(layout):
    matrix = csr_matrix(numbers()).asformat(layout)
    assert treeopt.optimize(NUMBERS, data=matrix).value == 1
    matrix[0, 0] = 6
    assert treeopt.optimize(NUMBERS, data=matrix).value == 2


def test_a_change_of_names_is_seen():
    frame = pd.DataFrame(numbers() * [1, 2], columns=["a", "b"])
    named = treeopt.Ensemble.from_arrays([ON_A], ["a", "b"])
    assert treeopt.optimize(named, data=frame).value == 1
    frame.columns = ["b", "a"]
    assert treeopt.optimize(named, data=frame).value == 2


def test_an_equal_table_does_not_read_the_memory_of_the_first():
    first, second = numbers(), numbers()
    treeopt.optimize(NUMBERS, data=first, fixed={1: 1})
    first[:] = 4
    assert treeopt.optimize(NUMBERS, data=second).x[1] == np.median(second[:, 1])


class Secret:
    def __reduce__(self):
        raise RuntimeError("not to be stored")

    def __deepcopy__(self, memo):
        return self


def test_a_table_is_not_kept_alive_and_need_not_pickle():
    array, frame = numbers(), mixed()
    for unpicklable in lambda: None, Secret():
        frame.attrs["note"] = unpicklable
        assert treeopt.optimize(MIXED, data=frame).value == 2
    result, is_alive = treeopt.optimize(NUMBERS, data=array), weakref.ref(array)
    del array
    gc.collect()
    assert is_alive() is None
    assert len(pickle.dumps(result)) < ROWS


def test_data_is_a_copy_that_works_wherever_a_table_does():
    frame = mixed()
    data = pickle.loads(pickle.dumps(own := treeopt.Data(frame)))
    frame.loc[0, "a"] = 6
    assert treeopt.optimize(MIXED, data=own).value == 2
    assert treeopt.optimize(MIXED, data=data, constraints=treeopt.near(data)).value == 2
    assert treeopt.optimize_many(MIXED, {"kind": ["z"]}, data=data)["value"].tolist() == [3]
