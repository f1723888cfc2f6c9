"""Telling a table's header and its data from titles, comments and rows of units."""

import re
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from dro_transformer._support import InputError, warn
from dro_transformer.tables.layout import Layout
from dro_transformer.tables.numbers import ABSENT, is_number
from dro_transformer.tables.table import Table, plain
from dro_transformer.tables.times import time_role

HEAD_ROWS = 200

Row = Sequence[str]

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
    labelled: bool  # whether the first column holds text
    named: bool = True


def find_header(head: Sequence[Row], expected: set[str], spaced: bool = False) -> Header:
    """Return the row above the data that best names their columns."""
    rows = {index: cells for index, row in enumerate(head) if (cells := _trimmed(row))}
    comments = {index for index, cells in rows.items() if _COMMENT.match(cells[0])}
    values = {i: [_is_value(cell) for cell in cells] for i, cells in rows.items()}
    data = [i for i in rows if any(values[i])]
    data = [i for i in data if i not in comments] or data
    width = mode(len(rows[i]) for i in reversed(data)) if data else 0
    first = mode(values[i].index(True) for i in reversed(data)) if data else 0
    full = (i for i in data if len(rows[i]) == width and any(values[i][first : first + 1]))
    start = next(
        (i for i in full if all(values[i]) or not ABSENT.fullmatch(rows[i][first])), len(head)
    )
    names = dict(rows)
    for i in (i for i in comments if plain(rows[i][0]) not in expected):
        if (name := _COMMENT.sub("", rows[i][0], count=1)) or spaced or len(rows[i]) != width:
            names[i] = [name, *rows[i][1:]][not name :]  # else the mark is a column's name
    matches = {i: len(expected.intersection(map(plain, cells))) for i, cells in names.items()}
    # A header may follow other numbers, or be 0, 1, 2 as pandas writes it.
    timed = [i for i in rows if i < start + 20 and {"date", "time"} & {*map(time_role, rows[i])}]
    numbered = width > 2 and rows.get(start) == list(map(str, range(width)))
    most = [i for i in rows if matches[i] == max(matches.values()) > 0]
    last = max([start if numbered else start - 1, *timed[:1], *most[:1]])

    def merit(index: int) -> tuple[int, ...]:
        cells, comment = names[index], index in comments
        below = [i for i in rows if i > index and (i in data or i not in comments)]
        fits = 2 * sum(len(rows[i]) <= len(cells) <= len(head[i]) for i in below) > len(below)
        return (
            matches[index] > 0, fits, matches[index], not comment, not any(values[index]),
            any(map(time_role, cells)), not any(map(_UNIT.search, cells)),
            index - list(rows).index(index),  # below more blank rows
            ":" not in cells[0] and len(cells[0].split()) < 3,  # no title
            -index if fits and not comment else index,
        )  # fmt: skip

    merits = [(merit(index), index) for index in rows if index <= last and names[index]]
    best, row = max(merits, default=((0,) * 4, 0))
    if any(best[:4]):
        return Header((bool(data), *best[:3]), row, tuple(names[row]), first > 0)
    made_up = tuple(f"column {number + 1}" for number in range(width))
    return Header((bool(data), 0, 0, 0), start - 1, made_up, first > 0, named=False)


def below_header(source: str, layout: Layout, rows: Sequence[Row], header: Header) -> Table:
    """Return the rows of data. One that does not fit the header could shift a column."""
    import pandas as pd

    if not header.named:
        if layout.window is None or not header.names:
            raise InputError(
                "there is no header above rows of numbers. Give names and a row per token, or "
                "window= for a series. If a row holds a whole sequence, save x and y as an .npz."
            )
        warn(f"{source}: there is no header, so row {header.row + 2} is read as data.")
    width, kept, blanks = len(header.names), dict[int, Row](), []
    for number, row in enumerate(rows[header.row + 1 :], start=header.row + 2):
        if not any(map(str.strip, row)):
            blanks += [number] * (max(len(row), 1) >= width and bool(kept))
        elif _COMMENT.match(row[0]) and _is_comment(row, header):
            continue
        elif not kept and not any(_is_value(cell) and cell.strip() != "-" for cell in row):
            warn(f"{source}: row {number} has no numbers, and is skipped as part of the header.")
        elif len(row) < width or (len(row) > width and len(_trimmed(row)) > width):
            raise InputError(
                f"row {number} ({row[0][:40]!r}, ...) has {len(row)} cells, but the header names "
                f"{width} columns. Fill or name them all, quote cells that hold the separator, or "
                "remove the row if it is not data."
            )
        else:
            kept[number] = row[:width]
    if not kept:
        raise InputError("there is a header but no rows below it. Give rows of numbers.")
    frame = pd.DataFrame(list(kept.values()), index=list(kept), dtype=object)
    inner = tuple(number for number in blanks if number < frame.index[-1])
    return Table(source, layout, header.names, frame, blanks=inner)


def _is_comment(row: Row, header: Header) -> bool:
    """Tell a comment from a row of data with a label like #1."""
    spaced = bool(re.match(r"\s*\W+(\s|$)", row[0])) and not header.labelled
    return spaced or len(row) != len(header.names) or not any(map(_is_value, row[1:]))


def _trimmed(row: Row) -> list[str]:
    """Return the cells up to the last that is not empty."""
    cells = [cell.strip() for cell in row]
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(_DATE.fullmatch(cell.strip()) or ABSENT.fullmatch(cell.strip()))
