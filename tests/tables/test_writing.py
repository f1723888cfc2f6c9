import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dro_transformer as dt


@pytest.mark.parametrize("name", ["data.csv", "data.npz"])
def test_a_dataset_comes_back_with_every_digit(tmp_path, name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 11, 3)) * 10.0 ** rng.integers(-30, 30, (12, 11, 3))
    data = dt.Dataset(x, rng.normal(size=(12, 11, 1)), rng.random(12))
    dt.write_dataset(tmp_path / name, data)
    back = dt.read_dataset(tmp_path / name)
    assert_array_equal(back.x, data.x)
    assert_array_equal(back.y, data.y)
    assert_allclose(back.weights, data.weights, rtol=1e-15)  # they are normalized once more


def test_labels_are_kept_and_none_is_a_formula(tmp_path):
    labels = ["=1+1", "+A1", "-2+3", "@x", "'=kept", "-5", "007", 'a,"b"\nc', "划雹"]
    x = np.arange(9.0).reshape(9, 1, 1)
    data = dt.Dataset(x, -x, labels=labels, input_names=["=cmd"], target_names=["y"])
    dt.write_dataset(file := tmp_path / "data.csv", data)
    with open(file, encoding="utf-8-sig", newline="") as stream:
        header, *rows = csv.reader(stream)
    assert header == ["sequence", "position", "'=cmd", "y"]
    assert [row[0] for row in rows] == [f"'{label}" for label in labels[:5]] + labels[5:]
    back = dt.read_dataset(file, columns="=cmd")
    assert dict(zip(back.labels, back.x.ravel(), strict=True)) == dict(
        zip(labels, range(9), strict=True)
    )


def test_names_and_labels_that_repeat_are_numbered_in_a_table(tmp_path):
    data = dt.cut_windows([1, 2, 3], 1, times="aaa", input_names=["load"])
    for name in ("data.csv", "data.npz"):
        dt.write_dataset(tmp_path / name, data)
    table, archive = dt.read_dataset(tmp_path / "data.csv"), dt.read_dataset(tmp_path / "data.npz")
    assert (table.labels, table.y.ravel().tolist()) == (("1", "2"), [2, 3])
    assert (archive.labels, archive.target_names, archive.windows) == (("a", "a"), ("load",), True)
