"""Parity-check matrices in text: dense, quasi-cyclic, MacKay's alist, and 5G base graphs."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from scipy import sparse

from dro_transformer._support import InputError, decode_text, warn
from dro_transformer.ecct.codes import from_ones, quasi_cyclic, require_size

_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|%|//")  # but not a spreadsheet's #REF! or #N/A
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.\d*)?([eE][+-]?\d{1,2})?")
_EMPTY_CELL = re.compile(r"[,;]\s*[,;]")
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-"} | dict.fromkeys("\"'[]\ufeff\u200b\x1a"))
_SEPARATORS = str.maketrans(",;|", "   ")
BASE_MATRIX_HINT = "If this is a quasi-cyclic base matrix, give its block size, block_size=z."
_ZERO_BLOCKS = (".", "-")
_RESTORE = "Correct the file, or fetch it again."
_SMALLEST = (2, 3, 5, 7, 9, 11, 13, 15)  # set i holds the block sizes _SMALLEST[i] * 2**j
_SETS = {a << j: i for i, a in enumerate(_SMALLEST) for j in range(8) if a << j <= 384}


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
    """Tell whether a line starts with a word and holds no number."""
    return cells[0][0].isalpha() and not any(_NUMBER.fullmatch(cell) for cell in cells)


def parse_matrix(lines: list[Line], block_size: int | None, *, oriented: bool) -> sparse.csr_array:
    """Read a matrix in whichever text format its content has.

    An alist with more checks than bits is refused, unless the caller has `oriented` it.
    """
    if all(len(line.cells) == 1 and re.fullmatch("[01]+", line.cells[0]) for line in lines):
        lines = [Line(line.file, line.number, list(line.cells[0])) for line in lines]
    if _is_base_graph(lines):
        return _parse_base_graph(lines, block_size)
    header, rows = lines[0], lines[1:]
    has_header = _has_header(lines, block_size)
    laid_out_as_alist = has_header and all(len(line.cells) == 2 for line in lines[:2])
    if laid_out_as_alist or (block_size is None and _adds_up_as_alist(lines)):
        if block_size is not None:
            raise header.fault("this is an alist, not a base matrix. Leave the block size out.")
        matrix = _parse_alist(lines)
        if matrix.shape[0] > matrix.shape[1] and not oriented:
            raise header.fault(
                f"an alist gives the bits first, so this one has {matrix.shape[0]:,} checks on "
                f"only {matrix.shape[1]:,} bits. Give transpose=True if it has the checks first, "
                "or transpose=False if so many checks are meant."
            )
        return matrix
    if not has_header:
        return parse_rows(lines, block_size)
    first, second, *declared = header.integers()
    if declared:
        if declared[0] < 1 or block_size not in (None, declared[0]):
            raise header.fault(
                f"the header's block size {declared[0]} is not positive, or is not the one given. "
                "Correct either."
            )
        block_size = declared[0]
        if len(rows) == second + 1 and len(rows[-1].cells) == first:
            rows = _without_puncturing(rows)
    height, width = len(rows), len(rows[0].cells) if rows else 0
    if sorted((first, second)) != sorted((height, width)):
        raise header.fault(
            f"the header gives the sizes {first} and {second}, but {height} rows follow, the first "
            f"with {width} entries. Correct the file, or fetch it again."
        )
    return parse_rows(rows, block_size)


def _without_puncturing(rows: list[Line]) -> list[Line]:
    """Drop a last line that says of each block column whether it is sent."""
    last = rows[-1]
    if set(last.cells) - {"0", "1"}:
        return rows
    if unsent := last.cells.count("0"):
        warn(
            f"{last.file}, line {last.number} punctures {unsent} of {len(last.cells)} block "
            "columns. Every bit is sent here, so rates and bounds are those of the whole code."
        )
    return rows[:-1]


def _has_header(lines: list[Line], block_size: int | None) -> bool:
    """Tell whether the first line gives sizes, and is not the first row of a narrow matrix."""
    cells = lines[0].cells
    if len(cells) not in (2, 3) or any(cell in _ZERO_BLOCKS or _is_sum(cell) for cell in cells):
        return False
    numbers = lines[0].integers()
    if max(numbers) <= 1:
        return False
    if any(len(line.cells) != len(cells) for line in lines):
        return True
    if len(cells) == 3:
        return (
            numbers[0] == 3
            and len(lines) - numbers[1] in (1, 2)
            and block_size in (None, numbers[2])
        )
    return block_size is None and min(numbers) > 0


def parse_rows(rows: list[Line], block_size: int | None) -> sparse.csr_array:
    """Read the rows of a dense matrix, or of a base matrix if there is a block size."""
    width = Counter(len(line.cells) for line in rows).most_common(1)[0][0]
    for line in rows:
        if len(line.cells) != width:
            line.integers()  # a word among the numbers is the likelier fault
            raise line.fault(
                f"this row has {len(line.cells)} entries, but others have {width}. "
                "Give rows of equal length."
            )
    if block_size is None:
        ones = [(i, j) for i, line in enumerate(rows) for j in _columns_of_ones(line)]
        return from_ones([i for i, _ in ones], [j for _, j in ones], (len(rows), width))
    shifts = [
        (i, j, shift)
        for i, line in enumerate(rows)
        for j, cell in enumerate(line.cells)
        for shift in _block_shifts(line, cell, block_size)
    ]
    checks, bits, count = (block_size * size for size in (len(rows), width, len(shifts)))
    require_size(checks, bits, count, f"{rows[0].file} at block size {block_size:,}")
    return quasi_cyclic(shifts, (len(rows), width), block_size)


def _columns_of_ones(line: Line) -> list[int]:
    """Return the columns in which a dense row has a 1, and refuse any entry but 0 and 1."""
    values = {}
    for cell in dict.fromkeys(line.cells):
        values[cell] = -1 if cell in _ZERO_BLOCKS or _is_sum(cell) else line.integer(cell)
        if values[cell] not in (0, 1):
            raise line.fault(f"{cell} is not 0 or 1. {BASE_MATRIX_HINT}")
    return [j for j, cell in enumerate(line.cells) if values[cell]]


def _block_shifts(line: Line, cell: str, block_size: int) -> list[int]:
    """Return the shifts in a cell of a base matrix: none, one, or those of a sum."""
    if cell in _ZERO_BLOCKS:
        return []
    shifts = [line.integer(part) for part in (cell.split("+") if _is_sum(cell) else [cell])]
    if shifts == [-1]:
        return []
    if len(set(shifts)) < len(shifts) or not all(0 <= shift < block_size for shift in shifts):
        raise line.fault(
            f"{cell} is not -1 or distinct shifts from 0 to {block_size - 1}. Check the block "
            "size, or reduce the shifts by the rule of the code's standard."
        )
    return shifts


def _is_sum(cell: str) -> bool:
    """Tell whether a cell is a sum of shifts, such as ``0+7``."""
    return re.fullmatch(r"\d+(\+\d+)+", cell) is not None


def _adds_up_as_alist(lines: list[Line]) -> bool:
    """Tell whether the numbers, wherever the lines break, have an alist's sizes and weights."""
    if lines[0].cells[0] in ("0", "1"):  # spares a dense matrix the work
        return False
    cells = [cell for line in lines for cell in line.cells]
    if len(cells) < 4 or not all(cell.isdecimal() and len(cell) < 9 for cell in cells):
        return False
    bits, checks, _, _, *rest = map(int, cells)
    positions = [number for number in rest[bits + checks :] if number]
    ones = {sum(rest[:bits]), sum(rest[bits : bits + checks]), len(positions) / 2}
    return len(ones) == 1 and max(positions, default=0) > 1


