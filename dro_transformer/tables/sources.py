"""From a path, an open file or a DataFrame to a `Table`."""

import csv
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from dro_transformer._support import (
    InputError,
    MissingExtraError,
    decode_text,
    require_memory,
    warn,
)
from dro_transformer.tables.header import HEAD_ROWS, Row, below_header, find_header
from dro_transformer.tables.layout import Layout
from dro_transformer.tables.table import Table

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
