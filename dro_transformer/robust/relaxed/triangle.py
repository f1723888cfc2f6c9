"""A bracket for a model with a linear path, from one for its Transformer alone.

A move of length ``t`` changes the path's output by at most ``‖B‖ t``. By the triangle inequality it
adds at most that to the root of the Transformer's own loss, against the residuals.
"""

import math
from collections.abc import Sequence

import numpy as np

from dro_transformer._support import Budget, Floats, at_most
from dro_transformer.robust.envelopes import Attack
from dro_transformer.robust.relaxed.ascent import AscentAttack, PerturbationSet, evaluated_moves
from dro_transformer.robust.support import linear_gain

_ROUNDS = 9  # of local search
_INNER_SHARE = 0.05  # of the gap, below which the Transformer's own is not narrowed


class TriangleAttack(AscentAttack):
    """Local search on the whole model, under the triangle bound from the attack `inner`."""

    def __init__(self, perturbations: PerturbationSet, inner: Attack):
        super().__init__(perturbations)
        setting, x = perturbations.network.setting, perturbations.centre.x
        self._inner, self._gain = inner, linear_gain(setting)
        farthest = np.maximum(x - setting.grid.low, setting.grid.high - x) * setting.movable
        self._longest = perturbations.squared(farthest)  # each sample's longest move, squared
        # A move's squared length is at most this much times its cost.
        self._per_cost = float(self._longest.max()) ** (1 - perturbations.cost.order / 2)
        if perturbations.unbounded:
            self._longest = np.full(len(x), np.inf)

    def upper(self, max_cost: float) -> float:
        found = self.plan(max_cost).value
        if max_cost == 0:
            return found
        moved = min(self._per_cost * max_cost, float(self._longest.max()))
        bound = (math.sqrt(self._inner.upper(max_cost)) + self._gain * math.sqrt(moved)) ** 2
        tolerance = self.perturbations.network.setting.tolerance + 1e-11 * bound
        return found if bound - at_most(found, bound, 1e3 * tolerance) <= tolerance else bound

    def dual(self, multiplier: float) -> Floats:
        """Use ``(u + v)² ≤ (1 + a) u² + (1 + 1/a) v²``, with the best of some ``a`` by sample."""
        bounds = []
        for a in np.geomspace(1e-3, 1e3, 37).tolist():
            left = multiplier - (1 + 1 / a) * self._gain**2 * self._per_cost
            unpaid = -left / self._per_cost * self._longest if left < 0 else 0.0
            bounds.append((1 + a) * self._inner.dual(max(left, 0.0) / (1 + a)) + unpaid)
        return np.asarray(np.min(bounds, axis=0))

    def can_tighten(self, max_cost: float, gap: float) -> bool:
        own = self.gap(max_cost)
        inner = self._inner.can_tighten(max_cost, _INNER_SHARE * own)
        return own > gap and (inner or self._rounds < _ROUNDS)

    def tighten(self, max_costs: Sequence[float], budget: Budget, work: float = math.inf) -> None:
        limit = budget.work + work
        while budget.work < limit and not budget.stop_reason():
            if not (left := [one for one in max_costs if self.can_tighten(one, budget.gap)]):
                return
            max_cost = left[self._rounds % len(left)]
            self._inner.tighten(left, budget.replace(gap=0.0, progress=None), 1e7)
            samples, _, _, atoms = self._inner.envelopes.vertices
            rng = np.random.default_rng(self._rounds)
            before = self._climbing
            jobs = self._climbs(self.plan(max_cost).multiplier) if self._rounds < _ROUNDS else []
            known = evaluated_moves(self.perturbations, samples, atoms[:, 0], rng)
            self._gather([known, *budget.map(jobs, cluster=True)])
            budget.spend(self._climbing - before)
            self.report(max_costs[-1], budget)

    def tighten_duals(
        self, multipliers: Floats, max_cost: float, budget: Budget, work: float
    ) -> None:
        self._inner.tighten_duals(np.append(multipliers, 0.0), max_cost, budget, work)
