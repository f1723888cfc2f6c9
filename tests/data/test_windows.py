import numpy as np
import pandas as pd
import pytest

import dro_transformer as dt
from dro_transformer.data import naive_forecast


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


@pytest.mark.parametrize(
    ("horizon", "causal", "read"),
    [(4, False, [3, 3, 3, 3]), (2, False, [2, 3, 3, 3]), (1, True, [0, 1, 2, 3])],
)
def test_the_naive_forecast_repeats_the_last_value_that_a_token_may_see(horizon, causal, read):
    series = np.random.default_rng(0).normal(size=(20, 2))
    data = dt.cut_windows(series, 4, targets=series[:, 1], horizon=horizon)
    forecast = data.x.reshape(len(data), -1) @ naive_forecast(data, causal=causal).T
    assert forecast.tolist() == data.x[:, read, 1].tolist()
    assert naive_forecast(dt.cut_windows(series[:, 0], 4, targets=series[:, 1])) is None


@pytest.mark.parametrize("horizon", [3, 9, 20])
def test_the_seasonal_forecast_is_exact_for_a_weekly_pattern(horizon):
    days = pd.date_range("2024", periods=60)
    sales = pd.Series(days.day_of_week**2, days, name="sales")
    data = dt.read_dataset(sales, window=9, horizon=horizon)
    assert (data.x[..., 0] @ naive_forecast(data, seasonal=True).T == data.y[..., 0]).all()
    assert naive_forecast(dt.read_dataset(sales, window=6), seasonal=True) is None
