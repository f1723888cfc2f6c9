"""A table's time."""

import re
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.tables.numbers import find_decimal_mark, is_number, parse_column
from dro_transformer.tables.table import Table, plain

DAY = 86_400
UNEVEN = 1.5  # months and years differ in length by less

# Formats for a date whose words and numbers stand apart by one space.
_DATES = [
    "%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%d %b %Y", "%d %b %y",
    "%b %d %Y", "%b %d %y", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y", "%b %y", "%Y %b", "%y %b",
    "%G w %V %u", "%Y%j",
]  # fmt: skip
_CYCLES = ["", "%b", "%b %d", "%d %b", "%H %M %S"]  # without a year
_REWRITES: list[tuple[str, Any]] = [
    (r"^(\d{4})(\d\d)(\d\d)? *$", r"\1 \2 \3"),
    (r"\d+|[a-z]+", r" \g<0> "),
    (r"[^a-z\d]+|(?<=[a-z]{3})[a-z]+", " "),
    (r"\b(mon|tue|wed|thu|fri|sat|sun|st|nd|rd|th|of|at|t|m)\b", ""),
    (r"q +0?([1-4])\b|\b([1-4]) +q", lambda q: ["jan", "apr", "jul", "oct"][int(q[1] or q[2]) - 1]),
    (r"(w +\d+) *$", r"\1 1"),
]
_STAMP = (
    r"^(.*?)(?:(?<!\d)(\d\d?(?::\d\d?){1,2}(?:[.,]\d+)?(?: ?[ap]m\b)?|\d\d? ?[ap]m\b)"
    r" ?([a-z]{1,5}\b)? ?([-+]\d\d?:?(?:\d\d)?)?(?: - .*)?(.*))?$"
)  # the date, the clock, the zone's name, its offset, and the rest of the date
# As in 203102011830, 1.2.2031 18 and 1.2.2031 18.30.
_BARE_CLOCK = re.compile(r"^(\d{8}|\d+[-./]\d+[-./]\d+(?=[ t]))[ t]?(\d\d?)\.?(\d\d)?\.?(\d\d)?$")
_DATE_NUMBER = re.compile(r"(1[89]|20)\d\d(\.\d\d?|(\d\d){1,5}|\d{3})|\d\d?\.(1[89]|20)\d\d")


