"""The error and the risk under any shift within a ball around the true law.

For a fixed multiplier ``γ``, weak duality bounds that worst case by ``γ ρ^p + E φ_γ``, where
``φ_γ`` is a sample's largest loss less ``γ`` times the cost of moving it. That is a bounded loss
like any other. A confidence limit rises with each sample's value, so any upper bounds on ``φ_γ``
serve, even ones that depend on the clock or on the other samples.
"""

import math

import numpy as np

from dro_transformer._support import Budget, Floats, InputError, product
from dro_transformer.certificates.assumptions import Hypotheses, TargetRange, Withheld
from dro_transformer.certificates.confidence import Proved
from dro_transformer.certificates.constants import Geometry, constants_of, own_actions
from dro_transformer.data import Dataset
from dro_transformer.model import Setting, setting_of
from dro_transformer.robust import (
    WassersteinBall,
    dual_bounds,
    dual_upper_bounds,
    ground_cost,
    kind_of,
)

_MULTIPLIERS = 32
_FINER = 30  # under a raw ball, the multipliers reach moves this many times shorter than a step


def quadratic_shift_bound(known: Hypotheses, delta: float, budget: Budget) -> Proved:
    """Bound the mean squared error under shift from the hold-out set, by the quadratic bound.

    Its multipliers are tuned without the hold-out set, so there is no union to pay for. If only the
    errors on clean samples are assumed to have a range, ``φ_γ`` has a larger one.
    """
    assert known.ball is not None
    assert known.holdout is not None
    try:
        duals = dual_bounds(known.model, known.ball, known.data, known.holdout, budget)
    except InputError as uncovered:
        raise Withheld(str(uncovered)) from None
    evidence, largest = known.on_holdout, known.largest_mse[True]
    if known.targets.network is not None:
        largest = duals.ceiling(largest)
    terms = {"transport": duals.transport, "empirical_dual": float(duals.values.mean())}
    terms |= {"radius": known.ball.radius, "largest_dual": largest, **evidence.terms(delta)}
    return duals.transport + evidence.upper_limit(duals.values, largest, delta), terms


