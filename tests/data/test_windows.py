import numpy as np
import pytest

import dro_transformer as dt


def test_windows_are_disjoint_and_end_with_the_series():
    data = dt.cut_windows(np.arange(10), 3)
    assert data.x[..., 0].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert data.y[..., 0].tolist() == [[4, 5, 6], [7, 8, 9]]
    assert (data.labels, data.windows) == (("1", "4"), True)


def test_horizon_stride_and_targets_of_another_width():
    series = np.arange(8).reshape(4, 2)
    data = dt.cut_windows(series, 2, targets=[10, 11, 12, 13], horizon=1, stride=1)
    assert data.x.tolist() == [[[0, 1], [2, 3]], [[2, 3], [4, 5]]]
    assert data.y.tolist() == [[[11], [12]], [[12], [13]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 6}, "need 12"),
        ({"window": 0}, "window=0"),
        ({"window": 2, "stride": 0}, "stride=0"),
        ({"window": 2, "targets": [1]}, "same number"),
    ],
)
def test_bad_windows(options, message):
    with pytest.raises(dt.InputError, match=message):
        dt.cut_windows(np.arange(10), **options)
