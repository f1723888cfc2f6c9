"""What is known about one model's worst case."""

import math
from collections.abc import Sequence

from dro_transformer._support import Floats
from dro_transformer.robust.envelopes import Envelopes, Plan
from dro_transformer.search import Run


class Attack:
    """Bounds on a model's worst-case risk for any budget ``ρ^p``.

    This class holds complete envelopes, so its bounds are equal. A subclass that holds only some of
    their points overrides what is proved about the others.
    """

    closes = True  # whether enough work can be expected to make the bounds meet

    def __init__(self, envelopes: Envelopes, weights: Floats):
        self._envelopes, self.weights = envelopes, weights

    @property
    def envelopes(self) -> Envelopes:
        return self._envelopes

    def plan(self, budget: float) -> Plan:
        """Return the most harmful law found. Its value is the lower bound."""
        return self.envelopes.spend(self.weights, budget)

    def upper(self, budget: float) -> float:
        """Return a proved upper bound. It equals the plan's value once that is proved the worst."""
        return self.plan(budget).value

    def gap(self, budget: float) -> float:
        return self.upper(budget) - self.plan(budget).value

    def tighten(self, budgets: Sequence[float], run: Run, work: float = math.inf) -> None:
        """Narrow the gaps to ``run.options.gap``, unless the run ends or `work` is spent first."""

    def probe(self, budget: float, run: Run, work: float) -> None:
        """Look for a harmful law, to compare models by. Prove only what comes cheaply."""
        self.tighten([budget], run, work)

    def dual(self, price: float) -> Floats:
        """Return a proved upper bound on each sample's ``φ_γ``, at ``γ = price``."""
        return self.envelopes.dual(price)

    def tighten_duals(self, prices: Floats, budget: float, run: Run, work: float) -> None:
        """Make `dual` exact at ever more of `prices`, in the order that serves `budget` best."""

    def steepest(self, run: Run) -> tuple[float, bool]:
        """Return a proved upper bound on the gain per unit of cost, and whether it is exact."""
        return self.plan(0.0).price, True
