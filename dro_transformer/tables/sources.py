"""From a path, an open file or a DataFrame to a `Table`."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from dro_transformer._support import (
    InputError,
    MissingExtraError,
    decode_text,
    require_memory,
    warn,
)
from dro_transformer.tables.numbers import ABSENT, is_number
from dro_transformer.tables.table import Layout, Table, plain, unguarded
from dro_transformer.tables.times import time_role

HEAD_ROWS = 200

Row = Sequence[str]

_COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|%|//|```)[#%\s]*")  # not a spreadsheet's #REF!
_DATE = re.compile(
    r"(?i)(\d+[-/.:]\d+([-/.:]\d+)?|\d{4}[- ]?[MQW]\d+|Q\d[- ]\d+|(\d+[- ])?(jan|feb|mar|apr|may"
    r"|jun|jul|aug|sep|oct|nov|dec)[a-z]*[- ]\d+(, \d+)?)([ T]\d+:[\d:.]+ ?[\w+:-]*)?"
)
_UNIT = re.compile(r"^[-\[(%°]|^\w{1,3}/\w{1,3}$")


class Header(NamedTuple):
    """A reading of a table's first rows. Without a header, `row` is the one above the data."""

    fit: tuple[int, ...]  # whether there are data, and how well the header suits them
    row: int
    names: tuple[str, ...]
    labelled: bool  # whether the first column holds text
    named: bool = True


def find_header(head: Sequence[Row], expected: set[str], spaced: bool = False) -> Header:
    """Return the row above the data that best names their columns."""
    rows = {index: cells for index, row in enumerate(head) if (cells := _trimmed(row))}
    comments = {index for index, cells in rows.items() if _COMMENT.match(cells[0])}
    values = {i: [_is_value(cell) for cell in cells] for i, cells in rows.items()}
    data = [i for i in rows if any(values[i])]
    data = [i for i in data if i not in comments] or data
    width = mode(len(rows[i]) for i in reversed(data)) if data else 0
    first = mode(values[i].index(True) for i in reversed(data)) if data else 0
    full = (i for i in data if len(rows[i]) == width and any(values[i][first : first + 1]))
    start = next(
        (i for i in full if all(values[i]) or not ABSENT.fullmatch(rows[i][first])), len(head)
    )
    names = dict(rows)
    for i in (i for i in comments if plain(rows[i][0]) not in expected):
        if (name := _COMMENT.sub("", rows[i][0], count=1)) or spaced or len(rows[i]) != width:
            names[i] = [name, *rows[i][1:]][not name :]  # else the mark is a column's name
    matches = {i: len(expected.intersection(map(plain, cells))) for i, cells in names.items()}
    # A header may follow other numbers, or be 0, 1, 2 as pandas writes it.
    timed = [i for i in rows if i < start + 20 and {"date", "time"} & {*map(time_role, rows[i])}]
    numbered = width > 2 and rows.get(start) == list(map(str, range(width)))
    most = [i for i in rows if matches[i] == max(matches.values()) > 0]
    last = max([start if numbered else start - 1, *timed[:1], *most[:1]])

    def merit(index: int) -> tuple[int, ...]:
        cells, comment = names[index], index in comments
        below = [i for i in rows if i > index and (i in data or i not in comments)]
        fits = 2 * sum(len(rows[i]) <= len(cells) <= len(head[i]) for i in below) > len(below)
        return (
            matches[index] > 0, fits, matches[index], not comment, not any(values[index]),
            any(map(time_role, cells)), not any(map(_UNIT.search, cells)),
            index - list(rows).index(index),  # below more blank rows
            ":" not in cells[0] and len(cells[0].split()) < 3,  # no title
            -index if fits and not comment else index,
        )  # fmt: skip

    merits = [(merit(index), index) for index in rows if index <= last and names[index]]
    best, row = max(merits, default=((0,) * 4, 0))
    if any(best[:4]):
        return Header((bool(data), *best[:3]), row, tuple(names[row]), first > 0)
    made_up = tuple(f"column {number + 1}" for number in range(width))
    return Header((bool(data), 0, 0, 0), start - 1, made_up, first > 0, named=False)


