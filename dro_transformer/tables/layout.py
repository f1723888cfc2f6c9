"""The options that say which columns of a table hold what."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dro_transformer._support import one_of

SEQUENCE, POSITION, WEIGHT = "sequence", "position", "sample_weight"

Names = str | Sequence[str] | None
Codes = float | str | Sequence[float | str] | None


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
    missing: Codes = None
    date_order: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        one_of(self.decimal or ".", "decimal", (".", ","))
        one_of(self.date_order or "dmy", "date_order", ("dmy", "mdy", "ymd"))

    @property
    def codes(self) -> tuple[str, ...] | None:
        return None if self.missing is None else listed(self.missing)


def listed(value: Codes) -> tuple[str, ...]:
    """Return an option that takes one value or several, as text."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return () if value is None else tuple(map(str, value if several else [value]))  # type: ignore[arg-type]


def names_or_numbers(names: Sequence[str] | None, prefix: str, count: int) -> tuple[str, ...]:
    """Return the user's names, or else ones like x1, x2."""
    return tuple(names or (f"{prefix}{index + 1}" for index in range(count)))
