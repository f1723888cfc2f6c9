import numpy as np
import pytest

import dro_transformer as dt


def test_a_tie_goes_up_whatever_the_order_of_a_sum():
    grid = dt.Grid(-1, 1, 21)
    assert 0.1 + 0.2 + 0.3 + 0.0 != 0.3 + 0.2 + 0.1 + 0.0
    means = [(0.1 + 0.2 + 0.3) / 4, (0.3 + 0.2 + 0.1) / 4]
    assert grid.quantize(means) == pytest.approx([0.2, 0.2])


def test_each_coordinate_goes_to_its_nearest_level():
    grid = dt.Grid([0, -3], [1, 5], [3, 9])
    values = np.random.default_rng(0).uniform(-4, 6, (200, 2))
    for coordinate, levels in enumerate([np.linspace(0, 1, 3), np.linspace(-3, 5, 9)]):
        nearest = levels[abs(values[:, coordinate, None] - levels).argmin(axis=1)]
        assert grid.quantize(values)[:, coordinate] == pytest.approx(nearest)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"levels": 1}, "from 2 to"),
        ({"levels": 2.5}, "whole numbers"),
        ({"low": 1, "high": 1}, "not below"),
        ({"low": np.nan}, "NaN"),
        ({"low": [0, 0], "high": [1, 1, 1]}, "do not fit"),
        ({"high": 1e300}, "too wide"),
    ],
)
def test_bad_grids_are_refused(arguments, message):
    with pytest.raises(dt.InputError, match=message):
        dt.Grid(**arguments)