def _parse_alist(lines: list[Line]) -> sparse.csr_array:
    """Read MacKay's alist format, and check that all its parts agree.

    It holds the two sizes, the two largest weights, the weight of each column and of each row, and
    then the positions of the ones: by columns, and again by rows. Positions count from 1, so a 0 is
    padding. The weights say where each list ends, so lines may break anywhere.
    """
    numbers = ((number, line) for line in lines for number in line.integers())

    def take(count: int, what: str) -> list[tuple[int, Line]]:
        if len(taken := list(islice(numbers, count))) < count:
            raise lines[-1].fault(f"the file ends here, before the end of {what}. {_RESTORE}")
        return taken

    bits, checks = (size for size, _ in take(2, "the sizes"))
    if min(bits, checks) < 1:
        raise lines[0].fault(f"the size {bits} x {checks} is not positive. {_RESTORE}")
    require_size(checks, bits, 0, f"{lines[0].file}, line {lines[0].number}: the matrix")
    lists: list[tuple[str, int, int]] = []  # the side, the index and the weight of each
    sides = zip(("column", "row"), (bits, checks), take(2, "the largest weights"), strict=True)
    for side, count, (most, _) in sides:
        for index, (weight, line) in enumerate(take(count, f"the {side} weights"), start=1):
            if not 0 <= weight <= most:
                raise line.fault(f"a {side} weight is outside 0 to {most}. {_RESTORE}")
            lists.append((side, index, weight))
    if sum(weight if side == "row" else -weight for side, _, weight in lists):
        raise line.fault(f"the column weights and the row weights differ in sum. {_RESTORE}")
    positions = [item for item in numbers if item[0]]
    if len(positions) != sum(weight for _, _, weight in lists):
        raise _miscounted_list(lists, [line for _, line in positions], lines[-1])
    ones: dict[str, dict[tuple[int, int], Line]] = {"column": {}, "row": {}}
    unread = iter(positions)
    for side, index, weight in lists:
        limit = checks if side == "column" else bits
        for position, line in islice(unread, weight):
            place = (position, index) if side == "column" else (index, position)
            if place in ones[side] or not 1 <= position <= limit:
                fault = " twice" if place in ones[side] else f", outside 1 to {limit}"
                raise line.fault(f"{side} {index} lists {position}{fault}. {_RESTORE}")
            ones[side][place] = line
    by_column, by_row = ones.values()
    if unmatched := by_column.keys() ^ by_row.keys():
        row, column = place = min(unmatched)
        raise (by_column | by_row)[place].fault(
            f"row {row} and column {column} disagree: only one of them lists the other. {_RESTORE}"
        )
    rows, columns = [row - 1 for row, _ in by_row], [column - 1 for _, column in by_row]
    return from_ones(rows, columns, (checks, bits))


