"""The risk under any shift within a radius of the true law."""

import math

import numpy as np

from dro_transformer._support import Floats, product
from dro_transformer.certificates.assumptions import TargetRange
from dro_transformer.certificates.certificate import Quantity, Route
from dro_transformer.certificates.confidence import Evidence
from dro_transformer.certificates.constants import (
    Geometry,
    constants_of,
    largest_model_loss,
    own_actions,
)
from dro_transformer.data import Dataset
from dro_transformer.model import Setting, Transformer, setting_of
from dro_transformer.robust import WassersteinBall, dual_upper_bounds, ground_cost, kind_of
from dro_transformer.search import Run

SHIFT_ROUTES: dict[str, tuple[Quantity, bool]] = {  # name: the quantity, and whether quantized
    "shift_mse": ("shifted_mse", True),
    "shift": ("shifted_risk", True),
    "raw_shift": ("shifted_risk", True),
    "raw_shift_base": ("shifted_risk", False),
}

_MULTIPLIERS = 32
_FINER = 30  # how far below a step of the grid the multipliers price the moves of raw samples


class _Dual:
    """Upper bounds on each sample's ``φ_γ``, in one row for each ``γ``.

    The confidence limit rises with each sample's value, so any upper bounds serve, even ones that
    depend on the clock or on the other samples.
    """

    def __init__(
        self,
        ball: WassersteinBall,
        gammas: Floats,
        values: Floats,
        largest_loss: float,
        evidence: Evidence,
        delta: float,
    ):
        self._ball, self._gammas, self._largest = ball, gammas, largest_loss
        self._evidence, self._delta = evidence, delta
        self._values = np.minimum(values, largest_loss)
        self._means = self._values.mean(axis=1)

    def least(self, radius: float) -> tuple[float, dict[str, float]]:
        """Return the least confidence limit on ``γ ρ^p + E φ_γ``, and its terms."""
        ball, gammas, values, means = self._ball, self._gammas, self._values, self._means
        evidence, largest, share = self._evidence, self._largest, self._delta / len(gammas)
        transport = [product(gamma, *[radius] * ball.order) for gamma in gammas]
        bound, best = math.inf, 0
        for index in np.argsort(least := transport + means).tolist():
            if least[index] < bound:  # a confidence limit is at least the mean
                found = transport[index] + evidence.upper_limit(values[index], largest, share)
                bound, best = min((bound, best), (found, index))
        return bound, {
            "radius": ball.radius,
            "label_weight": ball.label_weight,
            "order": ball.order,
            "multiplier": float(gammas[best]),
            "multipliers": len(gammas),
            "empirical_dual": float(means[best]),
            "largest_loss": largest,
            **evidence.terms(self._delta),
        }


def shift_routes(
    model: Transformer, ball: WassersteinBall, evidence: Evidence, delta: float, run: Run
) -> dict[str, Route]:
    """Bound the quantized model's risk under shift, and carry that to raw data and to its base."""
    assert evidence.data is not None
    setting, raw = setting_of(model), kind_of(ball).raw
    geometry = Geometry(setting, not kind_of(ball).of_sequences)
    largest = largest_model_loss(model, quantized=True)
    reachable = geometry.diameter**2 if geometry.measures else largest
    gammas = _multipliers(geometry, ball, _FINER if raw else 1)
    duals = dual_upper_bounds(model, _clipped(evidence.data, setting), ball, gammas, run)
    dual = _Dual(ball, gammas, duals, reachable, evidence, delta)

    def route(radius: float, quantized: bool, ceiling: float, error: float = 0.0) -> Route:
        bound, terms = dual.least(radius)
        return Route(
            quantity="shifted_risk",
            quantized=quantized,
            bound=bound + error,
            vacuous=bound + error >= ceiling,
            terms=terms | {"quantized_radius": radius, "quantization": error},
        )

    shift, radius, rounding = route(ball.radius, True, reachable), ball.radius, 0.0
    if raw:  # the ball is the right one, and only the targets are still to be rounded
        root = math.sqrt(shift.bound or 0.0)
        rounding = product(geometry.state_error, 2 * root + geometry.state_error)
    else:
        sides = 1 + ball.label_weight if ground_cost(ball).moves_targets else 1
        radius += 2 * sides * (geometry.state_error + geometry.measure_error)
    error = constants_of(Geometry(setting), own_actions(model)).quantization_error
    return {
        "shift": shift,
        "raw_shift": route(radius, True, largest, rounding),
        "raw_shift_base": route(radius, False, largest_model_loss(model, False), error),
    }


def base_shift_route(
    model: Transformer, ball: WassersteinBall, evidence: Evidence, delta: float, run: Run
) -> Route:
    """Bound the same for the base model, from its own ``φ_γ`` over the continuous ball."""
    assert evidence.data is not None
    setting, largest = setting_of(model), largest_model_loss(model, quantized=False)
    gammas, data = _multipliers(Geometry(setting), ball, _FINER), _clipped(evidence.data, setting)
    duals = dual_upper_bounds(model, data, ball, gammas, run, quantized=False)
    bound, terms = _Dual(ball, gammas, duals, largest, evidence, delta).least(ball.radius)
    return Route(
        quantity="shifted_risk", quantized=False, bound=bound, vacuous=bound >= largest, terms=terms
    )


def shifted_mse_route(
    model: Transformer, ball: WassersteinBall, shifts: dict[str, Route], targets: TargetRange
) -> Route:
    """Carry a bound under a shift of the raw data into the user's units.

    Undoing the rounding or the clipping of the targets adds at most its size to the error's root.
    """
    setting = setting_of(model)
    if not (geometry := Geometry(setting)).keeps_positions:
        withheld = (
            "This loss lets tokens trade places or mass, so it does not bound a squared error. "
            "Train with the default position_weight and resolution."
        )
        return Route(quantity="shifted_mse", quantized=True, withheld=withheld)
    raw, units = kind_of(ball).raw, setting.targets
    risk = shifts["shift" if raw else "raw_shift"].bound
    assert risk is not None
    scales = units.scale[targets.scored.any(axis=0)]
    scale = float(scales.max()) / math.sqrt(len(scales))
    rounding = 0.0 if raw else scale * geometry.state_error
    clipping = targets.overshoot(units.low, units.high)
    root = scale * math.sqrt(risk) + rounding + clipping
    bound = product(root, root)
    return Route(
        quantity="shifted_mse",
        quantized=True,
        bound=bound,
        vacuous=bound >= targets.largest_model_error(model, quantized=True),
        terms={"shifted_risk": risk, "scale": scale, "rounding": rounding, "clipping": clipping},
    )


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
