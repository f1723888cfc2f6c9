"""Base graphs as 5G NR tabulates them: one block a line, with its shift in each of eight sets."""

from scipy import sparse

from dro_transformer.ecct.codes.matrix import quasi_cyclic, require_size
from dro_transformer.ecct.formats.lines import Line

_SMALLEST = (2, 3, 5, 7, 9, 11, 13, 15)  # set i holds the block sizes _SMALLEST[i] * 2**j
_SETS = {a << j: i for i, a in enumerate(_SMALLEST) for j in range(8) if a << j <= 384}


def is_base_graph(lines: list[Line]) -> bool:
    """Tell whether the first line numbers the sets, over a row, a column and eight shifts."""
    if [len(line.cells) for line in lines[:2]] != [8, 10]:
        return False
    return lines[0].integers() == list(range(8))


def parse_base_graph(lines: list[Line], block_size: int | None) -> sparse.csr_array:
    """Expand the set that holds `block_size`. A line without a row index continues the row."""
    if block_size is None or block_size not in _SETS:
        raise lines[0].fault(
            "this is a 5G base graph. Give block_size: a power of 2 times 2, 3, 5, 7, 9, 11, 13 "
            "or 15, up to 384."
        )
    shifts, place = [], (0, -1)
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
