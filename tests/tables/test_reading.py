import csv
import io
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dro_transformer as dt
from dro_transformer.tables.sources import MAX_TABLE_BYTES

CLEAN = """\
sequence,position,x1,x2,y1
é,1,0.5,1200.25,-1
é,2,-1.5,3,0.125
s2,1,2,4,1e-3
s2,2,3,5,7
s10,1,6,8,9
s10,2,7,9,10
"""
HEADER, *ROWS = CLEAN.splitlines()
X = [[[2, 4], [3, 5]], [[6, 8], [7, 9]], [[0.5, 1200.25], [-1.5, 3]]]
Y = [[[1e-3], [7]], [[9], [10]], [[-1], [0.125]]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(*rows):
    return "\n".join(rows)


def quoted(text):
    stream = io.StringIO()
    csv.writer(stream, quoting=csv.QUOTE_ALL).writerows(r.split(";") for r in text.splitlines())
    return stream.getvalue()


SAME = {
    "clean": CLEAN,
    **{f"separator {mark!r}": CLEAN.replace(",", mark) for mark in ("\t", ";", "|", "  ", ", ")},
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
    "big-endian": CLEAN.encode("utf-16-be"),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": quoted(EUROPEAN),
    "thousands points": EUROPEAN.replace("1200", "1.200"),
    "thousands spaces": EUROPEAN.replace("1200", "1\u00a0200"),
    "thousands commas": CLEAN.replace("1200.25", '"1,200.25"'),
    "minus sign": CLEAN.replace("-1.5", "−1.5"),
    "header case and spaces": lines(" Sequence , POSITION,X1,X 2,Y1 ", *ROWS),
    "blank rows": lines("", HEADER, "", *ROWS[:3], "   ", ",,,,", *ROWS[3:], ",,", ""),
    "title": lines('"Sequence" data; 2024, final', "Rows,6", "", HEADER, *ROWS),
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "shuffled rows": lines(HEADER, *(ROWS[i] for i in (5, 0, 3, 1, 4, 2))),
    "reversed columns": lines(*(",".join(r.split(",")[::-1]) for r in (HEADER, *ROWS))),
    "extra columns": lines(f",{HEADER},weight,note", *(f'0,{r},{len(r)},"a,\nb"' for r in ROWS)),
    "trailing separators": lines(HEADER, *(f"{row}," for row in ROWS)),
    "decomposed accent": CLEAN.replace("é", "e\u0301", 1),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, content):
    data = read(content)
    assert (data.x.tolist(), data.y.tolist(), data.labels) == (X, Y, ("s2", "s10", "é"))
    assert_array_equal(data.weights, np.full(3, 1 / 3))


@pytest.mark.parametrize("name", ["ÄÖÜ", "x", "€¥£§"])
def test_a_short_file_in_utf8_is_not_taken_for_another_encoding(read, name):
    for end in ("", "\n"):
        data = read(f"{name}\n−1\n−2{end}", window=1)
        assert (data.input_names, data.y.item()) == ((name,), -2)


def test_a_legacy_encoding_is_read_with_a_warning(read):
    with pytest.warns(dt.DROWarning, match="Windows-1252"):
        assert read(CLEAN.encode("cp1252")).labels[2] == "é"


FAULTS = {
    "row 3, column 'x2': the cell is empty": CLEAN.replace(",3,0.125", ",,0.125"),
    "row 5, column 'y1': 'n/a' is not": CLEAN.replace("5,7", "5,n/a"),
    "row 5, column 'y1': 'nan' is not": CLEAN.replace("5,7", "5,nan"),
    "row 5, column 'y1': '1e999' is not": CLEAN.replace("5,7", "5,1e999"),
    "row 5, column 'y1': '1_0' is not": CLEAN.replace("5,7", "5,1_0"),
    "row 7, column 'y1': 'x' is not": "Title\n\n" + CLEAN.replace("5,7", "5,x"),
    "row 5, column 'position': .* repeats that of row 4": CLEAN.replace("s2,2", "s2,1"),
    "row 6, column 'sequence': sequence 's10' has 1 rows": lines(HEADER, *ROWS[:-1]),
    "row 4, column 'sequence': the cell is empty": CLEAN.replace("s2,1", ",1"),
    "row 2 .* has 6 cells, but the header names 5": CLEAN.replace("0.5", "0,5"),
    "row 5 .* has 4 cells": CLEAN.replace("5,7", "5"),
    "row 3, column 'x1': .* the decimal mark ','": EUROPEAN.replace("-1,5", "-1.5"),
    "no column 'sequence'.*window=": CLEAN.replace("sequence", "id"),
    "no columns y1.*targets=": CLEAN.replace("y1", "target"),
    "skip or repeat": CLEAN.replace("x2", "x3"),
    "2 columns named 'x1'": CLEAN.replace("x2", "X1"),
    "row 2 cannot be read.*quotes": lines(
        f"{HEADER},note", *(f'{r},"' for r in ROWS[:1]), *ROWS[1:]
    ),
    "no rows below": HEADER,
    "no header": "",
    "no header above": "1,2\n3,4",
    "damaged or is no table": b"PK\x03\x04 and so on",
    "encoding is unknown": b"\xff\xfes\x00e",
}


@pytest.mark.parametrize(("message", "content"), FAULTS.items(), ids=FAULTS)
def test_a_fault_is_reported_with_its_place(read, message, content):
    with pytest.raises(dt.InputError, match=f"table.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        ('sequence,position,x1,y1\na,1,"1,234",5', 1234, 1.234),
        ("sequence;position;x1;y1\na;1;1.234;5\nb;1;850;6", 1.234, 1234),
    ],
)
def test_an_ambiguous_number_is_never_guessed(read, content, point, comma):
    with pytest.raises(dt.InputError, match=r"row 2, column 'x1'.*decimal="):
        read(content)
    assert [read(content, decimal=mark).x[0, 0, 0] for mark in ".,"] == [point, comma]


