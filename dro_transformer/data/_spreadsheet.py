"""CSV files that a spreadsheet opens as they were written."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from dro_transformer._files import PathLike, atomic_write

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
