"""Which columns hold a table's time, and the order in which they put its rows."""

import re
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.tables.dates import DAY, UNEVEN, kind_of, longest_step, read_times
from dro_transformer.tables.numbers import is_number
from dro_transformer.tables.table import Table, plain

# What the names of columns say, from the slowest to the fastest. Data may have the last ones too.
_ROLES = {
    "year": "year|yr|yyyy|jahr", "quarter": "quarter|qtr", "month": "month|monat|mo",
    "week": "week", "day": "day|dy|doy", "date": "date|datetime|.*timestamp|unix_?time",
    "hour": "hour|hr", "minute": "minute", "time": "time|step|position",
    "maybe": "t|ds|period|epoch|seconds?",
}  # fmt: skip
_SECONDS = {"week": 7 * DAY, "day": DAY, "date": DAY, "hour": 3600, "minute": 60}


class Time(NamedTuple):
    """The columns that order the rows, their values, and columns that only repeat the time."""

    columns: list[int]
    keys: list[Floats]
    line: Floats  # the keys as one number, on which gaps show
    spare: tuple[int, ...] = ()


def time_role(name: str) -> str:
    bare = re.sub(r"[(\[].*|_(s|ms|sec|utc)$", "", plain(name))
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, bare)), "")


def read_time(table: Table, columns: list[int]) -> Time:
    """Read the time from these columns, the slowest first."""
    keys, (months, seconds) = list[Floats](), np.zeros((2, len(table.frame)))
    for column in columns:
        times, in_seconds = read_times(table, column)
        role = time_role(table.names[column])
        if in_seconds and keys and role in ("quarter", "month"):
            months += np.round(times / (30.4 * DAY))
        elif in_seconds or len(columns) == 1:
            seconds += times
        elif role in ("year", "quarter", "month"):
            months += {"year": 12 * (times - 1970), "quarter": 3 * times - 3}.get(role, times - 1)
        elif role in ("hour", "time") and times.max() <= 2400:  # as in 18 or 1830
            seconds += 3600 * (times if times.max() <= 24 else times // 100 + times % 100 / 60)
        else:
            seconds += times * _SECONDS.get(role, 0)
        keys.append(times)
    return Time(columns, keys, seconds + months.astype("M8[M]").astype("M8[s]").astype(float))


def find_time(table: Table, free: list[int], owners: Ints) -> Time:
    """Find the time among the columns `free`: a date, and finer columns while rows still tie."""
    kinds = {
        column: kind_of(table, column, bool(time_role(table.names[column]))) for column in free
    }
    roles = _roles(table, kinds, owners)
    dates = [column for column in free if kinds[column] == "date"]
    parts = [c for role in _ROLES for c in roles if roles[c] == role and c not in dates]
    # A number that alone tells the rows apart, such as Unix seconds, outranks a calendar's parts.
    counts = [c for c in parts[1:] if roles[c] in ("date", "time") and _counts(table, c, owners)]
    columns = _best_date(table, dates) or counts[:1]
    found, dated = set(roles.values()), bool(columns)
    implied = {"quarter": "month" in found, "week": {"month", "day"} <= found, "year": dated}
    for column in parts:
        ties = count_ties(owners, *map(table.text, columns)) if columns else 1
        if not ties or implied.get(roles[column]):
            continue
        if not dated or count_ties(owners, *map(table.text, [*columns, column])) < ties:
            columns.append(column)
    time = read_time(table, columns)._replace(spare=(*dates, *parts))
    if columns and not dated and (kinds[columns[0]] or roles[columns[0]] in ("month", *_SECONDS)):
        rows = np.flatnonzero(owners == 0)
        steps = np.diff(time.keys[0][rows])
        if (steps < 0).sum() == 1 and steps.sum() < 0 < steps.max():
            text = "the time starts again. Add the date, or keep the order with position_column=''."
            raise table.fault(rows[steps.argmin() + 1], columns[0], text)
    return time


def sorted_rows(table: Table, owners: Ints, time: Time) -> Ints:
    """Return the rows by their label and then their time. None may repeat, and gaps are told."""
    order, numbers = np.lexsort([*time.keys[::-1], owners]), table.frame.index
    same = np.array([np.diff(key[order]) == 0 for key in (owners, *time.keys)])
    if time.keys and len(repeats := np.flatnonzero(same.all(axis=0))):
        first, second = order[repeats[0] : repeats[0] + 2]
        text = (
            f"{table.text(time.columns[-1])[second]!r} repeats that of row {numbers[first]} in the "
            "same sequence. Correct one, or name another position_column= or sequence_column=."
        )
        raise table.fault(second, time.columns[-1], text)
    steps = np.diff(time.line[order]) * same[0]
    ratio = steps.max() / np.median(steps[steps > 0]) if (steps > 0).any() else 1
    if table.layout.window and ratio > UNEVEN:
        table.warn(
            f"the step in {table.listing(time.columns)} to row {numbers[order[steps.argmax() + 1]]}"
            f" is {ratio:.3g} times the usual. Windows ignore such gaps."
        )
    return order


def count_ties(*keys: Array) -> int:
    """Return how many rows repeat an earlier row's keys."""
    import pandas as pd

    return int(pd.DataFrame(dict(enumerate(keys))).duplicated().sum())


def _roles(table: Table, kinds: dict[int, str], owners: Ints) -> dict[int, str]:
    """Return the roles of the columns. One whose name data may have too must run like a time."""
    roles = {c: time_role(table.names[c]) or "maybe" * (kinds[c] == "clock") for c in kinds}
    if "year" not in roles.values():
        roles = {c: roles[c] for c in roles if plain(table.names[c]) not in ("mo", "dy", "hr")}
    sure = "date" in kinds.values() or bool(set(roles.values()) - {"", "maybe"})
    for column in [c for c in roles if roles[c] == "maybe" and not (sure and kinds[c])]:
        name, (times, in_order) = table.names[column], _course(table, column, owners)
        even = not count_ties(owners, times) and longest_step(times) <= (1.01 if sure else UNEVEN)
        if not (even or times.min() > 1e9 or (in_order and not sure and name != "T")):
            del roles[column]
            if not sure:
                table.warn(f"{name!r} does not run like a time. If it is, give position_column=.")
    return roles


def _course(table: Table, column: int, owners: Ints) -> tuple[Floats, bool]:
    """Return a column's times, or zeros if it has none, and whether each series is in order."""
    if not kind_of(table, column) and not all(map(is_number, table.text(column))):
        return np.zeros(len(owners)), False
    times, order = read_times(table, column)[0], np.argsort(owners, kind="stable")
    steps = np.diff(times[order])[np.diff(owners[order]) == 0]
    return times, not ((steps > 0).any() and (steps < 0).any())


def _counts(table: Table, column: int, owners: Ints) -> bool:
    times, in_order = _course(table, column, owners)
    least = 366 if time_role(table.names[column]) == "date" else 1e8  # above any day or clock
    return not count_ties(owners, times) and (in_order or times.min() > least)


def _best_date(table: Table, dates: list[int]) -> list[int]:
    """Return the column of dates with a time's name, or else the finest, if that settles it."""
    named = [c for c in dates if time_role(table.names[c]) in ("date", "time", "maybe")] or dates
    sizes = [len(set(table.text(column))) for column in named]
    best = [column for column, size in zip(named, sizes, strict=True) if size == max(sizes)]
    for rival in best[1:]:
        first, other = (read_times(table, c)[0].argsort(kind="stable") for c in (best[0], rival))
        if (first != other).any():
            text = f"{table.names[best[0]]!r} has another order. Choose one as position_column=."
            raise table.fault(first[first != other][0], rival, text)
    return best[:1]
