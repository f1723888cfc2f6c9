"""A table's time: which columns hold it, how they are spelled, its gaps, and how it goes on."""

import re
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Array, Bools, Floats, InputError, Ints
from dro_transformer.data import name_key, windows_at
from dro_transformer.tables.table import Table, find_decimal_mark, is_number, parse_column

_DAY = 86_400
_UNEVEN = 1.5  # months and years differ in length by less
_WEEK, _YEAR = 7 * _DAY, 365.25 * _DAY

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
    r"^(.*?)(?:(?<!\d)((?:^\d{3,}|\d\d?)(?::\d\d?){1,2}(?:[.,]\d+)?(?: ?[ap]m\b)?|\d\d? ?[ap]m\b)"
    r" ?([a-z]{1,5}\b)? ?([-+]\d\d?:?(?:\d\d)?)?(?: - .*)?(.*))?$"
)  # the date, the clock, the zone's name, its offset, and the rest of the date
# As in 203102011830, 1.2.2031 18 and 1.2.2031 18.30.
_BARE_CLOCK = re.compile(r"^(\d{8}|\d+[-./]\d+[-./]\d+(?=[ t]))[ t]?(\d\d?)\.?(\d\d)?\.?(\d\d)?$")
_DATE_NUMBER = re.compile(r"(1[89]|20)\d\d(\.\d\d?|(\d\d){1,5}|\d{3})|\d\d?\.(1[89]|20)\d\d")
# What the names of columns say, from the slowest to the fastest. Data may have the last ones too.
_ROLES = {
    "year": "year|yr|yyyy|jahr", "quarter": "quarter|qtr", "month": "month|monat|mo",
    "week": "week", "day": "day|dy|doy", "date": "date|datetime|.*timestamp|unix_?time",
    "hour": "hour|hr", "minute": "minute", "time": "time|step|position",
    "maybe": "t|ds|period|epoch|seconds?",
}  # fmt: skip
_SECONDS = {"week": 7 * _DAY, "day": _DAY, "date": _DAY, "hour": 3600, "minute": 60}


class Time(NamedTuple):
    """The columns that order the rows, their values, and columns that only repeat the time."""

    columns: list[int]
    keys: list[Floats]
    line: Floats  # the keys as one number, on which gaps show
    kind: str  # "date" or "clock" if the line counts seconds from 1970 or 0:00, "number" or ""
    spare: tuple[int, ...] = ()


def _time_kind(table: Table, column: int, named: bool = True) -> str:
    """Return what most of a column holds: "date", "clock", "cycle" (such as months) or "".

    Numbers like 2031.7 pass for dates only in a column that is `named` like a time.
    """
    sample = table.sample(column)
    least = 0.99 if all(map(is_number, sample)) else 0.51
    styles = {s for s, times in _parsed_times(sample).items() if np.isfinite(times).mean() >= least}
    if styles - {*_CYCLES}:
        return "date" if named or not re.fullmatch(r"\d{4}\.\d+", sample[0]) else ""
    return "clock" if "" in styles else "cycle" if styles else ""


