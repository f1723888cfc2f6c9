"""Which columns of a table hold what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dro_transformer._support import InputError, one_of, warn
from dro_transformer.data.tables.numbers import DECIMAL_MARKS
from dro_transformer.data.tables.table import Table, looks_like_number, plain

SEQUENCE, POSITION, WEIGHT = "sequence", "position", "sample_weight"
# The columns that order a series unless one is named, from the slowest to the fastest.
TIME_NAMES = (
    "year", "quarter", "month", "week", "day", "date", "datetime", "timestamp", "hour", "minute",
    "time", "t", "step", POSITION,
)  # fmt: skip
_DATE = re.compile(r"\d{4}[-/]\d\d|\d\d?([-/.])\d\d?\1\d{4}")

Names = str | Sequence[str] | None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The options of `read_dataset`."""

    columns: Names = None
    targets: Names = None
    sequence_column: str | None = None
    position_column: str | None = None
    decimal: str | None = None
    window: int | None = None
    horizon: int | None = None
    stride: int | None = None

    def __post_init__(self) -> None:
        if self.decimal is not None:
            one_of(self.decimal, "decimal", DECIMAL_MARKS)

    @property
    def expected(self) -> list[str]:
        """The names by which the header row is known."""
        keys = [self.sequence_column, self.position_column]
        if self.window is None:
            keys += [SEQUENCE, POSITION, "x1", "y1"]
        return [name for name in (*self._value_names, *keys) if name]

    def input_columns(self, table: Table) -> list[int]:
        if self.columns or self.window is None:
            return _chosen(table, self.columns, "x", "--columns")
        times = self.time_columns(table)
        others = [column for column in range(len(table.names)) if column not in times]
        numeric = [
            column
            for column in others
            if table.names[column] and any(map(looks_like_number, table.cells[:, column]))
        ]
        if not numeric:
            raise InputError(
                f"{table.path} has no column of numbers besides its time. {table.listing} Name "
                "the series with --columns."
            )
        if unused := [table.names[column] for column in others if column not in numeric]:
            warn(
                f"The columns {unused} of {table.path} lack a name or numbers, and are left out. "
                "To choose the columns, give --columns."
            )
        return numeric

    def target_columns(self, table: Table, inputs: list[int]) -> list[int]:
        if self.targets or self.window is None:
            return _chosen(table, self.targets, "y", "--targets")
        return inputs

    def label_column(self, table: Table) -> int:
        remedy = (
            "Name the one that tells sequences apart with --sequence-column, or cut one series "
            "into sequences with --window."
        )
        return table.column(self.sequence_column or SEQUENCE, remedy)

    def time_columns(self, table: Table) -> list[int]:
        """Return the columns that order the rows. With none, they are taken as they come."""
        if self.position_column == "":
            return []
        remedy = "Name the one that orders the rows with --position-column ('' for none)."
        if self.position_column or self.window is None:
            return [table.column(self.position_column or POSITION, remedy)]
        values = set(map(plain, self._value_names))
        named = [table.column(n, remedy) for n in TIME_NAMES if table.has(n) and n not in values]
        return named or [c for c, cell in enumerate(table.cells[0]) if _DATE.match(cell)][:1]

    @property
    def _value_names(self) -> list[str]:
        names = _listed(self.columns, self.targets)
        return [*names, *(part for name in names for part in name.split(","))]


def names_or_numbers(names: Sequence[str] | None, prefix: str, count: int) -> tuple[str, ...]:
    """Return the user's names, or else ones like x1, x2."""
    return tuple(names or (f"{prefix}{index + 1}" for index in range(count)))


def _listed(*values: Names) -> list[str]:
    return [n for value in values for n in ([value] if isinstance(value, str) else value or ())]


def _chosen(table: Table, names: Names, letter: str, option: str) -> list[int]:
    """Return the named columns, or else those numbered like x1, x2. Commas separate names."""
    if names:
        single = [
            n for name in _listed(names) for n in ([name] if table.has(name) else name.split(","))
        ]
        return [table.column(name, f"Check {option}.") for name in single]
    found = (re.fullmatch(rf"{letter}_?(\d*)", plain(name)) for name in table.names)
    numbered = sorted((int(match[1] or 1), match[0]) for match in found if match)
    if not numbered:
        raise InputError(
            f"{table.path} has no columns {letter}1, {letter}2, ... {table.listing} Name the right "
            f"ones with {option}."
        )
    columns = [table.column(name, "") for _, name in numbered]
    first = min(numbered[0][0], 1)
    if [number for number, _ in numbered] != list(range(first, first + len(numbered))):
        raise InputError(
            f"The numbers of the columns {[name for _, name in numbered]} in {table.path} skip "
            f"or repeat. Add the missing column, or name the right ones with {option}."
        )
    return columns