def test_options_name_other_columns(read):
    table = 'id,day,rain,"heat, C",yield\nA,2024-03-02,1,2,3\nA,2024-03-01,4,5,6'
    keys = {"sequence_column": "ID", "targets": "yield,rain", "columns": ["heat, C"]}
    data = read(table, position_column="day", **keys)
    assert (data.x.tolist(), data.y.tolist()) == ([[[5], [2]]], [[[6, 4], [3, 1]]])
    assert (data.input_names, data.target_names) == (("heat, C",), ("yield", "rain"))
    assert read(table, position_column="", **keys).x.tolist() == [[[2], [5]]]


def test_a_label_like_a_comment_is_data(read):
    assert read(CLEAN.replace("é", "# 1").replace("s2", "%a")).labels == ("# 1", "%a", "s10")


def test_sequences_that_touch_a_missing_value_are_left_out(read):
    with pytest.warns(dt.DROWarning, match="2 of the 3 sequences"):
        assert read(CLEAN.replace("5,7", "5,"), missing=1200.25).labels == ("s10",)


def test_sample_weights(read):
    table = "sequence,position,x,y,sample_weight\na,1,0,0,3\na,2,0,0,3\nb,1,0,0,1\nb,2,0,0,1"
    assert read(table).weights.tolist() == [0.75, 0.25]
    with pytest.raises(dt.InputError, match="row 5, column 'sample_weight'"):
        read(table[:-1] + "2")


def test_archives(tmp_path):
    file = tmp_path / "data.NPZ"

    def read_back(**arrays):
        with open(file, "wb") as stream:
            np.savez(stream, **arrays)
        return dt.read_dataset(file)

    assert read_back(x=np.float32(X), y=Y, weights=[2, 1, 1]).weights.tolist() == [0.5, 0.25, 0.25]
    with pytest.raises(dt.InputError, match="window= is for tables"):
        dt.read_dataset(file, window=2)
    with pytest.raises(dt.InputError, match="no array 'y'"):
        read_back(x=X)
    with pytest.raises(dt.InputError, match=r"data\.NPZ: x has shape \(3, 2\)"):
        read_back(x=np.ones((3, 2)), y=Y)
    with pytest.raises(dt.InputError, match="plain arrays"):
        read_back(x=np.array([{}], dtype=object), y=Y)


def test_files_past_the_limits_are_refused_unread(tmp_path):
    with open(tmp_path / "big.csv", "wb") as stream:
        stream.truncate(MAX_TABLE_BYTES + 1)
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive, archive.open("x.npy", "w") as x:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 4, 2)}
        np.lib.format.write_array_header_1_0(x, header)
    for name in ("big.csv", "big.npz"):
        with pytest.raises(dt.InputError, match="above the limit"):
            dt.read_dataset(tmp_path / name)