def _read_times(table: Table, column: int) -> tuple[Floats, str]:
    """Return each row's time in seconds and its format, or the cells' numbers and "number".

    Of the formats that fit every cell, those count in which the rows are in order, and then those
    with even steps. If these still differ on the order of the rows, the column is refused.
    """
    import pandas as pd

    parts = [(_parsed_times(cells), np.full(len(cells), np.nan)) for cells in table.blocks(column)]
    styles = dict.fromkeys(style for part, _ in parts for style in part)
    parses = {s: np.concatenate([part.get(s, none) for part, none in parts]) for s in styles}
    for style, times in parses.items():
        if "%y" in style and np.nanmin(times) < 0 and np.nanmax(times) > 98 * _YEAR:
            # The years pass from 68 to 69, so the century changes at their widest gap instead.
            known = np.unique(times[np.isfinite(times)])
            times[times > known[np.diff(known).argmax()]] -= 100 * _YEAR
    if any(map(is_number, sample := table.sample(column))) and "%m %Y" not in parses:
        others = range(len(table.names)) if re.search("[.,]", "".join(sample)) else ()
        parses["number"] = parse_column(table, column, find_decimal_mark(table, [column, *others]))
    if not (whole := [style for style, times in parses.items() if np.isfinite(times).all()]):
        row = np.argmax(min([*map(np.isnan, parses.values()), np.ones(len(table))], key=np.sum))
        text = (
            f"{table.cell(column, row)[:40]!r} is neither a number nor a date in the column's "
            "style. Write it like 3 or 2024-01-31, remove the row if it is not data, or name "
            "another position_column= ('' takes the rows as they come)."
        )
        raise table.fault(row, column, text)
    if not whole[1:]:
        return parses[whole[0]], whole[0]
    order, met = table.layout.date_order or "", {s: pd.unique(parses[s]) for s in whole}
    for is_likelier in (
        lambda style: "%H" not in style,
        lambda style: (re.sub("[% ]", "", style.lower()).replace("b", "m") or "?") in order,
        lambda style: abs(np.sign(np.diff(met[style])).sum()) == len(met[style]) - 1,
        lambda style: len(met[style]) > 4 and _longest_step(met[style], np.min) <= _UNEVEN,
    ):
        whole = list(filter(is_likelier, whole)) or whole
    first, *rivals = (np.argsort(parses[style], kind="stable") for style in whole)
    if differing := [row for rival in rivals for row in first[rival != first][:1]]:
        text = (
            f"{table.cell(column, differing[0])!r} could have the day or the month first, or the "
            "year, which changes the order of the rows. Give date_order= as dmy, mdy or ymd."
        )
        raise table.fault(differing[0], column, text)
    style = min(whole, key=lambda style: _longest_step(met[style]))
    return parses[style], style


def _longest_step(times: Floats, unit: Any = np.median) -> float:
    """Return the longest step between distinct times, as a multiple of the steps' `unit`."""
    steps = np.diff(np.unique(times))
    return float(steps.max() / unit(steps)) if len(steps) else 1.0


