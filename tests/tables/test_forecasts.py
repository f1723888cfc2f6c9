"""Gaps, known inputs, future rows and the times of forecasts. A value tells its own step."""

import numpy as np
import pandas as pd
import pytest

import dro_transformer as dt
from dro_transformer.data import Arrangement, arrangement_of
from dro_transformer.tables import Layout, Trained, prediction_header, read_source, token_rows

OFFICE_HOURS = pd.date_range("2024-01-01 09:00", periods=120, freq="bh")


def series(times):
    return pd.DataFrame({"date": times, "level": np.arange(len(times)) ** 2.0})


def steps(values):
    return np.sqrt(values[..., 0]).tolist()


def to_predict(frame, names=("level",), window=2, **arrangement):
    trained = Trained(names, ("level",), window, Arrangement(**arrangement))
    return read_source(frame, Layout(), trained, targeted=False).inputs


@pytest.mark.parametrize(
    ("times", "season"),
    [
        (pd.date_range("2024-01-01", periods=60, freq="h"), 24),
        (pd.date_range("2024-01-01", periods=20), 7),
        (pd.bdate_range("2024-01-03", periods=20), 5),
        (OFFICE_HOURS, 8),
        (pd.date_range("2024-01-07", periods=60, freq="W"), 52),
        (pd.date_range("2024-01-31", periods=30, freq="ME"), 12),
        (pd.date_range("2024-01-01", periods=12, freq="MS") + pd.Timedelta(days=14), None),
        (pd.date_range("2024-01-01", periods=12, freq="QS"), 4),
        (pd.date_range("2024-01-01", periods=12, freq="YS"), None),
    ],
)
def test_regular_times_have_no_gap_give_the_season_and_go_on(times, season):
    data = dt.read_dataset(series(times[:-2]), window=1)
    assert (len(data), arrangement_of(data).season) == (len(times) - 3, season)
    for end in range(len(times) - 4, len(times) + 1):
        forecast = to_predict(series(times[: end - 2])).times
        assert list(pd.to_datetime(forecast[-1])) == list(times[end - 2 : end])


@pytest.mark.parametrize("times", [pd.bdate_range("2024", periods=120), OFFICE_HOURS, range(120)])
def test_no_window_crosses_a_gap(times):
    with pytest.warns(dt.DROWarning, match=r"row 50 .*gaps \(2 in all\)"):
        data = dt.read_dataset(series(times).drop([50, 90, 91]), window=2, stride=1)
    whole = [n for n in range(117) if not {50, 90, 91} & {*range(n, n + 4)}]
    assert steps(np.hstack([data.x, data.y])) == [list(range(n, n + 4)) for n in whole]


def test_a_blank_row_is_a_gap_where_there_is_no_time(read):
    with pytest.warns(dt.DROWarning, match="row 5 follows a blank row"):
        assert read("a\n1\n2\n\n4\n5", window=1).y.ravel().tolist() == [2, 5]
    assert read("a\n1\n\n2\n\n4\n", window=1).y.ravel().tolist() == [2, 4]


def test_uneven_times_are_not_all_gaps():
    times = np.random.default_rng(0).uniform(0.1, 3, 99).cumsum()
    with pytest.warns(dt.DROWarning, match="uneven"):
        assert len(dt.read_dataset(series(times), window=1)) == 98


PLANT = series(pd.date_range("2024-01-01 20:00", periods=11, freq="15min"))
PLANT["valve"] = PLANT.level + 0.0
PLANNED = PLANT.assign(level=PLANT.level[:8])


def test_a_known_input_shows_its_past_and_the_steps_of_the_targets(tmp_path):
    dt.write_dataset(tmp_path / "data.npz", dt.read_dataset(PLANT, window=3, known="Valve"))
    data = dt.read_dataset(tmp_path / "data.npz")
    assert data.input_names == ("level", "valve", "valve (ahead)")
    assert data.target_names == ("level",)
    assert steps(data.x) == steps(data.x[..., 1:]) == [[2, 3, 4], [5, 6, 7]]
    assert steps(data.x[..., 2:]) == steps(data.y) == [[5, 6, 7], [8, 9, 10]]
    assert (arrangement_of(data).known, arrangement_of(data).sources) == (["valve"], [0])
    with pytest.raises(dt.InputError, match="is no target"):
        dt.read_dataset(PLANT, window=3, known="valve", targets="valve")


