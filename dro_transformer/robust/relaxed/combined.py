"""Branch and bound beside the token-wise bound: for each sample, the best that either has."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dro_transformer._support import Floats, at_most
from dro_transformer.layers import to_levels
from dro_transformer.robust.envelopes import Attack, Envelopes, join
from dro_transformer.robust.relaxed.ascent import Territory
from dro_transformer.robust.relaxed.tokenwise import TokenwiseAttack
from dro_transformer.robust.support import CLOSABLE_DIGITS, input_digits
from dro_transformer.search import Run

# Branch and bound can end, and the token-wise bound cannot. So the first leads where there are few
# enough inputs, after a head start, and is left out where there are far too many.
_HOPELESS_DIGITS = 20
_HEAD_START = 4e8
_MINOR_SHARE = 1 / 8
_TURN = 2e7


class Combined(Attack):
    """Shares the work between `exact` and the token-wise attack. Atoms are as `exact` has them."""

    def __init__(self, exact: Attack, territory: Territory):
        super().__init__(exact.envelopes, exact.weights)
        digits = input_digits(territory.network.setting)
        self.closes = digits <= CLOSABLE_DIGITS
        self._share = (
            _MINOR_SHARE if self.closes else 1 - _MINOR_SHARE * (digits <= _HOPELESS_DIGITS)
        )
        self._exact, self._territory = exact, territory
        self._tokenwise: TokenwiseAttack | None = None
        self._exact_work = -_HEAD_START if self.closes else 0.0
        self._joined: tuple[Envelopes, Envelopes] | None = None

    @property
    def envelopes(self) -> Envelopes:
        if self._tokenwise is None:
            return self._exact.envelopes
        parts = self._exact.envelopes, self._tokenwise.envelopes
        if parts != self._joined:
            found = parts[1].vertices
            if self._territory.on_grid:
                grid = self._territory.network.setting.grid
                found = found._replace(atoms=to_levels(grid, found.atoms))
            self._joined, self._envelopes = parts, Envelopes.of(join([parts[0].vertices, found]))
        return self._envelopes

    def dual(self, price: float) -> Floats:
        bound = self._exact.dual(price)
        return bound if self._tokenwise is None else np.minimum(bound, self._tokenwise.dual(price))

    def upper(self, budget: float) -> float:
        bound = self._exact.upper(budget)
        if self._tokenwise is None:
            return bound
        price, found = self._tokenwise.ceiling.spend(self.weights, budget).price, self.plan(budget)
        bound = min(bound, price * budget + float(self.weights @ self.dual(price)))
        tolerance = self._territory.network.setting.tolerance
        met = bound - at_most(found.value, bound, 1e3 * tolerance) <= tolerance or not budget
        return found.value if met else bound

    def tighten(self, budgets: Sequence[float], run: Run, work: float = math.inf) -> None:
        def spent() -> float:
            return self._exact_work + (self._tokenwise.work if self._tokenwise else 0.0)

        limit = spent() + work
        while spent() < limit and not run.stop_reason():
            if all(self.gap(budget) <= run.options.gap for budget in budgets):
                return
            # Alone, each would report its own, wider bounds.
            part, left = replace(run, options=replace(run.options, progress=None)), limit - spent()
            try:
                if self._exact_work < (1 - self._share) * spent() or self._exact_work < 0:
                    self._exact.tighten(budgets, part, min(left, _TURN))
                    self._exact_work += max(part.work - run.work, 1.0)
                else:
                    self._started().tighten(budgets, part, 1.0)
            finally:
                run.work = part.work
            run.report("attacking", None, self.plan(budgets[-1]).value, self.upper(budgets[-1]))

    def probe(self, budget: float, run: Run, work: float) -> None:
        (self._exact if self.closes else self._started()).probe(budget, run, work)

    def tighten_duals(self, prices: Floats, budget: float, run: Run, work: float) -> None:
        if self.closes:
            self._exact.tighten_duals(prices, budget, run, work)
        else:
            self._started().tighten_duals(prices, budget, run, work)

    def steepest(self, run: Run) -> tuple[float, bool]:
        return self._exact.steepest(run)

    def _started(self) -> TokenwiseAttack:
        if self._tokenwise is None:
            self._tokenwise = TokenwiseAttack(self._territory, leads=not self.closes)
        return self._tokenwise
