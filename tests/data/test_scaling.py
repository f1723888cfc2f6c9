import numpy as np
import pytest

import dro_transformer as dt

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("wild", [[12345], [-12345, 54321]])
def test_a_wild_value_is_refused_by_name(wild):
    series = np.insert(RNG.normal(10, 1, 200), [70, 90][: len(wild)], wild)
    with pytest.raises(dt.InputError, match=r"'level' holds -?12345 "):
        dt.Scaling.fit(dt.cut_windows(series, 4, stride=1, input_names=["level"]))


@pytest.mark.parametrize(
    "series",
    [
        RNG.lognormal(0, 2, 500),
        RNG.normal(0, 1e-3, 500) + (np.arange(500) % 20 == 0),
        np.arange(500) == 77,
    ],
    ids=["heavy tail", "pulses", "one event"],
)
def test_extremes_that_belong_to_the_data_set_the_range(series):
    assert dt.Scaling.fit(dt.Dataset(*[series[:, None, None]] * 2)).high == series.max()


def test_any_model_predicts_a_constant_target():
    data = dt.Dataset(RNG.normal(size=(9, 2, 1)), np.full((9, 2, 1), 5.3))
    problem = dt.Problem(data, dt.ActionSet.structured(1), 1, scaling=dt.Scaling.fit(data))
    assert problem.model([0]).predict(data.x) == pytest.approx(5.3, rel=2e-6)
