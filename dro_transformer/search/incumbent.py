"""The best policies found so far, and what they allow the search to skip."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from dro_transformer.control import Policy

Candidate = tuple[Policy, float]


@dataclass(frozen=True)
class Incumbent:
    """Every policy that could still be the first within `tolerance` of the optimum.

    `candidates` rise in lexicographic order and fall in value. Only values greater than `above`
    count, and those past `ceiling` are not looked for. `floors`, if known, bound from below each
    scored coordinate's part of the risk under the objective's first law.
    """

    tolerance: float
    above: float = -math.inf
    ceiling: float = math.inf
    candidates: tuple[Candidate, ...] = ()
    floors: tuple[float, ...] = ()

    @property
    def value(self) -> float:
        """The least value found."""
        return self.candidates[-1][1] if self.candidates else math.inf

    def offered(self, offers: Iterable[Candidate]) -> "Incumbent":
        """Return the incumbent that knows these policies too."""
        known = sorted([*self.candidates, *(offer for offer in offers if offer[1] > self.above)])
        limit = min((value for _, value in known), default=math.inf) + self.tolerance
        kept: list[Candidate] = []
        for policy, value in known:
            if value <= limit and (not kept or value < kept[-1][1]):
                kept.append((policy, value))
        return replace(self, candidates=tuple(kept))

    def threshold(self, start: Policy) -> float:
        """Return the largest value that matters among the policies from the prefix `start` on."""
        threshold = min(self.value, self.ceiling) + self.tolerance
        for policy, value in self.candidates:
            if policy < start:  # it wins ties, so only a smaller value matters
                threshold = min(threshold, math.nextafter(value, -math.inf))
        return threshold