class ShiftBounds:
    """The bounds that one attack on each sample in the box gives, with a union over ``γ``."""

    def __init__(self, known: Hypotheses, delta: float, budget: Budget):
        assert known.ball is not None
        self._known, self._ball, self._delta = known, known.ball, delta
        self._setting, self._evidence = setting_of(known.model), known.shift_evidence(delta)
        self._raw = kind_of(self._ball).raw
        self._geometry = geometry = Geometry(self._setting, not kind_of(self._ball).of_sequences)
        self._gammas = _multipliers(geometry, self._ball, _FINER if self._raw else 1)
        self._largest = geometry.diameter**2 if geometry.measures else known.largest_loss[True]
        self._duals = self._attack(budget, quantized=True)

    def risk(self) -> Proved:
        """Bound the quantized model's risk over the ball, as `worst_case` defines it."""
        return self._at_radius(self._ball.radius, 0.0)

    def raw_risk(self, quantized: bool) -> Proved:
        """Bound the risk under shifts of the raw data, by paying for what the grid rounds."""
        ball, geometry, radius, error = self._ball, self._geometry, self._ball.radius, 0.0
        if not self._raw:
            sides = 1 + ball.label_weight if ground_cost(ball).moves_targets else 1
            radius += 2 * sides * (geometry.state_error + geometry.measure_error)
        if not quantized:
            own = own_actions(self._known.model)
            error = constants_of(Geometry(self._setting), own).quantization_error
        elif self._raw:  # the ball is the right one, and only the targets are still to be rounded
            root = math.sqrt(self.risk()[0])
            error = product(geometry.state_error, 2 * root + geometry.state_error)
        return self._at_radius(radius, error)

    def base_risk(self, delta: float, budget: Budget) -> Proved:
        """Bound the base model's risk over a continuous ball, by an attack of its own."""
        duals = self._attack(budget, quantized=False)
        return self._least_limit(duals, self._known.largest_loss[False], self._ball.radius, delta)

    def mse(self, targets: TargetRange) -> Proved:
        """Carry the bound under a shift of the raw data into the user's units.

        Undoing the rounding or the clipping of the targets adds at most its size to the root.
        """
        geometry, units = Geometry(self._setting), self._setting.targets
        if not geometry.keeps_positions:
            raise Withheld(
                "This loss lets tokens trade places or mass, so it does not bound a squared error. "
                "Train with the default position_weight and resolution."
            )
        risk, _ = self.risk() if self._raw else self.raw_risk(quantized=True)
        scales = units.scale[targets.scored.any(axis=0)]
        scale = float(scales.max()) / math.sqrt(len(scales))
        rounding = 0.0 if self._raw else scale * geometry.state_error
        clipping = targets.overshoot(units.low, units.high)
        root = scale * math.sqrt(risk) + rounding + clipping
        terms = {"shifted_risk": risk, "scale": scale, "rounding": rounding, "clipping": clipping}
        return product(root, root), terms

    def _attack(self, budget: Budget, quantized: bool) -> Floats:
        """Return upper bounds on each sample's ``φ_γ``, in one row for each ``γ``."""
        assert self._evidence.data is not None
        model, data = self._known.model, _clipped(self._evidence.data, self._setting)
        return dual_upper_bounds(model, data, self._ball, self._gammas, budget, quantized)

    def _at_radius(self, radius: float, error: float) -> Proved:
        """Return the quantized model's bound at a radius, plus a quantization error."""
        bound, terms = self._least_limit(self._duals, self._largest, radius, self._delta)
        return bound + error, terms | {"quantized_radius": radius, "quantization": error}

    def _least_limit(self, duals: Floats, largest: float, radius: float, delta: float) -> Proved:
        """Return the least, over ``γ``, of the confidence limits on ``γ ρ^p + E φ_γ``."""
        ball, gammas, evidence = self._ball, self._gammas, self._evidence
        duals = np.minimum(duals, largest)
        transport = [product(gamma, *[radius] * ball.order) for gamma in gammas]
        means, bound, best = duals.mean(axis=1), math.inf, 0
        for index in np.argsort(least := transport + means).tolist():
            if least[index] < bound:  # a confidence limit is at least the mean
                limit = evidence.upper_limit(duals[index], largest, delta / len(gammas))
                bound, best = min((bound, best), (transport[index] + limit, index))
        return bound, {
            "radius": ball.radius,
            "label_weight": ball.label_weight,
            "order": ball.order,
            "multiplier": float(gammas[best]),
            "multipliers": len(gammas),
            "empirical_dual": float(means[best]),
            "largest_loss": largest,
            **evidence.terms(delta),
        }


def _clipped(data: Dataset, setting: Setting) -> Dataset:
    """Clip data to the model's range in silence, since a caveat has said so."""
    inputs, targets = setting.inputs, setting.targets
    x, y = np.clip(data.x, inputs.low, inputs.high), np.clip(data.y, targets.low, targets.high)
    return Dataset(x, y, data.weights)


def _multipliers(geometry: Geometry, ball: WassersteinBall, finer: float) -> Floats:
    """Return the list of ``γ``. It ignores the radius, so the bound holds for all radii at once.

    Beyond the largest, no move pays that is at least a `finer`-th of the grid's shortest. At the
    smallest, the longest move costs 1% of any loss.
    """
    weight = ball.label_weight if ground_cost(ball).moves_targets else 1.0
    shortest = geometry.least_distance * min(1, weight) / finer
    longest = geometry.diameter * (1 + weight)
    loss = geometry.diameter**2
    return np.geomspace(loss / 100 / longest**ball.order, loss / shortest**ball.order, _MULTIPLIERS)
