"""Matrices in text: telling the formats apart, and reading the dense and quasi-cyclic ones."""

import re
from collections import Counter

from scipy import sparse

from dro_transformer._support import warn
from dro_transformer.ecct.codes.matrix import from_ones, quasi_cyclic, require_size
from dro_transformer.ecct.formats.alist import parse_alist
from dro_transformer.ecct.formats.base_graph import is_base_graph, parse_base_graph
from dro_transformer.ecct.formats.lines import Line

BASE_MATRIX_HINT = "If this is a quasi-cyclic base matrix, give block_size."
_ZERO_BLOCKS = (".", "-")


def parse_matrix(lines: list[Line], block_size: int | None) -> sparse.csr_array:
    """Read an alist, a dense matrix or a base matrix. The content decides, not the file's name."""
    if all(len(line.cells) == 1 and re.fullmatch("[01]+", line.cells[0]) for line in lines):
        lines = [Line(line.file, line.number, list(line.cells[0])) for line in lines]
    if is_base_graph(lines):
        return parse_base_graph(lines, block_size)
    header, rows = lines[0], lines[1:]
    if not _has_header(lines, block_size):
        return parse_rows(lines, block_size)
    if len(header.cells) == 2 and (not rows or len(rows[0].cells) == 2):
        if block_size is not None:
            raise header.fault("this is an alist, not a base matrix. Leave the block size out.")
        return parse_alist(lines)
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
        ones = [(i, j) for i, line in enumerate(rows) for j in _ones(line)]
        return from_ones([i for i, _ in ones], [j for _, j in ones], (len(rows), width))
    shifts = [
        (i, j, shift)
        for i, line in enumerate(rows)
        for j, cell in enumerate(line.cells)
        for shift in _shifts(line, cell, block_size)
    ]
    checks, bits, count = (block_size * size for size in (len(rows), width, len(shifts)))
    require_size(checks, bits, count, f"{rows[0].file} at block size {block_size:,}")
    return quasi_cyclic(shifts, (len(rows), width), block_size)


def _ones(line: Line) -> list[int]:
    values = {}
    for cell in dict.fromkeys(line.cells):
        values[cell] = -1 if cell in _ZERO_BLOCKS or _is_sum(cell) else line.integer(cell)
        if values[cell] not in (0, 1):
            raise line.fault(f"{cell} is not 0 or 1. {BASE_MATRIX_HINT}")
    return [j for j, cell in enumerate(line.cells) if values[cell]]


def _shifts(line: Line, cell: str, block_size: int) -> list[int]:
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
    return re.fullmatch(r"\d+(\+\d+)+", cell) is not None