def _miscounted_list(
    lists: list[tuple[str, int, int]], lines: list[Line], last: Line
) -> InputError:
    """Blame the first list of an alist that ends within a line, given the line of each position."""
    end = 0
    for side, index, weight in lists:
        start, end = end, end + weight
        if end > len(lines):
            return last.fault(
                f"the file ends here, before the end of the list of {side} {index}. {_RESTORE}"
            )
        if start < end < len(lines) and lines[end] is lines[end - 1]:
            return lines[start].fault(
                f"{side} {index} has weight {weight}, but lists another number of positions. "
                f"Positions count from 1. {_RESTORE}"
            )
    return lines[end].fault(f"there is more after the list of the last row. {_RESTORE}")


def _is_base_graph(lines: list[Line]) -> bool:
    """Tell whether this is a 5G table: a line of set numbers, then rows of ten numbers."""
    if [len(line.cells) for line in lines[:2]] != [8, 10]:
        return False
    return lines[0].integers() == list(range(8))


def _parse_base_graph(lines: list[Line], block_size: int | None) -> sparse.csr_array:
    """Expand a 5G base graph, each of whose lines is a block: row, column and eight shifts."""
    if block_size is None or block_size not in _SETS:
        raise lines[0].fault(
            "this is a 5G base graph. Give block_size=z, a power of 2 times 2, 3, 5, 7, 9, 11, "
            "13 or 15, up to 384."
        )
    shifts, place = [], (0, -1)  # a line without a row index continues the row
    for line in lines[1:]:
        numbers = line.integers()
        if len(numbers) not in (9, 10) or min(numbers) < 0:
            raise line.fault("a block needs its column and eight shifts of 0 or more. Correct it.")
        row, column, *sets = numbers if len(numbers) == 10 else [place[0], *numbers]
        if (row, column) <= place or row > place[0] + 1:
            raise line.fault(
                f"row {row}, column {column} is out of order, or a cell is missing. Correct it."
            )
        place = row, column
        shifts.append((row, column, sets[_SETS[block_size]] % block_size))
    shape = place[0] + 1, max(column for _, column, _ in shifts) + 1
    checks, bits, ones = (block_size * size for size in (*shape, len(shifts)))
    require_size(checks, bits, ones, f"{lines[0].file} at block size {block_size}")
    return quasi_cyclic(shifts, shape, block_size)