def below_header(source: str, layout: Layout, rows: Sequence[Row], header: Header) -> Table:
    """Return the rows of data. One that does not fit the header could shift a column."""
    import pandas as pd

    if not header.named:
        if layout.window is None or not header.names:
            raise InputError(
                "there is no header above rows of numbers. Give names and a row per token, or "
                "window= for a series. If a row holds a whole sequence, save x and y as an .npz."
            )
        warn(f"{source}: there is no header, so row {header.row + 2} is read as data.")
    header = header._replace(names=tuple(map(unguarded, header.names)))
    width, kept, blanks = len(header.names), dict[int, Row](), []
    for number, row in enumerate(rows[header.row + 1 :], start=header.row + 2):
        if not any(map(str.strip, row)):
            blanks += [number] * (max(len(row), 1) >= width and bool(kept))
        elif _COMMENT.match(row[0]) and _is_comment(row, header):
            continue
        elif not kept and not any(_is_value(cell) and cell.strip() != "-" for cell in row):
            warn(f"{source}: row {number} has no numbers, and is skipped as part of the header.")
        elif len(row) < width or (len(row) > width and len(_trimmed(row)) > width):
            raise InputError(
                f"row {number} ({row[0][:40]!r}, ...) has {len(row)} cells, but the header names "
                f"{width} columns. Fill or name them all, quote cells that hold the separator, or "
                "remove the row if it is not data."
            )
        else:
            kept[number] = row[:width]
    if not kept:
        raise InputError("there is a header but no rows below it. Give rows of numbers.")
    frame = pd.DataFrame(list(kept.values()), index=list(kept), dtype=object)
    inner = tuple(number for number in blanks if number < frame.index[-1])
    return Table(source, layout, header.names, frame, blanks=inner)


def _is_comment(row: Row, header: Header) -> bool:
    """Tell a comment from a row of data with a label like #1."""
    spaced = bool(re.match(r"\s*\W+(\s|$)", row[0])) and not header.labelled
    return spaced or len(row) != len(header.names) or not any(map(_is_value, row[1:]))


def _trimmed(row: Row) -> list[str]:
    """Return the cells up to the last that is not empty."""
    cells = [cell.strip() for cell in row]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(_DATE.fullmatch(cell.strip()) or ABSENT.fullmatch(cell.strip()))


MAX_TABLE_BYTES = 2**28

