"""Which columns of a table hold the inputs, the targets and the labels of its sequences."""

import re
import unicodedata
from itertools import chain
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, InputError, Ints, require_memory
from dro_transformer.data import AHEAD, name_key
from dro_transformer.tables.table import (
    POSITION,
    SEQUENCE,
    WEIGHT,
    Table,
    find_decimal_mark,
    parse_column,
    unguarded,
)
from dro_transformer.tables.times import Time, count_ties, find_time, read_time, unordered_time

_IDENTIFIER = r"(?i:(.*[_ .])?id|series|sequence|site|station|store|symbol|ticker)|.*[a-z]I[dD]"
_LEAST_ROWS = 8  # below which a column's values may look like anything by chance
_LABEL_BYTES = 512  # that a label takes while the labels are sorted


class Columns(NamedTuple):
    """What the columns hold. The `keys` give the `labels`, and `owners` each row's among them."""

    keys: list[int]
    labels: list[str]
    owners: Array
    time: Time
    inputs: list[int]
    targets: list[int]
    known: list[int]
    weight: list[int]
    parsed: dict[tuple[int, str], Floats]  # the numbers of inputs, by column and decimal mark


def choose_columns(table: Table, targeted: bool) -> Columns:
    """Follow the layout, and find what it leaves open."""
    layout, cut = table.layout, table.layout.window is not None
    remedy = "Tell sequences apart with sequence_column=, or cut a series with window=."
    keys = table.columns(layout.sequence_column or ("" if cut else SEQUENCE), remedy)
    labels, owners = _read_labels(table, keys, by_name=targeted)
    inputs = table.columns(layout.columns, "Check columns=.")
    targets = table.columns(layout.targets, "Check targets=.") if targeted else []
    known = list(dict.fromkeys(table.columns(layout.known, "Check known=.")))
    if taken := [name + AHEAD for name in table.titles(known) if table.has(name + AHEAD)]:
        raise InputError(f"known= makes an input {taken[0]!r}. Rename the column of that name.")
    if not cut:
        if known or layout.horizon is not None or layout.stride is not None:
            raise InputError("horizon=, stride= and known= are for a series. Give window= as well.")
        inputs = inputs or _numbered_columns(table, "x", "columns")
        targets = targets or (_numbered_columns(table, "y", "targets") if targeted else [])
    free = [c for c in range(len(table.names)) if c not in {*keys, *inputs, *targets, *known}]
    if cut and layout.position_column is None:
        time = find_time(table, free, owners)
    else:
        name = POSITION if layout.position_column is None else layout.position_column
        remedy = "Name the one that orders the rows with position_column= ('' for none)."
        time = read_time(table, table.columns(name, remedy))
    found: dict[tuple[int, str], Floats] = {}
    if cut:
        free = [column for column in free if column not in {*time.columns, *time.spare}]
        time, found = _find_time_and_measurements(table, free, owners, time, bool(inputs + targets))
        past = targets if layout.horizon != 0 else []
        inputs = inputs or sorted({*(column for column, _ in found), *past, *known})
        inputs += [column for column in known if column not in inputs]
    targets = targets or [column for column in inputs if not (targeted and column in known)]
    if targeted and (not targets or {*known} & {*targets}):
        raise InputError("a column that is known= in advance is no target. Name other targets=.")
    if targeted and layout.horizon == 0 and (shown := [c for c in targets if c in inputs]):
        raise InputError(
            f"at horizon=0 a model would copy {table.listing(shown)} from its inputs. Give a "
            "horizon of at least 1, or targets= that are not among the columns=."
        )
    weight = [table.column(WEIGHT)] if targeted and not cut and table.has(WEIGHT) else []
    return Columns(keys, labels, owners, time, inputs, targets, known, weight, found)