def kind_of(table: Table, column: int, named: bool = True) -> str:
    """Return what most of a column holds: "date", "clock", "cycle" (such as months) or "".

    Numbers like 2031.7 pass for dates only in a column that is `named` like a time.
    """
    cells = table.frame[column].to_numpy()
    sample = [str(cell).strip() for cell in cells[:: len(cells) // 16 + 1]]
    if table.frame[column].dtype != object:
        sample = [cell.removesuffix(".0") for cell in sample]
    least = 0.99 if all(map(is_number, sample)) else 0.51
    styles = {s for s, times in _readings(sample).items() if np.isfinite(times).mean() >= least}
    if styles - {*_CYCLES}:
        return "date" if named or not re.fullmatch(r"\d{4}\.\d+", sample[0]) else ""
    return "clock" if "" in styles else "cycle" if styles else ""


def read_times(table: Table, column: int) -> tuple[Floats, bool]:
    """Return each row's time, and whether it is in seconds and not the cell's own number.

    Of the formats that fit every cell, those count in which the rows are in order, and then those
    with even steps. If these still differ on the order of the rows, the column is refused.
    """
    import pandas as pd

    codes, cells = pd.factorize(table.text(column))
    readings, order = _readings(cells), table.layout.date_order or ""
    if any(map(is_number, cells[:16])) and "%m %Y" not in readings:
        marked = [column, *range(len(table.names))] if re.search("[.,]", "".join(cells)) else []
        numbers = parse_column(table, column, find_decimal_mark(table, marked))
        readings["number"] = numbers[np.unique(codes, return_index=True)[1]]
    if not (whole := [style for style, times in readings.items() if np.isfinite(times).all()]):
        row = np.argmax(
            min([*(np.isnan(t[codes]) for t in readings.values()), codes >= 0], key=np.sum)
        )
        text = (
            f"{cells[codes[row]][:40]!r} is neither a number nor a date in the column's style. "
            "Write it like 3 or 2024-01-31, remove the row if it is not data, or name another "
            "position_column= ('' takes the rows as they come)."
        )
        raise table.fault(row, column, text)
    for is_likelier in (
        lambda style: "%H" not in style,
        lambda style: (re.sub("[% ]", "", style.lower()).replace("b", "m") or "?") in order,
        lambda style: abs(np.sign(np.diff(readings[style])).sum()) == len(cells) - 1,
        lambda style: len(cells) > 4 and longest_step(readings[style], np.min) <= UNEVEN,
    ):
        whole = list(filter(is_likelier, whole)) or whole
    first, *others = (np.argsort(readings[style], kind="stable") for style in whole)
    if differing := [index for other in others for index in first[other != first][:1]]:
        text = (
            f"{cells[differing[0]]!r} could have the day or the month first, or the year, which "
            "changes the order of the rows. Give date_order= as dmy, mdy or ymd."
        )
        raise table.fault(np.argmax(codes == differing[0]), column, text)
    style = min(whole, key=lambda style: longest_step(readings[style]))
    return readings[style][codes], style != "number"


def longest_step(times: Floats, unit: Any = np.median) -> float:
    """Return the longest step between distinct times, as a multiple of the steps' `unit`."""
    steps = np.diff(np.unique(times))
    return float(steps.max() / unit(steps)) if len(steps) else 1.0


def _readings(cells: Array | list[str]) -> dict[str, Floats]:
    """Return the seconds, or NaN, in each format that some of the cells have."""
    import pandas as pd

    sample = cells[:: len(cells) // 16 + 1]
    if all(is_number(cell) and not _DATE_NUMBER.fullmatch(cell) for cell in sample):
        return {}
    text = pd.Series(cells, dtype=object)
    iso = not is_number(cells[0]) and min(map(len, cells)) > 7  # or a bare year would pass
    if iso and np.isfinite(times := _seconds(text, "ISO8601")).all():
        return {"ISO8601": times}
    parts = text.str.lower().str.replace(_BARE_CLOCK, _with_colons, regex=True).str.extract(_STAMP)
    date, clock, zone, offset, rest = (part.fillna("") for _, part in parts.items())
    seconds = _clock_seconds(clock + offset, zone) + np.where(text == "", np.nan, 0)
    codes, dates = pd.factorize(date + " " + rest)
    for pattern, replacement in _REWRITES:
        dates = dates.str.replace(re.compile(pattern), replacement, regex=True)
    dates, readings = dates.str.split().str.join(" "), {}
    counts = {len(date.split()) for date in dates}
    for style in (style for style in [*_DATES, *_CYCLES] if len(style.split()) in counts):
        own, form = (dates, style) if style in _DATES else (dates + " 1970", f"{style} %Y")
        if np.isfinite(_seconds(own[:: len(own) // 16 + 1], form)).any():
            days = _seconds(own, form)
            if "%y" in style and np.nanmin(days) < 0 and np.nanmax(days) > 98 * 365 * DAY:
                # The years pass from 68 to 69, so the century changes at their widest gap instead.
                known = np.unique(days[np.isfinite(days)])
                days[days > known[np.diff(known).argmax()]] -= 36_525 * DAY
            readings[style] = days[codes] + seconds
    return readings


def _clock_seconds(clocks: Any, zones: Any) -> Floats:
    """Return the seconds since midnight, and NaN in a zone that differs from the column's."""
    codes, distinct = clocks.str.replace("^24:", "00:", regex=True).factorize()
    seconds = _seconds("1970-01-01 " + distinct, "mixed")[codes]
    # Only differences count, so a zone's name need only say whether it is summer time.
    summer = zones.str.fullmatch(r"\w*dt|[cemw]es[tz]|bst|dst").to_numpy(bool)
    for season in (summer, ~summer):
        if (names := zones[season & (zones != "")]).nunique() > 1:
            seconds[names.index[names != names.mode()[0]]] = np.nan
    return np.asarray(seconds + DAY * clocks.str.startswith("24:").to_numpy(bool) - 3600 * summer)


def _with_colons(match: re.Match[str]) -> str:
    return f"{match[1]} {match[2]}:{match[3] or '00'}:{match[4] or '00'}"


def _seconds(cells: Any, style: str) -> Floats:
    import pandas as pd

    times = pd.DatetimeIndex(pd.to_datetime(cells, format=style, errors="coerce", utc=True))
    return np.array((times - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds(), float)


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
