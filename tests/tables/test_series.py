"""Tables with a row per step. Each value is its place in time, so the right order is plain."""

import re

import numpy as np
import pandas as pd
import pytest

import dro_transformer as dt
from dro_transformer.data import seen_by


def lines(*rows):
    return "\n".join(rows)


def steps(data):
    return [*data.x[..., 0].ravel(), data.y[-1, -1, 0]]


DAYS = [30, 28, 29, 31]


@pytest.mark.parametrize(
    "style",
    ["2024-01-{}", "{}/01/2024", "1/{}/2024", "{}.01.2024", "{} Jan 2024", "10:{}", "453{}"],
)
def test_a_series_is_ordered_by_its_time(read, style):
    rows = (f"{style.format(day)};{day},5" for day in DAYS)
    data = read(lines("Load report", "", "Date;load", *rows), window=2)
    assert (data.x.ravel().tolist(), data.y.ravel().tolist()) == ([28.5, 29.5], [30.5, 31.5])
    assert (data.labels, data.target_names, data.windows) == ((style.format(28),), ("load",), True)


def test_a_series_of_one_column_or_with_several_time_columns(read):
    assert read("value\n1,5\n2,5\n", window=1).y.ravel().tolist() == [2.5]
    assert read("Tag;Wert\n14.01.2024;2\n13.01.2024;1", window=1).y.ravel().tolist() == [2]
    quarters = "quarter,year,gdp,jobs\n1,2001,3,30\n3,2000,1,10\n4,2000,2,20"
    data = read(quarters, window=1, columns="gdp", targets="jobs")
    assert (data.x.ravel().tolist(), data.y.ravel().tolist()) == ([1, 2], [20, 30])


def test_nothing_in_a_series_is_passed_over_in_silence(read):
    with pytest.warns(dt.DROWarning, match=r"\['note'\].*left out"):
        assert read("t,a,note\n1,5,x\n2,6,y", window=1).input_names == ("a",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("date,a\n01/02/2024,1\n02/01/2024,2", "the day or the month first"),
        ("date,a\n2024-01-01,1\n2024-01-01,2", "row 3.*repeats"),
        ("date,a\n2024-01-01,1\nTotal,2", "row 3, column 'date': 'Total'"),
        ("a\n1", "has 1 steps"),
    ],
)
def test_a_faulty_series(read, content, message):
    with pytest.raises(dt.InputError, match=message):
        read(content, window=1)


SPELLINGS = {
    "D": [
        "date:%Y%m%d", "when:%Y%m%d", "date:%d.%m.%y", "date:%y-%m-%d", "x:%A, %B %d, %Y",
        "x:%d%b%Y", "date:%Y年%m月%d日", "date:%Y%j", "date:%m/%d/%Y", "day:%Y/%m/%d",
        "year;month;day:%Y;%m;%d", "day;month;year:%d;%b;%Y", "year;doy:%Y;%j",
        "week;Date;month:%V;%d %b %Y;%B", "YEAR;MO;DY:%Y;%m;%d", "year;month;date:%Y;%m;%d",
    ],
    "h": [
        "x:%a %b %d %H:%M:%S %Y", "x:%a, %d %b %Y %H:%M:%S +0100", "x:%d%b%Y:%H:%M:%S",
        "x:%m/%d/%y %I %p", "x:%d.%m.%Y %H.%M", "x:%Y%m%d%H", "x:%Y%m%d %H%M", "x:%Y%m%d%H%M%S",
        "Datum;Uhrzeit:%d.%m.%Y;%H:%M", "date;time:%Y%m%d;%H%M", "date;hour:%F;%H",
        "Time;Date:%I:%M %p;%D", "year;month;day;hour:%Y;%m;%d;%H", "hour;timestamp:%H;%s",
        "date;datetime:%F;%F %T", "x:%F %T.000 UTC", "x:%d/%m/%Y %H",
    ],
    "MS": ["x:%b %y", "x:%B %Y", "x:%m.%Y", "month:%Y.%m", "x:%Y%m", "x:%Ym%m", "Year;Month:%Y;%B"],
    "W": ["x:%G-W%V", "x:%GW%V", "year;week:%G;%V"],
}  # fmt: skip