def _numbered_columns(table: Table, letter: str, option: str) -> list[int]:
    """Return the columns named like x1, x2."""
    found = (re.fullmatch(rf"{letter}_?(\d*)", name_key(name)) for name in table.names)
    numbered = sorted((int(match[1] or 1), match[0]) for match in found if match)
    remedy = f"It has {table.listing()}. Name the right ones with {option}=."
    if not numbered:
        raise InputError(f"there are no columns {letter}1, {letter}2, ... {remedy}")
    columns, first = [table.column(name) for _, name in numbered], min(numbered[0][0], 1)
    if [number for number, _ in numbered] != list(range(first, first + len(numbered))):
        raise InputError(f"the numbers in {letter}1, {letter}2, ... skip or repeat. {remedy}")
    return columns


def _find_time_and_measurements(
    table: Table, free: list[int], owners: Ints, time: Time, others_named: bool
) -> tuple[Time, dict[tuple[int, str], Floats]]:
    """Return a series' time, and the numbers of the `free` columns that hold measurements.

    Without a time, the first counter is the time. Counters and constants are measurements only in
    a table that has no others, and no `others_named` by the user.
    """
    layout, decimal = table.layout, find_decimal_mark(table, free, guess=True)
    numbers = {column: parse_column(table, column, decimal) for column in free}
    kinds = {column: _column_kind(table.names[column], numbers[column], owners) for column in free}
    if layout.sequence_column is None:
        _refuse_stacked_series(table, kinds, numbers, time)
    chosen = [column for column in free if kinds[column] == "values"]
    counters = [column for column in free if kinds[column] in ("counter", "unordered")]
    if not chosen and not others_named:
        chosen = [c for c in free if table.names[c] and kinds[c] not in ("text", "identifier")]
    elif counters and not time.columns and layout.position_column is None:
        if kinds[counters[0]] == "unordered":
            raise unordered_time(table, counters[0], "counts in even steps")
        time = read_time(table, counters[:1])
    remedy = "Choose the inputs with columns=, or tell series apart with sequence_column=."
    if not chosen and not others_named:
        raise InputError(f"there is no column of values among {table.listing()}. {remedy}")
    if not layout.columns and (unused := table.listing([c for c in free if c not in chosen])):
        table.warn(f"the columns [{unused}] hold no measurements, and are left out. {remedy}")
    return time, {(c, decimal): numbers[c] for c in chosen if not layout.columns}


def _column_kind(name: str, numbers: Floats, owners: Ints) -> str:
    """Say what a column with these `numbers` holds.

    That is "text", an "identifier" or weight by its name, a "constant", a "counter" in even steps
    (which is "unordered" unless it rises in each series), the numbers of "runs", or "values".
    """
    if name_key(name) == WEIGHT or (
        re.fullmatch(_IDENTIFIER, name) and not (numbers % 1 > 0).any()
    ):
        return "identifier"
    if np.isnan(numbers).all():
        return "text"
    if len(numbers) >= _LEAST_ROWS:
        if np.nanmin(numbers) == np.nanmax(numbers):
            return "constant"
        if _counts(numbers, owners) or _counts(numbers, owners, ranked=True):
            return "counter" if (_steps_within(numbers, owners) > 0).all() else "unordered"
        if _is_run_number(numbers) and numbers.max() > 1:  # 0 and then 1 may be a switch
            return "runs"
    return "values" if name else "identifier"


def _steps_within(numbers: Floats, owners: Array, ranked: bool = False) -> Floats:
    """Return the steps from each row to the next of the same owner, or to the next in size."""
    numbers = numbers[np.lexsort([numbers, owners] if ranked else [owners])]
    with np.errstate(over="ignore"):
        numbers = np.diff(numbers)
    return np.asarray(numbers[np.diff(np.sort(owners)) == 0])


def _counts(numbers: Floats, owners: Array, ranked: bool = False) -> bool:
    """Return whether nine in ten `_steps_within` are within 2% of one step, which is not 0."""
    steps = _steps_within(numbers, owners, ranked)
    if len(steps) < _LEAST_ROWS - 1 or not np.isfinite(steps).all() or (ranked and not steps.all()):
        return False
    steps -= (usual := np.quantile(steps, 0.5, method="lower"))
    return bool(np.mean(abs(steps) < 0.02 * abs(usual)) >= 0.9)


