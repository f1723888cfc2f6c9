"""Which columns of a table hold the inputs, the targets and the labels."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from dro_transformer._support import InputError, Ints
from dro_transformer.tables.numbers import is_number
from dro_transformer.tables.table import POSITION, SEQUENCE, Table, plain, unguarded
from dro_transformer.tables.times import Time, count_ties, find_time, read_time

_IDENTIFIER = r"(?i:(.*[_ .])?id|series|sequence|site|station|store|symbol|ticker)|.*[a-z]I[dD]"


class Columns(NamedTuple):
    """What the columns hold. The `keys` give the `labels`, and `owners` each row's among them."""

    keys: list[int]
    labels: list[str]
    owners: Ints
    time: Time
    inputs: list[int]
    targets: list[int]


def choose_columns(table: Table, targeted: bool) -> Columns:
    """Follow the layout, and find what it leaves open."""
    layout, cut = table.layout, table.layout.window is not None
    remedy = "Tell sequences apart with sequence_column=, or cut a series with window=."
    keys = table.columns(layout.sequence_column or ("" if cut else SEQUENCE), remedy)
    labels, owners = _read_labels(table, keys, by_name=targeted)
    inputs = table.columns(layout.columns, "Check columns=.")
    targets = table.columns(layout.targets, "Check targets=.") if targeted else []
    if not cut:
        if layout.horizon is not None or layout.stride is not None:
            raise InputError("horizon= and stride= are for a series. Give window= as well.")
        inputs = inputs or _numbered(table, "x", "columns")
        targets = targets or (_numbered(table, "y", "targets") if targeted else [])
    free = sorted(set(table.frame) - {*keys, *inputs, *targets})
    if cut and layout.position_column is None:
        time = find_time(table, free, owners)
    else:
        name = POSITION if layout.position_column is None else layout.position_column
        remedy = "Name the one that orders the rows with position_column= ('' for none)."
        time = read_time(table, table.columns(name, remedy))
    others = sorted(set(table.frame) - {*keys, *time.columns, *time.spare})
    if cut and layout.sequence_column is None:
        _refuse_joined_series(table, [column for column in others if column in free], time)
    inputs = inputs or _value_columns(table, others, time)
    return Columns(keys, labels, owners, time, inputs, targets or inputs)


def _numbered(table: Table, letter: str, option: str) -> list[int]:
    """Return the columns named like x1, x2."""
    found = (re.fullmatch(rf"{letter}_?(\d*)", plain(name)) for name in table.names)
    numbered = sorted((int(match[1] or 1), match[0]) for match in found if match)
    remedy = f"It has {table.listing()}. Name the right ones with {option}=."
    if not numbered:
        raise InputError(f"there are no columns {letter}1, {letter}2, ... {remedy}")
    columns, first = [table.column(name) for _, name in numbered], min(numbered[0][0], 1)
    if [number for number, _ in numbered] != list(range(first, first + len(numbered))):
        raise InputError(f"the numbers in {letter}1, {letter}2, ... skip or repeat. {remedy}")
    return columns


def _value_columns(table: Table, others: list[int], time: Time) -> list[int]:
    """Return those of the columns `others` that hold the values of a series."""
    named = [c for c in others if table.names[c] and not _is_identifier(table, c)]
    chosen = [c for c in named if any(map(is_number, map(str, table.frame[c].to_numpy())))]
    remedy = "Choose the inputs with columns=, or tell series apart with sequence_column=."
    if not chosen:
        raise InputError(f"there is no column of values among {table.listing()}. {remedy}")
    if unused := table.listing([column for column in others if column not in chosen]):
        table.warn(f"the columns [{unused}] lack a name or values, and are left out. {remedy}")
    if chosen[1:] and not time.columns and table.layout.position_column is None:
        cells, name = table.text(chosen[0]), table.names[chosen[0]]
        if (
            all(map(str.isdecimal, cells))
            and abs(np.diff(cells.astype(float)).sum()) == len(set(cells)) - 1 > 3
        ):
            table.warn(f"{name!r} is read as data. If it is the time, give it as position_column=.")
    return chosen


def _read_labels(table: Table, keys: list[int], *, by_name: bool) -> tuple[list[str], Ints]:
    """Return the labels, as they first appear or with "s2" before "s10", and each row's index."""
    import pandas as pd

    if not keys:
        return [""], np.zeros(len(table.frame), np.int64)
    for column in keys:
        if (empty := table.text(column) == "").any():
            raise table.fault(empty.argmax(), column, "the cell is empty. Label every row.")
    codes, spellings = pd.factorize(np.array(table.joined(keys, " / "), dtype=object))
    tidy = [unguarded(unicodedata.normalize("NFC", text)) for text in spellings]
    labels = list(dict.fromkeys(tidy))
    if by_name:
        labels.sort(key=lambda text: (re.sub("[0-9]+", lambda n: f"\0{n[0]:0>40}", text), text))
    return labels, pd.Index(labels, dtype=object).get_indexer(tidy)[codes]


def _refuse_joined_series(table: Table, others: list[int], time: Time) -> None:
    """Refuse a table that seems to hold several series, naming the column that tells them apart."""
    tied = bool(time.keys) and count_ties(*time.keys) > len(table.frame) // 10 + 1
    identifiers = [column for column in others if _is_identifier(table, column)]
    for column in identifiers + others * tied:
        name, cells = table.names[column], table.text(column)
        # Series that follow each other in time are known only by the column's name.
        named = not time.keys or re.search("id$|series", plain(name))
        apart = not count_ties(cells, *time.keys) if tied else named
        if apart and 1 < len(set(cells)) <= len(cells) / 2:
            raise InputError(
                f"{name!r} seems to tell {len(set(cells)):,} series apart. Give "
                f"sequence_column={name!r}, or sequence_column='' if they are one."
            )


def _is_identifier(table: Table, column: int) -> bool:
    fractions = (re.fullmatch(r"-?\d*[.,]\d*[1-9]0*", str(cell)) for cell in table.frame[column])
    return bool(re.fullmatch(_IDENTIFIER, table.names[column])) and not any(fractions)