_SEPARATORS = "\t;|, "  # of two that fit equally well, the first is taken
_BYTES_PER_CELL = 64
_IN_WORKBOOKS = {"[Content_Types].xml", "content.xml"}
_PACKED = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7z": "xz", b"(\xb5/": "zstd", b"PK\3": "zip"}


def read_table(source: Any, name: str, layout: Layout, expected: set[str]) -> Table:
    """Read a table, whose kind shows in its content. Its header may have the `expected` names."""
    import pandas as pd
    from pandas.io.common import get_handle

    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(name, layout, pd.DataFrame(source))
    content = _within_limit(source)
    if content.startswith(b"PAR1"):
        with _engine("pyarrow"):
            return _from_frame(name, layout, pd.read_parquet(io.BytesIO(content)))
    method = next((_PACKED[start] for start in _PACKED if content.startswith(start)), None)
    with _engine("python-calamine"):
        members = zipfile.ZipFile(io.BytesIO(content)).infolist() if method == "zip" else []
        require_memory(sum(member.file_size for member in members), "unpacking it", "Split it.")
        if content.startswith(b"\xd0\xcf\x11") or _IN_WORKBOOKS & {m.filename for m in members}:
            return _from_workbook(name, layout, content, expected)
    if method:
        with _engine("zstandard"):
            packed = get_handle(io.BytesIO(content), "rb", compression=method, is_text=False)
            content = _within_limit(packed.handle)
    text, encoding = decode_text(content, "it")
    if encoding == "cp1252":
        warn(f"{name} is not UTF-8 and was read as Windows-1252. Check its names and labels.")
    return _from_text(name, layout, text.lstrip("\ufeff").encode(), expected)


@contextmanager
def _engine(package: str) -> Iterator[None]:
    """Report the failure of a library that unpacks a file. Each has errors of its own."""
    try:
        yield
    except ImportError:
        raise MissingExtraError(f"This kind of file needs: pip install {package}") from None
    except (InputError, Warning):
        raise
    except Exception as error:
        raise InputError(f"it is damaged or is no table ({error}). Save it again.") from None


def _within_limit(source: Any) -> bytes:
    try:
        content = (
            source.read_bytes() if isinstance(source, Path) else source.read(MAX_TABLE_BYTES + 1)
        )
    except (AttributeError, ValueError) as error:
        raise InputError(f"{error}. Give a path, a DataFrame, or a file opened as 'rb'.") from None
    require_memory(len(content), "its start alone", "Use an .npz file.", limit=MAX_TABLE_BYTES)
    return content.encode() if isinstance(content, str) else bytes(content)


def _from_frame(name: str, layout: Layout, frame: Any) -> Table:
    """Keep floats as they are. An index counts as columns, unless it only numbers the rows."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    if frame.empty:
        raise InputError("it is empty. Give at least one sample.")
    names = tuple(" ".join(map(str, n if isinstance(n, tuple) else [n])).strip() for n in frame)
    frame = frame.set_axis(range(len(names)), axis=1).reset_index(drop=True)
    for column, cells in frame.items():
        cells = cells.dt.total_seconds() if cells.dtype.kind == "m" else cells
        cells = cells.dt.start_time if cells.dtype.name.startswith("period") else cells
        if cells.dtype.kind == "f":
            frame[column] = cells.astype(float)
        else:
            frame[column] = cells.astype(str).astype(object).where(cells.notna(), "")
    return Table(name, layout, names, frame)


def _from_workbook(name: str, layout: Layout, content: bytes, expected: set[str]) -> Table:
    import pandas as pd

    as_text = {"header": None, "dtype": str, "keep_default_na": False}
    frames = pd.read_excel(io.BytesIO(content), sheet_name=None, engine="calamine", **as_text)
    sheets = {title: cells.fillna("#N/A").to_numpy().tolist() for title, cells in frames.items()}
    found = {title: find_header(rows[:HEAD_ROWS], expected) for title, rows in sheets.items()}
    titles = [title for title in sheets if found[title].fit[0]] or list(sheets)[:1]
    if (title := layout.sheet or titles[0]) not in sheets or (titles[1:] and not layout.sheet):
        raise InputError(f"it has the sheets {list(sheets)}. Choose one with sheet=.")
    return below_header(name, layout, sheets[title], found[title])


def _from_text(name: str, layout: Layout, content: bytes, expected: set[str]) -> Table:
    heads: dict[str, list[Row]] = {mark: [] for mark in _SEPARATORS}
    for mark, head in heads.items():
        with suppress(csv.Error):
            head.extend(_rows(content, mark, HEAD_ROWS, 0))
    found = {mark: find_header(head, expected, mark == " ") for mark, head in heads.items()}
    mark = max(found, key=lambda m: (found[m].fit, m != layout.decimal, len(found[m].names) > 1))
    header, rows = found[mark], list[Row]()
    cells = max(content.count(b"\n"), content.count(b"\r")) * (len(header.names) + 1)
    require_memory(cells * _BYTES_PER_CELL, "reading it", "Use an .npz file.", limit=2**32)
    try:
        rows.extend(_rows(content, mark, header.row + 1, None))
    except csv.Error as error:
        raise InputError(f"row {len(rows) + 1} cannot be read ({error}). Check quotes.") from None
    return replace(below_header(name, layout, rows, header), separator=mark)


def _rows(content: bytes, mark: str, lenient: int, strict: int | None) -> Iterator[Row]:
    """Yield so many rows in which quotes may stray, as in a title, and then so many strictly."""
    stream = io.BytesIO(content.replace(b"\t", b" ") if mark == " " else content)
    lines = io.TextIOWrapper(stream, "utf-8", newline="")
    for count, is_strict in ((lenient, False), (strict, True)):
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=is_strict)
        yield from map(tuple, islice(reader, count))
