"""A user's series at default settings: the answer, in their units, and what can be done with it."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import dro_transformer as dt

pytestmark = pytest.mark.filterwarnings("always::dro_transformer.DROWarning")

QUICK = "--effort 0.1"
PLANT = f"--data plant.csv --window 3 --targets level --known valve {QUICK}"


def write(path, **columns):
    days = np.datetime64("2024-01-01") + np.arange(len(next(iter(columns.values()))))
    rows = (",".join(map(str, row)) for row in zip(days, *columns.values(), strict=True))
    Path(path).write_text("\n".join([",".join(["date", *columns]), *rows]))


def plant(steps=160):
    """A level that follows its valve, with noise of deviation 0.1."""
    rng = np.random.default_rng(0)
    valve, level = rng.uniform(0, 10, steps).round(2), np.zeros(steps)
    for step in range(1, steps):
        level[step] = 0.5 * level[step - 1] + valve[step] + rng.normal(0, 0.1)
    return valve, level.round(3)


def rows_of(record):
    return {row["name"]: row for row in record["results"] + record["baselines"]}


@pytest.mark.parametrize("options", [QUICK, f"--layers 1 {QUICK}"])
def test_a_growing_series_is_forecast_as_growing(run, options):
    write("trend.csv", gdp=2000 + 40 * np.arange(80) + np.random.default_rng(0).normal(0, 5, 80))
    run(f"train --data trend.csv --window 3 {options}")
    forecast = np.ravel(run("predict model.npz --data trend.csv --json")["y"][-1])
    assert forecast == pytest.approx(2000 + 40 * np.arange(80, 83), abs=25)
    assert "clipped" not in run.err


def test_a_search_follows_a_trend_or_refuses_it(run):
    write("trend.csv", gdp=2000 + 40 * np.arange(80) + np.random.default_rng(0).normal(0, 5, 80))
    search = "--data trend.csv --window 3 --effort 0 --actions 10"
    run(f"train {search}")
    write("later.csv", gdp=[20_000, 20_040, 20_080])
    forecast = np.ravel(run("predict model.npz --data later.csv --json")["y"])
    assert forecast == pytest.approx([20_160] * 3, rel=0.1)  # sampled weights correct it poorly
    assert "--shift, --low, --high" in run(f"compare {search}", 2)
    assert "drifts" in run(f"train {search} --resolution 4 --overwrite", 2)
    run(f"compare {search} --low 0 --high 9000 --dry-run")


@pytest.mark.parametrize("option", ["--position-weight 0", "--resolution 4"])
def test_a_series_gets_no_linear_path_that_an_option_rules_out(run, option):
    run(f"train --data load.csv --window 3 {option} --dry-run")


def test_windows_that_are_vouched_for_get_their_bound(run):
    series = f"--data load.csv --window 2 {QUICK}"
    assert "block-bootstrap" in run(f"compare {series} --shift 2 --verbose")
    text = " ".join(run(f"compare {series} --shift 2 --verbose --assume-independent").split())
    assert "An MSE bound holds if" in text
    assert "block-bootstrap" not in text


def test_certify_splits_a_series_as_compare_did(run):
    rows = rows_of(run(f"compare --data load.csv --window 2 {QUICK} --shift 2 --out out --json"))
    for name in ("least squares", "last value"):
        file = f"out/baseline-{name.replace(' ', '-')}.npz"
        record = run(f"certify {file} --data load.csv --holdout 0.25 --json")
        assert record["measured_mse"] == pytest.approx(rows[name]["test_rmse"][0] ** 2)


def test_no_shift_of_the_stated_size_beats_a_row_s_worst_case(run):
    valve, level = plant()
    write("plant.csv", valve=valve[:120], level=level[:120])
    write("later.csv", valve=valve[120:], level=level[120:])
    text = run(f"compare {PLANT} --test later.csv --shift VALVE=0.5 --out out")
    record = json.loads(Path("out/results.json").read_text())
    rows = rows_of(record)
    assert {"Transformer", "robust Transformer", "last value", "robust linear"} <= rows.keys()
    assert (record["shift"], record["recommended"] in rows.values()) == ([0.5, 0, 0.5], True)
    assert "0.5 in valve" in text
    assert f"'{record['recommended']['name']}'" in text
    assert "estimate" in text
    assert "units of the box" not in text
    assert max(map(len, text.splitlines())) <= 100
    test = dt.read_dataset("later.csv", window=3, stride=1, targets="level", known="valve")
    noise = np.random.default_rng(1).choice([-0.5, 0.5], test.x[..., ::2].shape)
    gain = test.x[..., ::2] * 0.5 / np.sqrt(np.mean(test.x[..., ::2] ** 2))
    for name, row in rows.items():
        stem = f"model-radius-{row['radius']:g}" if "radius" in row else f"baseline-{name}"
        model = dt.Transformer.load(f"out/{stem.replace(' ', '-')}.npz")
        errors = []
        for move in (0.0, 0.5, -0.5, noise, gain):
            x = test.x.copy()
            x[..., ::2] += move  # the valve's past and its plan
            errors.append(np.sqrt(np.mean((model.predict(x) - test.y) ** 2)))
        assert errors[0] == pytest.approx(row["test_rmse"][0])
        assert max(*errors, row["worst_rmse_lower"][0]) <= row["worst_rmse_upper"][0] * (1 + 1e-9)
    last = np.sqrt(np.mean((test.x[:, -1:, 1:2] - test.y) ** 2))
    assert rows["last value"]["test_rmse"] == pytest.approx([last])
    line = "evaluate out/recommended.npz --data later.csv --stride 1 --shift valve=0.5 --out attack"
    (worst,) = run(f"{line} --json")["worst_cases"]
    assert worst["worst_rmse_upper"] == pytest.approx(record["recommended"]["worst_rmse_upper"])


def test_the_answer_depends_neither_on_the_units_nor_on_the_test_data(run):
    valve, level = plant()
    write("plant.csv", valve=valve, level=level)
    first = run(f"compare {PLANT} --json")
    write("plant.csv", valve=1000 * valve, level=level * 1.8 + 273.15)
    converted = run(f"compare {PLANT} --json")
    write("plant.csv", valve=valve, level=np.r_[level[:130], level[:129:-1]])
    spoiled = run(f"compare {PLANT} --json")
    assert first["recommended"]["test_rmse"][0] < 0.2
    assert converted["shift"] == pytest.approx(np.multiply(first["shift"], [1000, 1.8, 1000]))
    assert len({record["recommended"]["name"] for record in (first, converted, spoiled)}) == 1
    for name, row in rows_of(first).items():
        assert rows_of(spoiled)[name]["validation_rmse"] == row["validation_rmse"]
        for key in ("test_rmse", "worst_rmse_upper"):
            assert rows_of(converted)[name][key] == pytest.approx([1.8 * row[key][0]], rel=0.01)


@pytest.mark.parametrize("options", ["", "--no-causal"])
def test_white_noise_cannot_be_forecast_by_copying_the_inputs(run, options):
    write("noise.csv", e=np.random.default_rng(0).normal(size=400))
    line = f"train --data noise.csv --window 4 --horizon 1 --holdout 0.25 {QUICK} {options} --json"
    assert run(line)["test_rmse"][0] > 0.85  # copying three of four steps would give 0.5
    assert "warning" not in run.err


def test_forecasts_have_dates_and_intervals_and_read_the_planned_inputs(run):
    valve, level = plant()
    write("plant.csv", valve=valve[:157], level=level[:157])
    run(f"train {PLANT} --shift valve=0.05")
    write("plan.csv", valve=valve, level=[*level[:157], "", "", ""])
    assert "--holdout" in run("predict model.npz --data plan.csv --coverage 0.9", 2)
    run(f"train {PLANT} --shift valve=0.05 --holdout 0.25 --overwrite")
    printed = run("predict model.npz --data plan.csv --coverage 0.9")
    last = list(csv.DictReader(io.StringIO(printed)))[-3:]
    assert "2024-06-08" in last[-1].values()
    assert "measured, not proved" in run.err
    for row, truth in zip(last, level[-3:], strict=True):
        low, middle, high = (float(row[f"level{end}"]) for end in ("_low", "", "_high"))
        assert middle - 1 < low < middle < high < middle + 1
        assert middle == pytest.approx(truth, abs=0.5)


def test_the_transformer_is_recommended_for_a_nonlinear_plant(run):
    record = run("compare --task wiener --samples 100 --effort 0.3 --json")
    best, linear = record["recommended"], rows_of(record)["robust linear"]
    assert ("radius" in best, best["linear"]) == (True, False)
    assert best["worst_rmse_upper"] < linear["worst_rmse_lower"]
