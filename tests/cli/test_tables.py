"""A table of several series, with codes for missing values, through the commands."""

import csv
import io
from pathlib import Path

import pytest

import dro_transformer as dt

pytestmark = pytest.mark.filterwarnings("always::dro_transformer.DROWarning")

TRAIN = "train --effort 0 --actions 2 --layers 1 --holdout 0.25"


def write_shops(path, days):
    """Each value is its day, plus 100 in the second shop. One is missing."""
    rows = [
        f"{shop},2024-01-{day:02},{-999 if (shop, day) == ('elm', 3) else base + day}"
        for day in days
        for shop, base in (("oak", 100), ("elm", 0))
    ]
    Path(path).write_text("\n".join(["unique_id,ds,y", *rows]))


def test_a_long_table_is_described_split_by_series_and_read_alike_later(run):
    write_shops("shops.csv", range(1, 19))
    assert "--sequence-column" in run(f"{TRAIN} --data shops.csv --window 2", 2)
    run(f"{TRAIN} --data shops.csv --window 2 --sequence-column unique_id --missing -999")
    assert "2 of the 16 windows touch a missing value" in " ".join(run.err.split())
    assert (
        "Read shops.csv as 14 windows: time 'ds' from 2024-01-01 to 2024-01-18; 2 series by "
        "'unique_id'; inputs 'y'; targets 'y'.\n"
    ) in run.err
    holdout = dt.read_dataset("model.holdout.npz")
    assert holdout.y.ravel().tolist() == [15, 16, 17, 18, 115, 116, 117, 118]
    write_shops("later.csv", range(1, 5))
    header, *rows = csv.reader(io.StringIO(run("predict model.npz --data later.csv")))
    assert header == ["unique_id", "window_start", "step", "ds", "y"]
    assert [row[:2] for row in rows[::2]] == [
        ["oak", "2024-01-01"], ["oak", "2024-01-03"], ["elm", "2024-01-01"],
    ]  # fmt: skip


def test_an_archive_keeps_the_series_and_how_their_table_was_read(run):
    write_shops("shops.csv", range(4, 22))
    data = dt.read_dataset("shops.csv", window=2, stride=1, sequence_column="unique_id")
    dt.write_dataset("shops.npz", data)
    assert run(f"{TRAIN} --data shops.npz --json")["problem"]["samples"] == 2 * (15 - 4 - 1)
    assert dt.read_dataset("model.holdout.npz").series == ("elm",) * 4 + ("oak",) * 4
    assert len(run("predict model.npz --data shops.csv --json")["y"]) == 2 * 17
    assert (
        run("predict model.npz --data shops.npz").splitlines()[1].startswith('"elm","2024-01-04"')
    )
