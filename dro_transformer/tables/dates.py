"""One column that puts rows in order: numbers, dates or times of day."""

import re
from typing import Any

import numpy as np

from dro_transformer._support import Array, Floats
from dro_transformer.tables.numbers import find_decimal_mark, is_number, parse_column
from dro_transformer.tables.table import Table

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
