"""Tables that a spreadsheet opens as they were written."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from dro_transformer._support import LimitError, PathLike, atomic_write

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LENGTH = 2**20, 2**14, 2**15 - 1

# A spreadsheet runs text that starts like this as a formula. A leading apostrophe prevents it.
_FORMULA = re.compile(r"'*(?!-\d+(\.\d*)?\Z)[=+\-@\t\r]")


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    """Undo `guarded`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table in which text cells are quoted and none is a formula. None is left empty."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(map(guarded, header))
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([guarded(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    content = csv_text(header, rows)
    with atomic_write(path) as stream:
        # Without the byte-order mark, Excel takes UTF-8 for the system's old code page.
        stream.write(content.encode("ascii" if content.isascii() else "utf-8-sig"))


def write_workbook(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write an ``.xlsx`` file. Unlike CSV it marks cells as text, so ``007`` stays ``007``."""
    from xlsxwriter import Workbook

    table = [header, *islice(rows, _SHEET_ROWS)]
    longest = max(len(cell) for row in table for cell in row if isinstance(cell, str))
    if len(table) > _SHEET_ROWS or len(header) > _SHEET_COLUMNS or longest > _CELL_LENGTH:
        raise LimitError(
            f"A sheet holds at most {_SHEET_ROWS:,} rows, {_SHEET_COLUMNS:,} columns and "
            f"{_CELL_LENGTH:,} characters in a cell. Write CSV instead of {path}."
        )
    content = io.BytesIO()
    with Workbook(content, {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        for r, row in enumerate(table):
            for c, cell in enumerate(row):
                (sheet.write_string if isinstance(cell, str) else sheet.write_number)(r, c, cell)
    with atomic_write(path) as stream:
        stream.write(content.getvalue())
