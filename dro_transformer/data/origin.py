"""Where a choice came from, which decides what may be certified about a model."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Fingerprints = NDArray[np.uint64]

# Fixed without the data, of unknown origin (arrays that the user passed), or chosen from the data.
Origin = Literal["fixed", "unknown", "chosen"]
ORIGINS: tuple[Origin, ...] = ("fixed", "unknown", "chosen")


def combined_origin(origins: Iterable[Origin]) -> Origin:
    """Return the origin of something made from several parts: that of the least independent."""
    return max(origins, key=ORIGINS.index)


@dataclass(frozen=True, eq=False)
class Seen:
    """The data that steered a choice: a hash of each sample, and of each stretch of a series.

    Those hashes are of values rounded to float32. `exact` has one of all the digits of each sample,
    unless some were recorded without.
    """

    samples: Fingerprints = field(default_factory=lambda: np.empty(0, np.uint64))
    stretches: Fingerprints = field(default_factory=lambda: np.empty(0, np.uint64))
    exact: Fingerprints | None = None

    def __or__(self, other: "Seen") -> "Seen":
        """Append what is new in `other`. Order and repeats stay, as the hold-out check needs."""
        if other is self or not len(other.samples):
            return self
        if not len(self.samples):
            return other
        if self.exact is None or other.exact is None:
            new, exact = ~np.isin(other.samples, self.samples), None
        else:
            new = ~np.isin(other.exact, self.exact)
            exact = np.append(self.exact, other.exact[new])
        stretches = np.union1d(self.stretches, other.stretches)
        return Seen(np.append(self.samples, other.samples[new]), stretches, exact)

    def __getitem__(self, rows: slice) -> "Seen":
        exact = None if self.exact is None else self.exact[rows]
        return Seen(self.samples[rows], self.stretches, exact)


NOTHING = Seen()


class Steered(Protocol):
    """Something that data may have shaped: a dataset, a problem, a ball or a provenance."""

    @property
    def _seen(self) -> Seen: ...


class Choice:
    """A set of actions or a scaling, which records where it came from."""

    _origin: Origin = "fixed"
    _seen: Seen = NOTHING


_C = TypeVar("_C", bound=Choice)


def seen_by(subject: Steered) -> Seen:
    """Return the data that may have shaped something."""
    return subject._seen


def origin_of(choice: Choice) -> Origin:
    return choice._origin


def marked(choice: _C, origin: Origin, seen: Seen = NOTHING) -> _C:
    """Return a copy of a choice with this origin, and with `seen` added to the data behind it."""
    other = copy.copy(choice)
    vars(other).update(_origin=origin, _seen=choice._seen | seen)
    return other
