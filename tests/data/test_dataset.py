import numpy as np
import pytest

import dro_transformer as dt

X = np.zeros((3, 2, 1))


def test_a_dataset_keeps_its_own_locked_copy():
    x = np.ones((3, 2, 1), np.float32)
    data = dt.Dataset(x, x.astype(int).tolist(), [1e308, 1e308, 0], labels="abc")
    x[:] = 5
    assert data.x.max() == data.y.max() == 1
    assert data.weights.tolist() == [0.5, 0.5, 0]
    assert not data.x.flags.writeable
    assert data[[2, 0]].labels == ("c", "a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[..., 0], X), r"x has shape \(3, 2\)"),
        ((X, X[:2]), "same number of samples"),
        ((X[:0], X[:0]), "no samples"),
        ((X, X + np.nan), r"y holds nan at index \[0, 0, 0\]"),
        (([[[1]], [[1], [2]]], X), "rectangular"),
        ((X + 1j, X), "real numbers"),
        ((X, X, [1, -1, 1]), "negative"),
        ((X, X, [0, 0, 0]), "are zero"),
        ((X, X, [1, 1]), r"shape \(3,\)"),
    ],
)
def test_bad_data_is_refused(arguments, message):
    with pytest.raises(dt.InputError, match=message):
        dt.Dataset(*arguments)