@pytest.mark.parametrize(("step", "style"), [(s, t) for s in SPELLINGS for t in SPELLINGS[s]])
def test_any_spelling_of_the_time_orders_shuffled_rows_and_shows_a_gap(read, step, style):
    header, style = style.split(":", 1)
    times = pd.date_range("2019-12-31", periods=45, freq=step) - pd.Timedelta(
        days=7 * (step == "D")
    )
    rows = {n: f"{times[n].strftime(style)};{n}" for n in np.random.default_rng(0).permutation(45)}
    data = read(lines(f"{header};v", *rows.values()), window=1)
    assert (steps(data), data.input_names) == (list(range(45)), ("v",))
    with pytest.warns(dt.DROWarning, match="gaps"):
        read(lines(f"{header};v", *(rows[n] for n in range(45) if not 20 < n < 30)), window=1)


@pytest.mark.parametrize(
    "times",
    [
        "Nov-68 Dec-68 Jan-69 Feb-69",
        "3Q1999 4Q1999 1Q2000",
        "1999.5 1999.75 2000.0",
        "2031.8 2031.9 2032.0 2032.1",
        "2031-11-02_01:00_EDT 2031-11-02_01:00_EST 2031-11-02_02:00_EST",
    ],
)
def test_newest_first(read, times):
    rows = [f"{time.replace('_', ' ')},{n}" for n, time in enumerate(times.split())]
    assert steps(read(lines("date,v", *rows[::-1]), window=1)) == list(range(len(rows)))


def test_what_is_ambiguous_is_settled_by_its_option(read):
    dates = "date,a\n01/02/2024,1\n02/01/2024,2"
    assert [steps(read(dates, window=1, date_order=o)) for o in ("dmy", "mdy")] == [[2, 1], [1, 2]]
    for table in ("month,a\n11,1\n12,2\n1,3", "time,a\n23:00,1\n00:00,2\n01:00,3"):
        with pytest.raises(dt.InputError, match=r"starts again.*position_column=''"):
            read(table, window=1)
        assert steps(read(table, window=1, position_column="", columns="a")) == [1, 2, 3]
    rivals = "sent,paid,a\n2024-01-01,2024-02-02,2\n2024-01-02,2024-02-01,1"
    with pytest.raises(dt.InputError, match=r"'paid'.*'sent'.*position_column="):
        read(rivals, window=1)
    assert steps(read(rivals, window=1, position_column="paid", columns="a")) == [1, 2]


@pytest.mark.parametrize("name", ["t", "period"])
def test_a_column_named_like_a_time_that_is_out_of_order_is_ambiguous(read, name):
    table = f"{name},a\n14,1\n11,2\n18,3\n12,4"
    with pytest.raises(dt.InputError, match=f"position_column='{name}'"):
        read(table, window=1)
    assert steps(read(table, window=1, position_column="")) == [14, 11, 18, 12]
    assert steps(read(table.replace(name, "T"), window=1)) == [14, 11, 18, 12]
    assert steps(read(f"{name},a\n3,1\n2,2\n1,3", window=1)) == [3, 2, 1]


@pytest.mark.parametrize(
    "top",
    [
        "Station,Elm\n\nlevel,flow", "Source: the county, 2024\nlevel,flow", "#level,flow",
        "# made, by hand\n# level, flow\n#", "// level,flow", "Report,\nlevel,flow\n,\n# a note",
        '5" gauge\nlevel,flow',
    ],
)  # fmt: skip
def test_what_stands_around_a_header_is_passed_over(read, top):
    data = read(f"{top}\n1,5\n# 9,9\n2,6\n#end", window=1)
    assert (steps(data), data.input_names) == ([1, 2], ("level", "flow"))


@pytest.mark.parametrize("header", ["#,v", "%,v", "NA,EU", "0,1,2"])
def test_odd_names_are_still_names(read, header):
    rows = [",".join([value] * len(header.split(","))) for value in "57"]
    data = read(lines(header, *rows), window=1)
    assert (steps(data), data.input_names) == ([5, 7], tuple(header.split(",")))


def test_a_header_below_numbers_and_a_name_with_a_mark(read):
    assert steps(read("lat,lon\n52.5,13.4\n\ntime,v\n1,5\n2,7", window=1)) == [5, 7]
    assert steps(read("#cases,v\n5,0\n7,0", window=1, columns="#cases")) == [5, 7]


@pytest.mark.parametrize("units", ["(m),(s)", "cm,kg", "deg C,", ",-"])
def test_a_row_of_units_is_skipped_with_a_warning(read, units):
    with pytest.warns(dt.DROWarning, match="row 2"):
        assert read(f"a,b\n{units}\n1,2\n3,4", window=1).input_names == ("a", "b")


