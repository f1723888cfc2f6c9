"""A text file of numbers, however it was saved, as numbered lines of cells."""

import re
from dataclasses import dataclass
from pathlib import Path

from dro_transformer._support import InputError, decode_text

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//")  # but not a spreadsheet's #REF! or #N/A
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.\d*)?([eE][+-]?\d{1,2})?")
_EMPTY_CELL = re.compile(r"[,;]\s*[,;]")
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-"} | dict.fromkeys("\"'[]\ufeff\u200b\x1a"))
_SEPARATORS = str.maketrans(",;|", "   ")


@dataclass(frozen=True)
class Line:
    """The cells of one line, and where it is."""

    file: Path
    number: int
    cells: list[str]

    def fault(self, message: str) -> InputError:
        """Return an error that names this line."""
        return InputError(f"{self.file}, line {self.number}: {message}")

    def integer(self, cell: str) -> int:
        """Read a cell as a whole number, which may be spelled as in ``1.0e+00``."""
        if _NUMBER.fullmatch(cell) and (value := float(cell)).is_integer() and abs(value) < 2**53:
            return int(value)
        raise self.fault(
            f"{cell[:30]!r} is not a whole number of usable size. Correct it, or start the line "
            "with # if it is a comment."
        )

    def integers(self) -> list[int]:
        """Read every cell as a whole number."""
        values = {cell: self.integer(cell) for cell in dict.fromkeys(self.cells)}
        return [values[cell] for cell in self.cells]


def read_lines(file: Path) -> list[Line]:
    """Return the lines that hold data, without comments, blank lines and a title in words."""
    lines: list[Line] = []
    content, _ = decode_text(file.read_bytes(), file)
    for number, raw in enumerate(re.split(r"\r*\n|\r", content), start=1):
        text = _COMMENT.split(raw, maxsplit=1)[0].translate(_LOOKALIKES)
        line = Line(file, number, text.translate(_SEPARATORS).split())
        if not line.cells or (not lines and _is_title(line.cells)):
            continue
        if _EMPTY_CELL.search(text.strip(",; \t")):
            raise line.fault("a cell is empty. Fill it in.")
        lines.append(line)
    if not lines:
        raise InputError(f"{file} holds no numbers. Give a parity-check matrix.")
    return lines


def _is_title(cells: list[str]) -> bool:
    return cells[0][0].isalpha() and not any(_NUMBER.fullmatch(cell) for cell in cells)