def _is_run_number(numbers: Floats) -> bool:
    """Return whether whole numbers go up by 1 from each block of rows to the next."""
    return bool(
        numbers[0] % 1 == 0 and np.isin(np.diff(numbers), (0, 1)).all() and _in_blocks(numbers)
    )


def _in_blocks(cells: Array) -> bool:
    """Return whether equal cells stand together, at least two of each."""
    counts = np.unique(cells, return_counts=True)[1]
    return bool(counts.min() > 1 and np.count_nonzero(cells[1:] != cells[:-1]) == len(counts) - 1)


def _refuse_stacked_series(
    table: Table, kinds: dict[int, str], numbers: dict[int, Floats], time: Time
) -> None:
    """Refuse a table that seems to hold several series, naming the column that tells them apart.

    If times repeat, that is a column under which they do not. Series that follow each other in time
    are known only by the column's name.
    """
    tied = bool(time.keys) and count_ties(*time.keys) > len(table) // 10 + 1
    for column in sorted(kinds, key=lambda column: kinds[column] != "identifier"):
        name, named = table.names[column], kinds[column] == "identifier"
        if time.keys and not tied and not (named and re.search("id$|series", name_key(name))):
            continue
        if not tied and (numbers[column] % 1 > 0).any():
            continue
        count = len(np.unique(cells := table.hashes(column)))
        if not 1 < count <= len(cells) / 2 or hash("") in cells or name_key(name) == WEIGHT:
            continue
        if tied:
            apart = not count_ties(cells, *time.keys)
        else:
            apart = named or _is_run_label(column, cells, count, kinds, numbers)
        if apart:
            raise InputError(
                f"{name!r} seems to tell {count:,} series apart. Give sequence_column={name!r}, "
                "or sequence_column='' if they are one."
            )


def _is_run_label(
    column: int, cells: Ints, count: int, kinds: dict[int, str], numbers: dict[int, Floats]
) -> bool:
    """Return whether a column of `count` distinct `cells` labels runs, in a table without a time.

    Text does if it comes in blocks or takes turns, unless it may be the seven days of the week.
    Whole numbers do if they come in blocks that are numbered through or lead the table. Either does
    if one of the table's first columns counts evenly under each label, but not across them.
    """
    if kinds[column] == "text":
        found = _in_blocks(cells) or (count != 7 and (cells[count:] == cells[:-count]).all())
    else:
        leads = column == 0 and _in_blocks(cells)
        found = len(cells) >= _LEAST_ROWS and (leads or _is_run_number(numbers[column]))
    others = [c for c in kinds if max(c, column) < 4 and kinds[c] != "counter"]
    return bool(found) or any(_counts(numbers[c], cells) for c in others)


def _read_labels(table: Table, keys: list[int], *, by_name: bool) -> tuple[list[str], Array]:
    """Return the distinct labels in the columns `keys`, and each row's index among them.

    They are in order of appearance or, if `by_name`, in natural order: "s2" before "s10".
    """
    if not keys:
        return [""], np.broadcast_to(np.int32(0), len(table))
    for column in keys:
        if (empty := (hashes := table.hashes(column)) == hash("")).any():
            raise table.fault(empty.argmax(), column, "the cell is empty. Label every row.")
    require_memory(len(np.unique(hashes)) * _LABEL_BYTES, "its labels", "Use an .npz file.")
    spellings: dict[str, int] = {}
    rows = zip(*(chain.from_iterable(table.blocks(column)) for column in keys), strict=True)
    codes = np.fromiter((spellings.setdefault(" / ".join(r), len(spellings)) for r in rows), int)
    tidy = [unguarded(unicodedata.normalize("NFC", text)) for text in spellings]
    labels = list(dict.fromkeys(tidy))
    if by_name:
        labels.sort(key=lambda text: f"{re.sub('[0-9]+', _sortable, text)}\0\0{text}")
    index = {label: place for place, label in enumerate(labels)}
    return labels, np.array([index[text] for text in tidy], np.int32)[codes]


def _sortable(digits: re.Match[str]) -> str:
    """Write a number so that its text sorts by its value, and before any letter."""
    return f"\0{chr(48 + len(number := digits[0].lstrip('0')))}{number}"
