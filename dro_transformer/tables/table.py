"""A table from any source, with the names and row numbers that its user sees."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dro_transformer._support import Array, InputError, warn
from dro_transformer.tables.layout import Layout, Names, listed
from dro_transformer.tables.spreadsheet import unguarded


def plain(name: str) -> str:
    """Return a column name without the case and spacing that do not tell names apart."""
    return "".join(unicodedata.normalize("NFKC", unguarded(name)).casefold().split())


@dataclass(frozen=True, eq=False)
class Table:
    """A DataFrame of text or floats, with numbered columns, and row numbers as its index."""

    source: str
    layout: Layout
    names: tuple[str, ...]
    frame: Any
    separator: str = ","
    blanks: tuple[int, ...] = ()  # rows between the others that hold only empty cells
    _texts: dict[int, Array] = field(default_factory=dict, init=False)

    def has(self, *names: str) -> bool:
        return {plain(name) for name in names} <= {plain(name) for name in self.names}

    def column(self, name: str, remedy: str = "") -> int:
        """Return the index of the one column of this name."""
        found = [index for index, own in enumerate(self.names) if plain(own) == plain(name)]
        if len(found) > 1:
            raise InputError(f"there are {len(found)} columns named {name!r}. Rename some.")
        if not found:
            raise InputError(f"there is no column {name!r}, only {self.listing()}. {remedy}")
        return found[0]

    def columns(self, names: Names, remedy: str) -> list[int]:
        """Return the named columns. Commas separate names, unless a column's name has them."""
        parts = ([name] if self.has(name) else name.split(",") for name in listed(names) if name)
        return [self.column(name, remedy) for part in parts for name in part]

    def titles(self, columns: list[int]) -> list[str]:
        return [unguarded(self.names[column]) for column in columns]

    def listing(self, columns: list[int] | None = None) -> str:
        names = self.names if columns is None else self.titles(columns)
        return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)

    def text(self, column: int) -> Array:
        """Return a column's cells as text, without the spaces around them."""
        if column not in self._texts:
            cells = self.frame[column].tolist()
            if self.frame[column].dtype != object:
                cells = [repr(number).removesuffix(".0").replace("nan", "") for number in cells]
            self._texts[column] = np.array([cell.strip() for cell in cells], dtype=object)
        return self._texts[column]

    def joined(self, columns: list[int], mark: str, rows: Array | slice = slice(None)) -> list[str]:
        return list(map(mark.join, zip(*(self.text(c)[rows] for c in columns), strict=True)))

    def fault(self, row: int | np.integer, column: int, text: str) -> InputError:
        """Return the error for one cell."""
        return InputError(f"row {self.frame.index[row]}, column {self.names[column]!r}: {text}")

    def warn(self, text: str) -> None:
        warn(f"{self.source}: {text}")
