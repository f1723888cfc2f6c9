import io
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import dro_transformer as dt
from dro_transformer.data import split
from dro_transformer.tables import sources

FRAME = pd.DataFrame({"date": pd.date_range("2024-01-30", periods=4), "v": [1.234, 0.1, -5, 1e-30]})
NEWEST_FIRST = FRAME[::-1]


def check(source, **options):
    data = dt.read_dataset(source, window=2, **options)
    assert (data.x.ravel().tolist(), data.y.ravel().tolist()) == ([1.234, 0.1], [-5, 1e-30])
    assert data.input_names == ("v",)


@pytest.mark.parametrize(
    "frame",
    [
        NEWEST_FIRST,
        NEWEST_FIRST.convert_dtypes(),
        NEWEST_FIRST.astype(object),
        NEWEST_FIRST.set_index("date").tz_localize("CET").v,
        NEWEST_FIRST.set_index("date").rename_axis(None).to_period("D"),
        NEWEST_FIRST.assign(date=NEWEST_FIRST.date - FRAME.date[0]),
        NEWEST_FIRST.assign(date=[20240202.0, 20240201.0, 20240131.0, 20240130.0]),
    ],
)
def test_a_frame_is_read_and_left_as_it_was(frame):
    before = frame.copy()
    check(frame)
    assert frame.equals(before)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "csv.bz2", "csv.xz", "zip", "xlsx", "parquet"])
def test_files_by_their_path_or_open(tmp_path, suffix):
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
    write = {"xlsx": "to_excel", "parquet": "to_parquet"}.get(suffix, "to_csv")
    getattr(NEWEST_FIRST, write)(file := tmp_path / f"table.{suffix}", index=False)
    check(file)
    check(io.BytesIO(file.read_bytes()))
    if suffix != "csv":
        with pytest.raises(dt.InputError, match="damaged"):
            check(io.BytesIO(file.read_bytes()[:-20]))


def test_a_workbook_with_a_title_and_several_sheets(tmp_path):
    def write(*sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
            pd.DataFrame({"About": ["Invented."]}).to_excel(book, sheet_name="Notes", index=False)
            for name, frame in zip("ab", sheets, strict=False):
                frame.to_excel(book, sheet_name=name, index=False, startrow=2)
                book.sheets[name].write(0, 0, "A title")
        return tmp_path / "book.xlsx"

    check(write(FRAME))
    file = write(FRAME.assign(v=[1, None, 3, 4]), FRAME)
    check(file, sheet="b")
    with pytest.raises(dt.InputError, match="sheet="):
        check(file)
    with pytest.raises(dt.InputError, match="row 5, column 'v': the cell is empty"):
        check(file, sheet="a")


def test_a_missing_engine_gives_its_install_command(monkeypatch):
    for module in ("pyarrow", "pyarrow.parquet", "fastparquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        check(io.BytesIO(b"PAR1\x15 and so on"))


def test_the_limit_holds_for_the_unpacked_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_TABLE_BYTES", 1000)
    pd.Series(np.zeros(1000)).to_csv(tmp_path / "table.csv.gz", index=False)
    with pytest.raises(dt.InputError, match="above the limit"):
        check(tmp_path / "table.csv.gz")


def test_an_archive_of_overlapping_windows_is_known_without_being_marked(tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "data.npz"
    data = dt.cut_windows(rng.normal(size=40), 4, stride=1)
    np.savez(file, x=data.x, y=data.y)
    with pytest.warns(dt.DROWarning, match="overlap"):
        kept, aside = split(dt.read_dataset(file), 0.25, rng)
    assert not np.isin(kept.y, aside.y).any()
    for bits in (rng.integers(2, size=(40, 2, 1)), np.zeros((40, 2, 1))):
        np.savez(file, x=bits, y=bits)
        assert not dt.read_dataset(file).windows


@pytest.mark.parametrize("style", ["[h]:mm:ss", "h:mm"])
def test_elapsed_times_in_a_workbook_pass_24_hours(tmp_path, style):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        sheet, clock = book.book.add_worksheet(), book.book.add_format({"num_format": style})
        sheet.write_row(0, 0, ["time", "v"])
        for row, step in enumerate(range(20, -1, -1), start=1):
            sheet.write(row, 0, step / 4, clock)
            sheet.write(row, 1, step**2)
    data = dt.read_dataset(tmp_path / "book.xlsx", window=1)
    assert data.x.ravel().tolist() == [step**2 for step in range(20)]
    assert data.labels[-1] == "114:00:00"


def test_a_stored_number_keeps_its_value_beside_text_with_a_decimal_comma():
    data = dt.read_dataset(pd.Series([1.125, "2,5", 3.375], name="v"), window=1)
    assert data.y.ravel().tolist() == [2.5, 3.375]


@pytest.mark.parametrize("line", ["remark {}", "# remark {}", "setting {},on", "gain,{}"])
def test_a_header_far_down_is_found(read, line):
    rows = [*map(line.format, range(440)), "date,a,b"]
    rows += [
        f"{day:%F},{n % 7},{n % 5}" for n, day in enumerate(pd.date_range("2024", periods=500))
    ]
    data = read("\n".join(rows), window=1)
    assert (data.input_names, len(data)) == (("a", "b"), 499)


def test_a_terminal_code_in_a_name_is_written_out(read):
    table = 'a\x1b[2J,"wrapped\nname"\n' + "".join(f"{n % 7},{n % 5}\n" for n in range(200))
    names = read(table, window=1).input_names
    assert names == ("a\\x1b[2J", "wrapped name")
    assert read(table, window=1, columns=names).input_names == names


def test_reading_takes_at_most_eight_times_the_size_of_the_file(tmp_path):
    cells = np.random.default_rng(0).integers(1000, 9000, (40_000, 4))  # of five bytes each
    pd.DataFrame(cells, columns=[*"abcd"]).to_csv(file := tmp_path / "a.csv", index=False)
    check(io.StringIO(FRAME.to_csv(index=False)))  # which loads the libraries
    tracemalloc.start()
    dt.read_dataset(file, window=4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * file.stat().st_size


def test_windows_past_the_limit_are_refused_before_they_are_cut():
    with pytest.raises(dt.InputError, match=r"199,001 windows.*stride"):
        dt.cut_windows(np.zeros(200_000), 500, stride=1)