@pytest.mark.parametrize("shift", [{"valve": 0.5}, [0, 0.5]])
def test_a_shift_of_a_known_input_covers_an_offset_of_its_whole_column(shift):
    valve = np.random.default_rng(0).uniform(size=40)
    frame = pd.DataFrame({"level": np.convolve(valve, [1, 2])[:40], "valve": valve})
    data, off = (
        dt.read_dataset(frame.assign(valve=valve + size), window=1, known="valve")
        for size in (0, 0.5)
    )
    model = dt.robust_linear(data, dt.WassersteinBall.from_shift(1e-9)).model
    assert model.predict(data.x) == pytest.approx(data.y, abs=1e-5)  # which takes both inputs
    assert model.predict(off.x) == pytest.approx(data.y + 1.5, abs=1e-5)
    # By Cauchy and Schwarz, two moves of mean square 0.5² change v' + 2 v by at most this.
    worst = dt.worst_case(model, data, ball := dt.WassersteinBall.from_shift(shift))
    assert worst.rmse_upper == pytest.approx([0.5 * np.sqrt(2 * 5)], rel=1e-3)
    later = dt.read_dataset(frame * 1.01, window=1, known="valve")
    low, high = dt.predict_interval(dt.calibrate(model, later, ball), data.x)
    assert high - low == pytest.approx(3, rel=1e-3)


def test_at_horizon_0_no_target_is_an_input():
    data = dt.read_dataset(PLANT, window=2, horizon=0, targets="level")
    assert (data.input_names, steps(data.x)) == (("valve",), steps(data.y))
    with pytest.raises(dt.InputError, match="would copy 'level'"):
        dt.read_dataset(PLANT, window=2, horizon=0)
    with pytest.raises(dt.InputError, match="would copy"):
        dt.cut_windows(PLANT.level, 2, horizon=0)


@pytest.mark.parametrize(("known", "valve"), [(None, [6, 7]), (["valve"], [8, 9])])
def test_future_rows_do_not_cost_the_latest_readings(known, valve):
    inputs = to_predict(PLANNED, ("level", "valve"), known=known)
    assert (steps(inputs.x)[-1], steps(inputs.x[..., -1:])[-1]) == ([6, 7], valve)
    outputs = np.zeros((len(inputs.x), 2, 1))
    assert prediction_header(inputs, outputs, ["level"]) == [
        "window_start",
        "step",
        "date",
        "level",
    ]
    assert [*token_rows(inputs, outputs)][-1] == ["2024-01-01 21:30:00", 2, "2024-01-01T22:15", 0]


def test_too_few_future_rows_are_told_and_training_leaves_them_out():
    with pytest.warns(dt.DROWarning, match="'valve' in 2 rows after them, but there are 1"):
        to_predict(PLANNED[:9], ("level", "valve"), known=["valve"])
    with pytest.warns(dt.DROWarning, match="3 last rows, such as row 8"):
        assert steps(dt.read_dataset(PLANNED, window=2, known="valve").y)[-1] == [6, 7]


def test_each_series_and_stretch_forecasts_its_own_times():
    frame = pd.DataFrame(
        {"shop": [*"aaaaaabb"], "year": [1, 2, 3, 4, 11, 12, 21, 22], "level": 5.0}
    )
    with pytest.warns(dt.DROWarning, match="gaps"):
        inputs = to_predict(frame, sequence_column="shop", horizon=1)
    assert inputs.times.tolist() == [["2", "3"], ["4", "5"], ["12", "13"], ["22", "23"]]


@pytest.mark.parametrize(("rows", "stride"), [(100, 1), (8000, 3), (20_000, 4)])
def test_dense_windows_overlap_in_a_short_series(rows, stride):
    data = read_source(series(range(rows)), Layout(window=4), Trained(), dense=True).data
    assert (set(np.diff(data.starts)), arrangement_of(data).stride) == ({stride}, None)


def test_an_archive_is_matched_to_a_model_by_name(tmp_path):
    x, trained = np.arange(4.0).reshape(2, 1, 2), Trained(("u", "v"), ("y",))
    np.savez(file := tmp_path / "data.npz", x=x, y=x[..., :1], input_names=["V", "U"])
    for targeted in (True, False):
        assert read_source(file, Layout(), trained, targeted=targeted).data.x[0, 0, 0] == 1
    np.savez(file, x=x, y=x[..., :1], input_names=["v", "w"])
    with pytest.raises(dt.InputError, match=r"\['v', 'w'\].*\['u', 'v'\]"):
        read_source(file, Layout(), trained)