def _parsed_times(cells: list[str]) -> dict[str, Floats]:
    """Parse cells as times in each format that some of them fit. Return the seconds, or NaN."""
    import pandas as pd

    sample = cells[:: len(cells) // 16 + 1]
    if all(is_number(cell) and not _DATE_NUMBER.fullmatch(cell) for cell in sample):
        return {}
    places, cells = pd.factorize(np.array(cells, object))
    text = pd.Series(cells, dtype=object)
    iso = not is_number(cells[0]) and min(map(len, cells)) > 7  # or a bare year would pass
    if iso and np.isfinite(times := _seconds(text, "ISO8601")).all():
        return {_DATES[0]: times[places]}
    parts = text.str.lower().str.replace(_BARE_CLOCK, _with_colons, regex=True).str.extract(_STAMP)
    date, clock, zone, offset, rest = (part.fillna("") for _, part in parts.items())
    seconds = _clock_seconds(clock + offset, zone) + np.where(text == "", np.nan, 0)
    codes, dates = pd.factorize(date + " " + rest)
    for pattern, replacement in _REWRITES:
        dates = dates.str.replace(re.compile(pattern), replacement, regex=True)
    dates, parses = dates.str.split().str.join(" "), {}
    counts = {len(date.split()) for date in dates}
    for style in (style for style in [*_DATES, *_CYCLES] if len(style.split()) in counts):
        own, form = (dates, style) if style in _DATES else (dates + " 1970", f"{style} %Y")
        if np.isfinite(_seconds(own[:: len(own) // 16 + 1], form)).any():
            parses[style] = (_seconds(own, form)[codes] + seconds)[places]
    return parses


def _clock_seconds(clocks: Any, zones: Any) -> Floats:
    """Return the seconds since midnight, and NaN in a zone that differs from the column's.

    The hours may pass 23, as in 24:00 or an elapsed time.
    """
    codes, distinct = clocks.factorize()
    hours = distinct.str.extract(r"^(\d+):", expand=False).fillna("0").astype(int).to_numpy()
    distinct = distinct.str.replace(r"^\d+(?=:)", lambda h: f"{int(h[0]) % 24:02}", regex=True)
    seconds = (_seconds("1970-01-01 " + distinct, "mixed") + hours // 24 * _DAY)[codes]
    # Only differences count, so a zone's name need only say whether it is summer time.
    summer = zones.str.fullmatch(r"\w*dt|[cemw]es[tz]|bst|dst").to_numpy(bool)
    for season in (summer, ~summer):
        if (names := zones[season & (zones != "")]).nunique() > 1:
            seconds[names.index[names != names.mode()[0]]] = np.nan
    return np.asarray(seconds - 3600 * summer)


def _with_colons(match: re.Match[str]) -> str:
    """Write a match of `_BARE_CLOCK` as a date and hours:minutes:seconds."""
    return f"{match[1]} {match[2]}:{match[3] or '00'}:{match[4] or '00'}"


def _seconds(cells: Any, style: str) -> Floats:
    """Return the seconds since 1970 of each cell in this format, or NaN."""
    import pandas as pd

    times = pd.DatetimeIndex(pd.to_datetime(cells, format=style, errors="coerce", utc=True))
    return np.array((times - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds(), float)


def time_role(name: str) -> str:
    """Return the part of the time that a column's name stands for, such as "month", or ""."""
    bare = re.sub(r"[(\[].*|_(s|ms|sec|utc)$", "", name_key(name))
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, bare)), "")


def read_time(table: Table, columns: list[int]) -> Time:
    """Read the time from these columns, the slowest first."""
    if not columns:
        return Time([], [], np.broadcast_to(0.0, len(table)), "")
    keys, kind = list[Floats](), ""
    months, seconds = np.zeros(len(table)), np.zeros(len(table))
    for column in columns:
        times, style = _read_times(table, column)
        role, in_seconds = time_role(table.names[column]), style != "number"
        if not keys and (style in _DATES or (role == "year" and columns[1:])):
            kind = "date"
        elif len(columns) == 1:
            kind = {"": "clock", "number": "number"}.get(style, "")
        if in_seconds and keys and role in ("quarter", "month"):
            months += np.round(times / (30.4 * _DAY))
        elif in_seconds or len(columns) == 1:
            seconds += times
        elif role in ("year", "quarter", "month"):
            months += {"year": 12 * (times - 1970), "quarter": 3 * times - 3}.get(role, times - 1)
        elif role in ("hour", "time") and times.max() <= 2400:  # as in 18 or 1830
            seconds += 3600 * (times if times.max() <= 24 else times // 100 + times % 100 / 60)
        else:
            seconds += times * _SECONDS.get(role, 0)
        keys.append(times)
    seconds += months.astype("M8[M]").astype("M8[s]").view(np.int64)
    return Time(columns, keys, seconds if columns[1:] else keys[0], kind)


def find_time(table: Table, free: list[int], owners: Ints) -> Time:
    """Find the time among the columns `free`: a date, and finer columns while rows still tie."""
    kinds = {
        column: _time_kind(table, column, bool(time_role(table.names[column]))) for column in free
    }
    roles = _time_roles(table, kinds, owners)
    dates = [column for column in free if kinds[column] == "date"]
    parts = [c for role in _ROLES for c in roles if roles[c] == role and c not in dates]
    # A number that alone tells the rows apart, such as Unix seconds, outranks a calendar's parts.
    counts = [c for c in parts[1:] if roles[c] in ("date", "time") and _is_stamp(table, c, owners)]
    columns = _main_date_column(table, dates) or counts[:1]
    found, dated = set(roles.values()), bool(columns)
    implied = {"quarter": "month" in found, "week": {"month", "day"} <= found, "year": dated}
    for column in parts:
        ties = count_ties(owners, *map(table.hashes, columns)) if columns else 1
        if not ties or implied.get(roles[column]):
            continue
        if not dated or count_ties(owners, *map(table.hashes, [*columns, column])) < ties:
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
    """Return the rows by their label and then their time, which may not repeat."""
    order, repeats = _sorted_with_ties(owners, *time.keys)
    if time.keys and repeats.any():
        first, second = order[repeats.argmax() :][:2]
        text = (
            f"{table.cell(time.columns[-1], second)!r} repeats that of row "
            f"{table.row_numbers[first]} in the same sequence. Correct one, or name another "
            "position_column= or sequence_column=."
        )
        raise table.fault(second, time.columns[-1], text)
    return order


def count_ties(*keys: Array) -> int:
    """Return how many rows repeat an earlier row's keys."""
    return int(_sorted_with_ties(*keys)[1].sum())


def _sorted_with_ties(*keys: Array) -> tuple[Array, Bools]:
    """Return the order of the rows by these keys, and whether each ties with the next in it."""
    order = np.lexsort(keys[::-1]).astype(np.int32)
    return order, np.all([np.diff(key[order]) == 0 for key in keys], axis=0)


def _usual_steps(line: Floats, owners: Ints) -> Floats:
    """Return the median step of each series, whose times stand together and in order."""
    real = (np.diff(owners) == 0) & (line[1:] > line[:-1])
    steps, owners, count = np.diff(line)[real], owners[1:][real], owners[-1] + 1
    if not len(steps):
        return np.ones(count)
    # The mean of each series' two middle steps. pandas' groupby takes a file's size more memory.
    steps, ends = steps[np.lexsort([steps, owners])], owners.searchsorted(np.arange(count + 1))
    medians = steps[(ends[:-1] + ends[1:] - [[1], [0]]).clip(0, 2 * len(steps) - 1) // 2].mean(0)
    return np.asarray(np.where(np.diff(ends), medians, np.median(medians[np.diff(ends) > 0])))


def find_gaps(table: Table, time: Time, order: Ints, owners: Ints) -> Bools:
    """Return which of the sorted rows follow a gap in their series, and warn of the gaps.

    A gap is a step of over 1.5 times the usual one that is no regular pause. If the steps are
    mostly uneven, it takes 10 times. Without a time, a gap is a row of empty cells.
    """
    inner = np.diff(owners) == 0
    if not time.keys:  # a text with a blank line after every row has no gaps
        gaps = inner & np.isin(order[1:], table.after_blanks)
        gaps &= len(order) < 3 or not gaps[inner].all()
        cause = "follows a blank row"
    else:
        ratios = inner / _usual_steps(line := time.line[order], owners)[owners[1:]]
        ratios *= np.diff(line)
        even = (
            2 * np.count_nonzero((ratios > 0.75) & (ratios < 1.25)) >= np.count_nonzero(ratios) - 1
        )
        if not even:
            table.warn(
                f"the steps in {table.listing(time.columns)} are uneven, but count as equal."
            )
        gaps = ratios > (_UNEVEN if even else 10)
        gaps[gaps] = ~_are_pauses(line, np.flatnonzero(gaps), ratios[gaps].round(), time.kind)
        cause = f"is {ratios[gaps][:1].sum():.3g} times the usual step after the row before it"
    if gaps.any():
        row = table.row_numbers[order[gaps.argmax() + 1]]
        remedy = " To ignore them, give position_column=''." * bool(time.keys)
        table.warn(f"row {row} {cause}. No window crosses gaps ({gaps.sum():,} in all).{remedy}")
    return np.append(False, gaps)


def _are_pauses(line: Floats, places: Ints, sizes: Floats, kind: str) -> Bools:
    """Return which long steps, of these `sizes` from these `places`, are regular pauses.

    Those are weekends in data that has none, and steps of one size that recur at one interval.
    """
    before, after = line[places], line[places + 1]
    pauses = np.zeros(len(places), bool)
    if kind == "date" and (_weekday(line) < 5).all():
        pauses = (_weekday(before) == 4) & (_weekday(after) == 0) & (after - before < 4 * _DAY)
    distinct, counts = np.unique(sizes, return_counts=True)
    for size in distinct[counts > 2]:
        step = np.median((after - before)[own := sizes == size]) / size
        intervals = np.round(np.diff(np.unique(before[own])) / step)
        repeats = np.unique(intervals[intervals > size], return_counts=True)[1].max(initial=0)
        pauses |= own & (repeats >= max(2, len(intervals) / 2))
    return pauses


def _weekday(seconds: Floats) -> Floats:
    """Return 0 for a Monday and 6 for a Sunday."""
    return (seconds // _DAY + 3) % 7


def season_length(time: Time, rows: Ints) -> int | None:
    """Return the usual number of a series' `rows` in a day, else in a week, else in a year."""
    if time.kind != "date" or len(rows) < 2:
        return None
    step = np.median(np.diff(line := time.line[rows]))
    cycle = next((cycle for cycle in (_DAY, _WEEK, _YEAR) if cycle > _UNEVEN * step), np.inf)
    if not len(starts := line[line + cycle <= line[-1] + step]):
        return None
    return int(np.median(np.searchsorted(line, starts + cycle - step / 2) - np.arange(len(starts))))


def forecast_times(
    table: Table, time: Time, order: Ints, owners: Ints, cuts: Ints, starts: Ints, horizon: int
) -> Array:
    """Return the time, as text, that each token of the windows at `starts` forecasts.

    The rows in their `order` have unbroken stretches that begin at `cuts`. Each is continued for
    `horizon` steps. Times with an offset are written in UTC.
    """
    line, parts = time.line[order], []
    usual, firsts = _usual_steps(line, owners), np.searchsorted(owners, owners[cuts])
    for first, cut, end in zip(firsts, cuts, [*cuts[1:], len(line)], strict=True):
        parts += [
            line[cut:end],
            _later_times(line[first:end], usual[owners[cut]], horizon, time.kind),
        ]
    zoned = re.search(r":\d\d[.\d]* ?(Z|UTC|[-+]\d[\d:]*)$", table.cell(time.columns[-1], 0))
    texts = _time_text(np.concatenate(parts), time.kind, bool(zoned))
    added = horizon * (np.searchsorted(cuts, starts, "right") - 1)  # to the stretches before
    return windows_at(texts, starts + added + horizon, table.layout.window or 0)


def _later_times(line: Floats, step: float, count: int, kind: str) -> Floats:
    """Return the `count` times that follow a series' `line`.

    Dates go on by calendar months if the `step` is that long. Otherwise they skip the times of the
    week that the series never has, if it spans a week.
    """
    import pandas as pd

    if kind == "date" and step >= 28 * _DAY:
        last, months = pd.Timestamp(line[-1], unit="s"), round(12 * step / _YEAR)
        shift = pd.offsets.MonthEnd if last.is_month_end else lambda n: pd.DateOffset(months=n)
        return np.array([(last + shift(months * n)).timestamp() for n in range(1, count + 1)])
    ahead = np.arange(1, count + 1)
    if kind == "date" and _DAY % step == 0 and line[-1] - line[0] >= _WEEK:
        slots = round(_WEEK / step)
        used = np.unique((np.round((line - line[-1]) / step) - 1) % slots) + 1
        ahead = used[(ahead - 1) % len(used)] + (ahead - 1) // len(used) * slots
    return np.asarray(line[-1] + step * ahead)


def _time_text(times: Floats, kind: str, zoned: bool) -> Array:
    """Write times as numbers, clock times, or the shortest exact ISO dates, in UTC if `zoned`."""
    if kind != "date":
        write = clock_text if kind == "clock" else "{:.13g}".format
        return np.array([write(time) for time in times], object)
    dates: Any = np.round(1000 * times).astype("M8[ms]")
    units: list[Any] = ["D", "m", "s", "ms"]
    unit = next(unit for unit in units[zoned:] if (dates.astype(f"M8[{unit}]") == dates).all())
    return np.asarray(np.datetime_as_string(dates, unit, "UTC" if zoned else "naive"), object)


def clock_text(seconds: float) -> str:
    """Write a time of day, or an elapsed time, as hours:minutes:seconds."""
    minutes, rest = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest / 1000:06.3f}".removesuffix(".000")


def _time_roles(table: Table, kinds: dict[int, str], owners: Ints) -> dict[int, str]:
    """Return the part of the time that each column stands for, by its name: see `time_role`.

    A name that data could have too, such as "t", counts only if its values behave like a time.
    """
    roles = {c: time_role(table.names[c]) or "maybe" * (kinds[c] == "clock") for c in kinds}
    if "year" not in roles.values():
        roles = {c: roles[c] for c in roles if name_key(table.names[c]) not in ("mo", "dy", "hr")}
    sure = "date" in kinds.values() or bool(set(roles.values()) - {"", "maybe"})
    for column in [c for c in roles if roles[c] == "maybe" and not (sure and kinds[c])]:
        name, (times, in_order) = table.names[column], _times_and_order(table, column, owners)
        even = not count_ties(owners, times) and _longest_step(times) <= (1.01 if sure else _UNEVEN)
        if not (even or times.min() > 1e9 or (in_order and not sure and name != "T")):
            del roles[column]
            if not sure and name != "T" and not count_ties(owners, times):
                raise unordered_time(table, column, "is named like a time")
    return roles


def unordered_time(table: Table, column: int, sign: str) -> InputError:
    """Return the error for a column that shows this `sign` of being the time, but does not rise."""
    name = table.names[column]
    return InputError(
        f"{name!r} {sign}, but does not rise from row to row. Give position_column={name!r} to "
        "sort the rows by it, or position_column='' to take them as they come."
    )


def _times_and_order(table: Table, column: int, owners: Ints) -> tuple[Floats, bool]:
    """Return a column's times, or zeros if it has none, and whether each series is in order."""
    if not _time_kind(table, column) and not all(map(is_number, table.sample(column))):
        return np.zeros(len(owners)), False
    times, order = _read_times(table, column)[0], np.argsort(owners, kind="stable")
    steps = np.diff(times[order])[np.diff(owners[order]) == 0]
    return times, not ((steps > 0).any() and (steps < 0).any())


def _is_stamp(table: Table, column: int, owners: Ints) -> bool:
    """Return whether a column of numbers orders the rows alone, as Unix seconds do."""
    times, in_order = _times_and_order(table, column, owners)
    least = 366 if time_role(table.names[column]) == "date" else 1e8  # above any day or clock
    return not count_ties(owners, times) and (in_order or times.min() > least)


def _main_date_column(table: Table, dates: list[int]) -> list[int]:
    """Pick the column of dates that orders the rows: one named like a time, and the finest."""
    named = [c for c in dates if time_role(table.names[c]) in ("date", "time", "maybe")] or dates
    if not named[1:]:
        return named
    sizes = [len(np.unique(table.hashes(column))) for column in named]
    best = [column for column, size in zip(named, sizes, strict=True) if size == max(sizes)]
    for rival in best[1:]:
        first, other = (_read_times(table, c)[0].argsort(kind="stable") for c in (best[0], rival))
        if (first != other).any():
            text = f"{table.names[best[0]]!r} has another order. Choose one as position_column=."
            raise table.fault(first[first != other][0], rival, text)
    return best[:1]
