"""From a path, an open file or a DataFrame to a `Table`: unpacking, the separator, the header."""

import csv
import datetime
import importlib
import io
import re
import zipfile
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from itertools import count, islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import InputError, LimitError, MissingExtraError, decode_text, warn
from dro_transformer.data import name_key
from dro_transformer.tables.table import ABSENT, STORED, Layout, Table, is_number, unguarded
from dro_transformer.tables.times import clock_text, time_role

MAX_TABLE_BYTES = 2**28
_MAX_CELLS = 2**26  # of which each row counts three more, for its number, place and time
_HEAD_ROWS, _HEAD_BYTES = 2000, 2**18  # that are searched for the start of the data
_NEAR = 200  # rows from there, that are searched for the header
_BATCH_CELLS = 2**13

Row = Sequence[str]

# How each kind of file starts. The packed kinds are named for the modules that open them.
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh\d1AY)|(?P<lzma>\xfd7zXZ)|(?P<zstandard>\(\xb5/\xfd)"
    rb"|(?P<zip>PK\x03\x04)|(?P<workbook>\xd0\xcf\x11)|(?P<parquet>PAR1\x15)|(?P<text>)"
)
_SEPARATORS = "\t;|, "  # of two that fit equally well, the first is taken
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
    filled: int  # the cells that a row must have: the names after them may have none
    labelled: bool  # whether the first column holds text
    named: bool = True


def read_table(source: Any, name: str, layout: Layout, expected: set[str]) -> Table:
    """Read a table, whose kind shows in its content. Its header may have the `expected` names."""
    import pandas as pd

    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(name, layout, pd.DataFrame(source))
    with _library_errors():
        kind, content = _unpacked(_read_bytes(source))
        if kind == "parquet":
            shape = importlib.import_module("pyarrow.parquet").read_metadata(io.BytesIO(content))
            _require_size(0, shape.num_rows, shape.num_columns)
            return _from_frame(name, layout, pd.read_parquet(io.BytesIO(content)))
        if kind == "workbook":
            return _from_workbook(name, layout, content, expected)
    text, encoding = decode_text(content, "it")
    if encoding == "cp1252" and not content.isascii():
        warn(f"{name} is not UTF-8 and was read as Windows-1252. Check its names and labels.")
    content = text.lstrip("\ufeff").replace("\0", " ").encode()
    del text
    return _from_text(name, layout, content, expected)


@contextmanager
def _library_errors() -> Iterator[None]:
    """Report the failure of a library that unpacks a file. Each has errors of its own."""
    try:
        yield
    except ImportError as error:
        package = (error.name or "pyarrow").partition(".")[0]
        raise MissingExtraError(f"This kind of file needs: pip install {package}") from None
    except (InputError, Warning):
        raise
    except Exception as error:
        raise InputError(f"it is damaged or is no table ({error}). Save it again.") from None


def _read_bytes(source: Any) -> bytes:
    """Return the bytes of a path or an open file, reading no further than the limit."""
    if isinstance(source, Path):
        return source.read_bytes()
    content = bytearray()
    try:
        while part := source.read(2**20):
            content += part.encode() if isinstance(part, str) else part
            _require_size(len(content))
    except (AttributeError, UnicodeError) as error:
        raise InputError(f"{error}. Give a path, a DataFrame, or a file opened as 'rb'.") from None
    return bytes(content)


def _require_size(size: int, rows: int = 0, columns: int = 0) -> None:
    """Refuse a table of too many bytes or cells."""
    if size > MAX_TABLE_BYTES or rows * (columns + 3) > _MAX_CELLS:
        raise LimitError(
            f"it is above the limit of {MAX_TABLE_BYTES >> 20} MiB unpacked, or of "
            f"{_MAX_CELLS // (columns + 3):,} rows of its width. Split it, or use an .npz file."
        )


