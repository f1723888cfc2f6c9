"""A text table as people save it: finding its encoding, its separator and its header."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from dro_transformer._support import (
    Array,
    InputError,
    Ints,
    PathLike,
    decode_text,
    readable_file,
    require_memory,
    warn,
)
from dro_transformer.data.tables.spreadsheet import unguarded

MAX_TABLE_BYTES = 2**28

_SEPARATORS = "\t;|, "  # of two that fit equally well, the first is taken
_HEAD_ROWS = 200
_ROWS_AT_ONCE = 2**12
_BYTES_PER_CELL = 32  # NumPy's string, held twice while the pieces are joined
_BINARY = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"PAR1", b"\x89")
_NUMBER_LIKE = re.compile(r"[-+−]?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?")

Row = tuple[int, list[str]]  # the number that a spreadsheet shows, and the cells


def plain(name: str) -> str:
    """Return a column name without the case and spacing that do not tell names apart."""
    return "".join(unicodedata.normalize("NFKC", unguarded(name)).casefold().split())


def looks_like_number(cell: str) -> bool:
    return _NUMBER_LIKE.fullmatch(cell.strip()) is not None


@dataclass(frozen=True, eq=False)
class Table:
    """The text of every cell below the header, of shape (rows, columns), without blank rows."""

    path: Path
    separator: str
    names: tuple[str, ...]
    cells: Array
    row_numbers: Ints

    def has(self, *names: str) -> bool:
        return {plain(name) for name in names} <= {plain(name) for name in self.names}

    def column(self, name: str, remedy: str) -> int:
        """Return the index of the one column of this name."""
        found = [index for index, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(found) > 1:
            raise InputError(f"{self.path} has {len(found)} columns named {name!r}. Rename some.")
        if not found:
            raise InputError(f"{self.path} has no column {name!r}. {self.listing} {remedy}")
        return found[0]

    @property
    def listing(self) -> str:
        shown = ", ".join(repr(name[:40]) for name in self.names[:12])
        return f"Its columns are {shown}{', ...' if len(self.names) > 12 else ''}."

    def fault(self, row: int, column: int, text: str) -> InputError:
        """Return the error for one cell."""
        place = f"row {self.row_numbers[row]}, column {self.names[column]!r}"
        return InputError(f"{self.path}, {place}: {text}")


def read_table(path: PathLike, expected: Collection[str] = ()) -> Table:
    """Read a table whose header is the row with most of the `expected` names.

    If no row has any, the header is the row above the first full row that holds a number.
    """
    file = readable_file(path, limit=MAX_TABLE_BYTES)
    content = _text(file.read_bytes(), file).encode()

    def reopened() -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")

    wanted = {plain(name) for name in expected}
    heads = {mark: _head(_filled_rows(reopened(), mark, file)) for mark in _SEPARATORS}
    guesses = {mark: _find_header(head, wanted) for mark, head in heads.items()}
    separator = max(guesses, key=lambda mark: guesses[mark][0])
    if (place := guesses[separator][1]) is None:
        raise InputError(
            f"{file} has no header above rows of numbers. Give a table whose first row names the "
            "columns, with the data below it."
        )
    text = reopened()
    number, header = next(islice(_filled_rows(text, separator, file), place, None))
    names = tuple(name.strip() for name in _trimmed(header))
    body = _filled_rows(text, separator, file, number)
    return Table(file, separator, names, *_read_body(body, names, file))


def _text(content: bytes, file: Path) -> str:
    if content.startswith(_BINARY):
        raise InputError(
            f"{file} is a workbook, an archive or another binary file. Save it as CSV, or as an "
            ".npz file with the arrays x and y."
        )
    text, encoding = decode_text(content, file)
    if encoding == "cp1252":
        warn(f"{file} is not UTF-8 and was read as Windows-1252. Check its names and labels.")
    return text


def _filled_rows(
    text: io.TextIOWrapper, separator: str, file: Path, header_row: int = 0
) -> Iterator[Row]:
    """Yield the rows that are not blank. Below a header, no stray quote may swallow some."""
    number = header_row
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=header_row > 0)
    try:
        for number, cells in enumerate(reader, start=header_row + 1):
            if any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{file}, row {number + 1} cannot be read ({error}). Check that its quotes are closed."
        ) from None


def _head(rows: Iterator[Row]) -> list[list[str]]:
    """Return the first rows. A fault among them is reported when the body is read."""
    head = []
    try:
        for _, cells in islice(rows, _HEAD_ROWS):
            head.append(_trimmed(cells))
    except InputError:
        pass
    return head


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells at the end of a row that is not blank."""
    return cells[: max(index for index, cell in enumerate(cells) if cell.strip()) + 1]


def _find_header(head: list[list[str]], wanted: set[str]) -> tuple[tuple[int, ...], int | None]:
    """Return how well these rows make a table, and which of them is its header, if any is."""
    matches = [len(wanted.intersection(map(plain, cells))) for cells in head]
    if any(matches):
        place = matches.index(max(matches))
    else:
        numeric = [i for i, cells in enumerate(head) if any(map(looks_like_number, cells))]
        widths = Counter(len(head[i]) for i in reversed(numeric))
        usual = max(widths, key=widths.__getitem__, default=0)
        place = next((i for i in numeric if len(head[i]) == usual), 0) - 1
        if place < 0:
            return (0,), None
        if place and len(head[place - 1]) == usual and _looks_like_units(head[place]):
            place -= 1  # so that the units are reported as data, and do not pass for names
    width, below = len(head[place]), head[place + 1 :]
    mostly_fits = 2 * sum(len(cells) <= width for cells in below) >= len(below)
    return (matches[place], mostly_fits, width > 1), place


def _looks_like_units(cells: list[str]) -> bool:
    return any(cell.startswith(("-", "[", "(", "%", "°")) for cell in cells)


def _read_body(body: Iterator[Row], names: tuple[str, ...], file: Path) -> tuple[Array, Ints]:
    width, count = len(names), 0
    pieces, numbers = [], []
    while rows := list(islice(body, _ROWS_AT_ONCE)):
        for number, cells in rows:
            if len(cells) != width:
                _fit_row(cells, names, f"{file}, row {number}")
        count += len(rows)
        require_memory(count * width * _BYTES_PER_CELL, f"Reading {file}", "Use an .npz file.")
        pieces.append(np.array([cells for _, cells in rows], dtype=np.dtypes.StringDType()))
        numbers.append(np.array([number for number, _ in rows]))
    if not pieces:
        raise InputError(f"{file} has a header but no rows below it. Give at least one sample.")
    return np.concatenate(pieces), np.concatenate(numbers)


def _fit_row(cells: list[str], names: tuple[str, ...], place: str) -> None:
    """Drop the empty cells past the header's end. Any other misfit could shift a column."""
    if len(cells) < len(names):
        raise InputError(
            f"{place} ({cells[0][:40]!r}, ...) ends before column {names[len(cells)]!r}. Give it "
            f"all {len(names)} cells, or remove it if it is not data."
        )
    if len(_trimmed(cells)) > len(names):
        raise InputError(
            f"{place} has {len(_trimmed(cells))} cells, but the header names {len(names)} columns. "
            "Name every column, and put quotes around cells that hold the separator, such as "
            "numbers with a comma."
        )
    del cells[len(names) :]
