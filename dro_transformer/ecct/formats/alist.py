"""MacKay's alist format, in which a matrix is listed twice: by columns, then by rows."""

from collections import deque

from scipy import sparse

from dro_transformer._support import warn
from dro_transformer.ecct.codes.matrix import from_ones, require_size
from dro_transformer.ecct.formats.lines import Line

_RESTORE = "Correct the file, or fetch it again."


def parse_alist(lines: list[Line]) -> sparse.csr_array:
    """Read an alist, with or without padding zeros, and check that all its parts agree."""
    header, last, rest = lines[0], lines[-1], deque(lines[1:])

    def take(what: str, count: int | None = None) -> tuple[Line, list[int]]:
        if not rest:
            raise last.fault(f"the file ends here, before {what}. {_RESTORE}")
        line = rest.popleft()
        if count is not None and len(line.cells) != count:
            raise line.fault(f"{what} need {count} numbers, not {len(line.cells)}. {_RESTORE}")
        return line, line.integers()

    bits, checks = header.integers()
    if min(bits, checks) < 1:
        raise header.fault(f"the size {bits} x {checks} is not positive. {_RESTORE}")
    require_size(checks, bits, 0, f"{header.file}, line {header.number}: the matrix")
    _, largest = take("the largest weights", 2)
    weights = take("the column weights", bits), take("the row weights", checks)
    ones: list[dict[tuple[int, int], Line]] = []
    sides = zip(("column", "row"), (checks, bits), largest, weights, strict=True)
    for side, limit, most, (weight_line, counts) in sides:
        if min(counts) < 0 or max(counts) > most:
            raise weight_line.fault(f"a {side} weight is outside 0 to {most}. {_RESTORE}")
        ones.append({})
        for index, count in enumerate(counts, start=1):
            if count == 0 and (not rest or any(rest[0].integers())):
                continue  # without padding, the list of an empty column is a blank line
            line, entries = take(f"the list of {side} {index}")
            for entry in _checked(line, entries, count, limit, f"{side} {index}"):
                ones[-1][(entry, index) if side == "column" else (index, entry)] = line
    if rest:
        raise rest[0].fault(f"there is more after the list of the last row. {_RESTORE}")
    by_column, by_row = ones
    if lonely := by_column.keys() ^ by_row.keys():
        row, column = place = min(lonely)
        raise (by_column | by_row)[place].fault(
            f"row {row} and column {column} disagree: only one of them lists the other. {_RESTORE}"
        )
    if checks > bits:
        warn(
            f"{header.file} has {checks} checks on {bits} bits. An alist gives the bits first; "
            "if this one does not, transpose the matrix."
        )
    rows, columns = [row - 1 for row, _ in by_row], [column - 1 for _, column in by_row]
    return from_ones(rows, columns, (checks, bits))


def _checked(line: Line, entries: list[int], count: int, limit: int, what: str) -> list[int]:
    listed = [entry for entry in entries if entry]
    if len(listed) != count:
        raise line.fault(
            f"{what} has weight {count}, but lists {len(listed)} nonzero positions. Positions "
            f"count from 1. {_RESTORE}"
        )
    if outside := [entry for entry in listed if not 1 <= entry <= limit]:
        raise line.fault(f"{what} lists {outside[0]}, outside 1 to {limit}. {_RESTORE}")
    if len(set(listed)) < count:
        raise line.fault(f"{what} lists a position twice. {_RESTORE}")
    return listed