def _unpacked(content: bytes) -> tuple[str, bytes]:
    """Return the kind of a file ("text", "workbook" or "parquet"), and its bytes once unpacked."""
    kind = (start := _SIGNATURES.match(content)) and start.lastgroup
    if kind in ("text", "workbook", "parquet"):
        return str(kind), content
    if kind != "zip":
        return "text", _read_bytes(importlib.import_module(str(kind)).open(io.BytesIO(content)))
    archive = zipfile.ZipFile(io.BytesIO(content))
    _require_size(sum(member.file_size for member in archive.infolist()))
    # Folders are no files, and hidden files are what macOS adds.
    files = [path for path in archive.namelist() if not re.search(r"(^|/)(\.[^/]*)?$", path)]
    if {"[Content_Types].xml", "content.xml"} & {*files}:
        return "workbook", content
    if len(files) != 1:
        raise InputError(f"it holds the files {files[:12]}. Unpack it, and give one of them.")
    return "text", archive.read(files[0])


def _from_frame(name: str, layout: Layout, frame: Any) -> Table:
    """Make a table of a DataFrame. An index counts as columns, unless it only numbers the rows."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    if frame.empty:
        raise InputError("it is empty. Give at least one sample.")
    names = tuple(" ".join(map(str, n if isinstance(n, tuple) else [n])).strip() for n in frame)
    columns: list[Any] = []
    for _, cells in frame.items():
        cells = cells.dt.total_seconds() if cells.dtype.kind == "m" else cells
        cells = cells.dt.start_time if cells.dtype.name.startswith("period") else cells
        if cells.dtype.kind == "f":
            columns.append(cells.astype(float).to_numpy())
        else:
            own = cells.astype(str if cells.dtype.kind == "M" else object).where(cells.notna(), "")
            columns.append(_packed(map(_cell_text, own)))
    return Table(name, layout, names, columns, np.arange(len(frame)))


def _cell_text(cell: object) -> str:
    """Write a cell of a workbook or a DataFrame as text."""
    if isinstance(cell, datetime.timedelta):
        return clock_text(cell.total_seconds())
    if isinstance(cell, float | np.floating | Decimal):
        return STORED + repr(float(cell)).removesuffix(".0")
    return str(cell).replace("\0", " ")


def _packed(cells: Iterable[str]) -> bytes:
    """Return cells as a `Table` stores them."""
    return ("\0".join(cells) + "\0").encode(errors="replace")


def _from_workbook(name: str, layout: Layout, content: bytes, expected: set[str]) -> Table:
    """Make a table of the sheet that the layout names, or else of the only one with numbers."""
    import pandas as pd

    def rows(title: str) -> Iterator[Row]:
        return (list(map(_cell_text, row)) for row in sheets[title].to_numpy())

    as_stored = {"header": None, "dtype": object, "na_filter": False}
    sheets = pd.read_excel(io.BytesIO(content), sheet_name=None, engine="calamine", **as_stored)
    found = {title: _find_header([*islice(rows(title), _HEAD_ROWS)], expected) for title in sheets}
    titles = [title for title in sheets if found[title].fit[0]] or list(sheets)[:1]
    if (title := layout.sheet or titles[0]) not in sheets or (titles[1:] and not layout.sheet):
        raise InputError(f"it has the sheets {list(sheets)}. Choose one with sheet=.")
    for column, cells in sheets[title].items():
        # In a column of clock times, those from 24:00 on come as dates in the year 1900.
        if any(isinstance(cell, datetime.time) for cell in cells):
            late = [isinstance(c, datetime.datetime) and c.year == 1900 for c in cells]
            elapsed = [cell - datetime.datetime(1899, 12, 31) for cell in cells[late]]
            sheets[title].loc[late, column] = np.array(elapsed, object)
    return _table_below_header(name, layout, rows(title), found[title])


def _from_text(name: str, layout: Layout, content: bytes, expected: set[str]) -> Table:
    """Make a table of UTF-8 text, with the separator under which the header best fits the data."""
    lines = len((top := content[:_HEAD_BYTES]).splitlines())
    # A table of one column has no separator, and is read with the tab.
    heads: dict[str, list[Row]] = {m: [] for m in _SEPARATORS if m in "\t " or m.encode() in top}
    for mark, head in heads.items():
        with suppress(InputError):
            head.extend(islice(_rows(content, mark, _HEAD_ROWS), min(max(lines, 50), _HEAD_ROWS)))
    found = {mark: _find_header(head, expected, mark == " ") for mark, head in heads.items()}
    mark = max(found, key=lambda m: (found[m].fit, m != layout.decimal, len(found[m].names) > 1))
    header = found[mark]
    _require_size(0, max(content.count(b"\n"), content.count(b"\r")), len(header.names))
    table = _table_below_header(name, layout, _rows(content, mark, header.row + 1), header)
    return replace(table, separator=mark)


def _rows(content: bytes, mark: str, lenient: int) -> Iterator[Row]:
    """Yield the rows of a text. In the first `lenient` ones quotes may stray, as in a title."""
    stream = io.BytesIO(content.replace(b"\t", b" ") if mark == " " else content)
    lines, done = io.TextIOWrapper(stream, "utf-8", newline=""), 0
    for most, strict in ((lenient, False), (None, True)):
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=strict)
        try:
            for row in islice(reader, most):
                done += 1
                yield row
        except csv.Error as error:
            raise InputError(f"row {done + 1} cannot be read ({error}). Check quotes.") from None


def _find_header(head: Sequence[Row], expected: set[str], spaced: bool = False) -> Header:
    """Return the row above the data that best names their columns.

    The data start at the first row of the most common shape. The rows above it are ranked by
    `merit`. If `spaced`, the separator is a space, and a name may have been split at one.
    """
    rows = {index: cells for index, row in enumerate(head) if (cells := _trimmed(row))}
    comments = {index for index, cells in rows.items() if _COMMENT.match(cells[0])}
    firsts = {i: next((k for k, c in enumerate(rows[i]) if _is_value(c)), -1) for i in rows}
    # A row's shape is its width, the place of its first value, and whether its first cell is empty.
    shapes = {i: (len(rows[i]), firsts[i], not rows[i][0]) for i in rows if firsts[i] >= 0}
    data = {i: shape for i, shape in shapes.items() if i not in comments} or shapes
    width, first, _ = shape = mode(reversed(data.values())) if data else (0, 0, False)
    full = [i for i in data if data[i] == shape]
    sure = (i for i in full if all(map(_is_value, rows[i])) or not ABSENT.fullmatch(rows[i][first]))
    start = next(sure, len(head))
    names = {i: cells for i, cells in rows.items() if abs(i - start) < _NEAR}
    for i in (i for i in comments & {*names} if name_key(rows[i][0]) not in expected):
        if (name := _COMMENT.sub("", rows[i][0], count=1)) or spaced or len(rows[i]) != width:
            names[i] = [name, *rows[i][1:]][not name :]  # else the mark is a column's name
    matches = {i: len(expected.intersection(map(name_key, cells))) for i, cells in names.items()}
    # A header may follow other numbers, or be 0, 1, 2 as pandas writes it.
    timed = [i for i in names if i < start + 20 and {"date", "time"} & {*map(time_role, rows[i])}]
    numbered = width > 2 and rows.get(start) == list(map(str, range(width)))
    most = [i for i in names if matches[i] == max(matches.values()) > 0]
    last = max([start if numbered else start - 1, *timed[:1], *most[:1]])
    numbers = list(rows)
    settings = max((i for i in data if i < start and firsts[i] < width), default=-1)

    def merit(index: int) -> tuple[int, ...]:
        """Rank a row as the header: the earlier an entry, the more it counts."""
        cells, comment, wordy = names[index], index in comments, index not in shapes
        below = [*islice((i for i in names if i > index and (i in data or i not in comments)), 20)]
        exact = 2 * sum(len(rows[i]) <= len(cells) <= len(head[i]) for i in below) > len(below)
        fits = exact or (wordy and not (spaced or comment) and 0 < width < len(cells) <= 2 * width)
        return (
            matches[index] > 0, fits, matches[index], not comment, wordy, index > settings, exact,
            any(map(time_role, cells)), not any(map(_UNIT.search, cells)),
            index - bisect_left(numbers, index),  # below more blank rows
            ":" not in cells[0] and len(cells[0].split()) < 3,  # no title
            -index if fits and not comment else index,
        )  # fmt: skip

    merits = [(merit(index), index) for index in names if index <= last and names[index]]
    best, row = max(merits, default=((0,) * 4, 0))
    if any(best[:4]):
        titles, fit = tuple(map(unguarded, names[row])), (bool(data), *best[:3])
        filled = len(titles) if best[6] else min(width or len(titles), len(titles))
        return Header(fit, row, titles, filled, first > 0)
    made_up = tuple(f"column {number + 1}" for number in range(width))
    return Header((bool(data), 0, 0, 0), start - 1, made_up, width, first > 0, named=False)


def _table_below_header(source: str, layout: Layout, rows: Iterator[Row], header: Header) -> Table:
    """Collect the rows of data. Refuse one that does not fit the header, lest a column shift."""
    if not header.named:
        if layout.window is None or not header.names:
            raise InputError(
                "there is no header above rows of numbers. Give names and a row per token, or "
                "window= for a series. If a row holds a whole sequence, save x and y as an .npz."
            )
        warn(f"{source}: there is no header, so row {header.row + 2} is read as data.")
    width, numbers, blanks, skipped = len(header.names), array("i"), array("i"), []

    def data_rows() -> Iterator[Row]:
        for number, row in islice(zip(count(1), rows), header.row + 1, None):
            # Most rows are plainly data, and skip these tests.
            if not (numbers and len(row) == width and row[0].lstrip("-")[:1].isalnum()):
                if not any(map(str.strip, row)):
                    blanks.extend([len(numbers)] * (max(len(row), 1) >= width))
                    continue
                if _COMMENT.match(row[0]) and _is_comment(row, header):
                    continue
                own = (cell for cell in row[: header.filled] if cell.strip() != "-")
                if not numbers and not any(map(_is_value, own)):
                    skipped.append(number)
                    continue
                if len(row) < header.filled or any(map(str.strip, row[width:])):
                    raise InputError(
                        f"row {number} ({row[0][:40]!r}, ...) has {len(row)} cells, but the header "
                        f"names {width} columns. Fill or name them all, quote cells that hold the "
                        "separator, or remove the row if it is not data."
                    )
                row = [*row, *[""] * (width - len(row))][:width]
            numbers.append(number)
            yield row

    columns, kept = [bytearray() for _ in header.names], data_rows()
    while batch := list(islice(kept, _BATCH_CELLS // width + 1)):
        for column, cells in zip(columns, zip(*batch, strict=True), strict=True):
            column += _packed(cells)
    if skipped:
        more = f" So are {len(skipped) - 1:,} more." * (len(skipped) > 1)
        warn(f"{source}: row {skipped[0]} has no numbers, and is skipped as a heading.{more}")
    if not numbers:
        raise InputError("there is a header but no rows below it. Give rows of numbers.")
    return Table(source, layout, header.names, [*columns], np.asarray(numbers), after_blanks=blanks)


def _is_comment(row: Row, header: Header) -> bool:
    """Tell a comment from a row of data with a label like #1."""
    spaced = bool(re.match(r"\s*\W+(\s|$)", row[0])) and not header.labelled
    fits = header.filled <= len(row) <= len(header.names)
    return spaced or not fits or not any(map(_is_value, row[1:]))


def _trimmed(row: Row) -> list[str]:
    """Return the cells up to the last that is not empty."""
    cells = [cell.strip() for cell in row]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _is_value(cell: str) -> bool:
    """Return whether a cell holds a number, a date, or a word for a missing value."""
    text = cell.strip()
    return bool(text and (_DATE.fullmatch(text) or is_number(text) or ABSENT.fullmatch(text)))
