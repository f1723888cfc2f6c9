"""Columns that are no measurements are known by what they hold."""

import numpy as np
import pandas as pd
import pytest

import dro_transformer as dt

RNG = np.random.default_rng(0)
LOG = pd.DataFrame(RNG.uniform(1, 9, (24, 2)).round(2), columns=["u", "y"])
DAYS = pd.date_range("2024-01-01", periods=24)
STEP = np.arange(24)


def table(**first):
    return pd.concat([pd.DataFrame(first), LOG], axis=1)


def values(data):
    return [*data.x[:, 0].tolist(), data.y[-1, 0].tolist()]


@pytest.mark.parametrize(
    "extra",
    [
        {"No": STEP + 1},
        {"Unnamed: 0": RNG.permutation(24)},
        {"elapsed": 0.25 * STEP},
        {"lot": 7 + STEP // 8},
        {"latitude": np.full(24, 52.5)},
        {"sample_weight": RNG.random(24)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_is_no_measurement_is_left_out_unless_it_is_named(extra):
    frame = table(date=DAYS, **extra)
    with pytest.warns(dt.DROWarning, match=f"{next(iter(extra))}.*left out"):
        assert values(dt.read_dataset(frame, window=1)) == LOG.to_numpy().tolist()
    assert dt.read_dataset(frame, window=1, columns=list(extra)).input_names == tuple(extra)


@pytest.mark.parametrize(
    "column",
    [STEP // 12, np.repeat([20, 60, 40], 8), STEP % 2, 2000 + 40 * STEP + RNG.normal(0, 5, 24)],
    ids=["switch", "setpoints", "square wave", "trend"],
)
def test_inputs_that_look_orderly_are_kept(column):
    data = dt.read_dataset(table(date=DAYS, valve=column), window=1)
    assert data.input_names == ("valve", "u", "y")


@pytest.mark.parametrize(
    "first",
    [
        {"run": STEP // 8},
        {"trial": np.repeat([12, 3, 7], 8)},
        {"city": np.repeat(["Elm", "Oak", "Ash"], 8)},
        {"city": ["Elm", "Oak", "Ash"] * 8},
        {"rig": [12, 3, 7] * 8, "k": STEP // 3},
        {"rig": [12, 3, 7] * 8, "date": DAYS[STEP // 3]},
    ],
)
def test_stacked_series_stop_until_their_column_is_named(first):
    frame, key, options = table(**first), next(iter(first)), {"columns": "u,y", "window": 1}
    with pytest.raises(dt.InputError, match=f"3 series.*sequence_column='{key}'"):
        dt.read_dataset(frame, **options)
    data = dt.read_dataset(frame, sequence_column=key, **options)
    later = frame.groupby(key).y.shift(-1).dropna()
    assert sorted(zip(data.x[:, 0, 1], data.y[:, 0, 1], strict=True)) == sorted(
        zip(frame.y[later.index], later, strict=True)
    )


@pytest.mark.parametrize("rows", [STEP[::-1], RNG.permutation(24)])
def test_a_counter_out_of_order_stops_until_it_is_settled(rows):
    frame, options = table(frame=STEP).iloc[rows], {"columns": "u,y", "window": 1}
    with pytest.raises(dt.InputError, match="position_column='frame'"):
        dt.read_dataset(frame, window=1)
    for column, order in (("frame", STEP), ("", rows)):
        data = dt.read_dataset(frame, position_column=column, **options)
        assert values(data) == LOG.to_numpy()[order].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        "$12.50;-$3.00;$1,200.00",
        "$12.50;($3.00);$1,200.00",
        "12,50 €;-3,00 €;1.200,00 €",
        "12.5;3-;1200",
        "12.5%;-3%;1200 %",
    ],
)
def test_money_and_percentages_are_numbers(read, cells):
    rows = (f"{day}\t{cell}" for day, cell in enumerate(cells.split(";")))
    assert values(read("\n".join(["day\tprice", *rows]), window=1)) == [[12.5], [-3], [1200]]


@pytest.mark.parametrize("cells", ["$1\n€2\n$3", "35%\n0.4\n37%"])
def test_a_column_of_two_units_is_refused(read, cells):
    with pytest.raises(dt.InputError, match=r"row 3.*another unit"):
        read(f"price\n{cells}", window=1)


def test_a_counter_that_is_shuffled_within_each_run_stops():
    frame = table(run=STEP // 12, k=STEP % 12).iloc[RNG.permutation(24)]
    with pytest.raises(dt.InputError, match="position_column='k'"):
        dt.read_dataset(frame, window=1, sequence_column="run")