@pytest.mark.parametrize("first", ["2024-01-01,error", "1 Jan 2024,", "1,#N/A", "Jan 2024,?"])
def test_a_first_row_without_a_number_is_no_header(read, first):
    day = first.split(",")[0]
    rest = [
        f"{day.replace('2024', year)},5" if "2024" in day else f"{year},5"
        for year in ("2025", "2026")
    ]
    with pytest.raises(dt.InputError, match="row 2, column 'b'"):
        read(lines("time,b", first, *rest), window=1)


LONG = pd.DataFrame(
    [
        (shop, f"2024-01-{day + 1:02}", 100 * n + day)
        for day in range(9)
        for n, shop in enumerate(["s2", "s10"])
    ],
    columns=["unique_id", "ds", "y"],
)


def test_windows_do_not_cross_series(read):
    short = pd.DataFrame([("s3", "2024-01-01", 7)], columns=LONG.columns)
    with pytest.warns(dt.DROWarning, match="1 of the series, such as 's3'"):
        data = dt.read_dataset(
            pd.concat([short, LONG[::-1]]), window=3, sequence_column="unique_id"
        )
    assert data.y[..., 0].tolist() == [[3, 4, 5], [6, 7, 8], [103, 104, 105], [106, 107, 108]]
    assert (data.series, data.labels[3]) == (("s2", "s2", "s10", "s10"), "s10 2024-01-04")


@pytest.mark.parametrize(
    "table",
    [LONG, LONG.drop(columns="ds"), LONG.assign(ds=range(18)), LONG.assign(unique_id=[1, 2] * 9)],
)
def test_series_are_not_joined_unasked(table):
    with pytest.raises(dt.InputError, match=r"2 series.*sequence_column='unique_id'"):
        dt.read_dataset(table, window=2)


def test_the_stretches_of_a_series_are_known_whatever_it_is_stored_with():
    values = np.random.default_rng(0).uniform(-1, 1, (2, 120))
    table = pd.DataFrame({"id": np.repeat(["a", "b"], 120), "y": values.ravel()})
    data = dt.read_dataset(table, window=2, stride=1, sequence_column="id")
    alone = [seen_by(dt.cut_windows(series, 2)).stretches for series in values]
    assert len(alone[0]) == 118 - 31 + 1  # and one of the whole set
    assert len({*alone[0], *alone[1]} & set(seen_by(data).stretches)) == 2 * (118 - 31)


@pytest.mark.parametrize(
    ("cell", "missing"),
    [("-999", -999), ("-999.0", "-99,-999"), ("", ""), ("", -1), ("NaN", []), ("M", ["M", 7.5])],
)
def test_windows_that_touch_a_missing_value_are_left_out(read, cell, missing):
    table = lines("t,v", *(f"{n},{cell if n == 3 else n}" for n in range(9)))
    with pytest.warns(dt.DROWarning, match="4 of the 6 windows touch"):
        data = read(table, window=2, stride=1, missing=missing)
    assert (data.x[..., 0].tolist(), data.starts.tolist()) == ([[4, 5], [5, 6]], [4, 5])


READINGS = np.random.default_rng(0).uniform(0, 30, 50)


@pytest.mark.parametrize("missing", [None, ""])
@pytest.mark.parametrize("codes", [[-99.99], [9999], [-32768], [-999, 999.9]])
def test_a_usual_code_far_from_the_values_is_left_out_unasked(codes, missing):
    with pytest.warns(dt.DROWarning):
        data = dt.read_dataset(pd.Series([*codes, *READINGS], name="v"), window=1, missing=missing)
    assert steps(data) == list(READINGS)


@pytest.mark.parametrize("codes", [[1e20], [-9, -9], [99], [-200]])
def test_a_value_that_may_be_a_code_stops_until_it_is_settled(codes):
    values = pd.Series([*codes, *READINGS], name="v")
    with pytest.raises(dt.InputError, match=re.escape(f"give missing={codes[0]:g};")):
        dt.read_dataset(values, window=1)
    with pytest.warns(dt.DROWarning, match="left out"):
        assert steps(dt.read_dataset(values, window=1, missing=codes[0])) == list(READINGS)
    with pytest.warns(dt.DROWarning, match="read as data"):
        assert steps(dt.read_dataset(values, window=1, missing="")) == list(values)


@pytest.mark.parametrize(
    "values", [[0] * 30 + [0.2, 1, 3, 48.5], range(100), [0, 1] * 9, [0] * 8 + [*(READINGS + 500)]]
)
def test_ordinary_extremes_give_none(values):
    assert len(dt.read_dataset(pd.Series(values, name="v"), window=1)) == len(values) - 1
