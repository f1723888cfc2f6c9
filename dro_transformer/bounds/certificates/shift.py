"""The risk under any shift within a radius of the true law."""

import numpy as np

from dro_transformer._support import Floats, product
from dro_transformer.bounds.certificates.certificate import Route
from dro_transformer.bounds.certificates.evidence import Evidence
from dro_transformer.bounds.constants.geometry import Geometry
from dro_transformer.bounds.constants.lipschitz import constants_of, own_actions
from dro_transformer.bounds.constants.loss_range import largest_model_loss
from dro_transformer.model import Transformer, setting_of
from dro_transformer.robust import WassersteinBall, dual_upper_bounds, ground_cost, kind_of
from dro_transformer.search import Run

SHIFT_ROUTES = {"shift": True, "raw_shift": True, "raw_shift_base": False}  # name: quantized

_MULTIPLIERS = 32


def shift_routes(
    model: Transformer, ball: WassersteinBall, evidence: Evidence, delta: float, run: Run
) -> dict[str, Route]:
    """Bound ``γ ρ^p + E φ_γ`` for a list of ``γ``, and take the least.

    The confidence limit rises with the mean on the samples, so any upper bounds on ``φ_γ`` serve,
    even ones that depend on the clock or on the other samples.
    """
    assert evidence.data is not None
    geometry = Geometry(setting_of(model), not kind_of(ball).of_sequences)
    largest = largest_model_loss(model, quantized=True)
    reachable = geometry.diameter**2 if geometry.measures else largest
    gammas = _multipliers(geometry, ball)
    duals = np.minimum(dual_upper_bounds(model, evidence.data, ball, gammas, run), reachable)
    means = duals.mean(axis=1).tolist()
    limits = [evidence.upper_limit(mean, reachable, delta / len(gammas)) for mean in means]

    def route(radius: float, quantized: bool, ceiling: float, error: float = 0.0) -> Route:
        transport = [product(gamma, *[radius] * ball.order) for gamma in gammas]
        best = int(np.argmin(np.add(transport, limits)))
        bound = transport[best] + limits[best] + error
        return Route(
            quantity="shifted_risk",
            quantized=quantized,
            bound=bound,
            vacuous=bound >= ceiling,
            terms={
                "radius": ball.radius,
                "quantized_radius": radius,
                "label_weight": ball.label_weight,
                "order": ball.order,
                "multiplier": float(gammas[best]),
                "multipliers": len(gammas),
                "empirical_dual": means[best],
                "quantization": error,
                "largest_loss": reachable,
                **evidence.terms(delta),
            },
        )

    sides = 1 + ball.label_weight if ground_cost(ball).moves_targets else 1
    raw_radius = ball.radius + 2 * sides * (geometry.state_error + geometry.measure_error)
    error = constants_of(Geometry(setting_of(model)), own_actions(model)).quantization_error
    return {
        "shift": route(ball.radius, True, reachable),
        "raw_shift": route(raw_radius, True, largest),
        "raw_shift_base": route(raw_radius, False, largest_model_loss(model, False), error),
    }


def _multipliers(geometry: Geometry, ball: WassersteinBall) -> Floats:
    """Return the list of ``γ``. It ignores the radius, so the bound holds for all radii at once.

    Beyond the largest, no move pays. At the smallest, the longest move costs 1% of any loss.
    """
    weight = ball.label_weight if ground_cost(ball).moves_targets else 1.0
    shortest, longest = geometry.least_distance * min(1, weight), geometry.diameter * (1 + weight)
    loss = geometry.diameter**2
    return np.geomspace(loss / 100 / longest**ball.order, loss / shortest**ball.order, _MULTIPLIERS)
