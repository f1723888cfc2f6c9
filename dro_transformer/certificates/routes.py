"""The routes that need no adversary: each turns samples and a share of ``δ`` into a bound."""

import math
from typing import Literal

import numpy as np

from dro_transformer._support import Floats, product
from dro_transformer.certificates.certificate import Route
from dro_transformer.certificates.constants.geometry import Geometry
from dro_transformer.certificates.constants.lipschitz import constants_of, own_actions, policy_class
from dro_transformer.certificates.constants.paper import Concentration, PaperBound
from dro_transformer.certificates.evidence import Evidence
from dro_transformer.certificates.kl import lower_limit
from dro_transformer.model import Transformer, setting_of


def mean_route(
    quantity: Literal["mse", "risk"],
    quantized: bool,
    evidence: Evidence,
    losses: Floats | float,
    largest: float,
    delta: float,
) -> Route:
    """The finite-class bound. On a hold-out set the class is the one policy."""
    bound = evidence.upper_limit(losses, largest, delta)
    terms = {
        f"empirical_{quantity}": float(np.mean(losses)),
        "largest_loss" if quantity == "risk" else "largest_mse": largest,
    }
    return Route(
        quantity=quantity,
        quantized=quantized,
        bound=bound,
        vacuous=bound >= largest,
        terms=terms | evidence.terms(delta),
    )


def best_policy_route(model: Transformer, optimum: float, quantized: bool, delta: float) -> Route:
    """Bound the least true risk from below, given that no empirical risk is below `optimum`.

    The truly best policy does not depend on the samples, so there is no union to pay for. It is
    not known either, so its loss has only the range that all policies share.
    """
    setting, samples = setting_of(model), model.provenance.samples
    largest = setting.loss.largest()
    error = 0.0
    if not quantized:
        error = constants_of(Geometry(setting), policy_class(model)).quantization_error
    bound = max(lower_limit(optimum, largest, -math.log(delta) / samples) - error, 0.0)
    return Route(
        quantity="best_risk",
        quantized=quantized,
        bound=bound,
        vacuous=bound <= 1e-9 * largest,  # a loss is at least 0 anyway
        terms={
            "empirical_optimum": optimum,
            "quantization": error,
            "largest_loss": largest,
            "samples": samples,
            "delta": delta,
        },
    )


def excess_route(risk_bound: float, best: Route, largest: float) -> Route:
    assert best.bound is not None
    bound = max(risk_bound - best.bound, 0.0)
    return Route(
        quantity="excess_risk",
        quantized=best.quantized,
        bound=bound,
        vacuous=bound >= largest,
        terms={"risk_bound": risk_bound, "best_risk_bound": best.bound},
    )


def concentration_route(
    model: Transformer, value: float, concentration: Concentration, largest: float
) -> Route:
    """The training objective bounds the true risk, up to how far outside the ball the truth is."""
    samples = model.provenance.samples
    constants = constants_of(concentration.geometry, own_actions(model), concentration.label_weight)
    bound = value + product(constants.quantized_loss, concentration.beyond_ball(samples))
    return Route(
        quantity="risk",
        quantized=True,
        bound=bound,
        vacuous=bound >= largest,
        terms={
            "objective": value,
            "lipschitz": constants.quantized_loss,
            "concentration": concentration.distance(samples),
            "radius": concentration.covered_radius,
            "samples": samples,
            "delta": concentration.delta,
        },
    )


def theorem_route(
    bound: PaperBound, quantized: bool, largest: float, delta: float, accuracy: float | None
) -> Route:
    accuracy = accuracy or largest
    return Route(
        quantity="excess_risk",
        quantized=quantized,
        bound=bound.value,
        vacuous=bound.value >= largest,
        terms={
            **bound.terms,
            "delta": delta,
            "accuracy": accuracy,
            "log10_samples_needed": bound.log10_samples_needed(accuracy),
        },
    )
