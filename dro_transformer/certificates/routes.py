"""The table of routes: what each bounds, what it assumes, and its share of ``δ``."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from dro_transformer._support import Floats, product
from dro_transformer.certificates.assumptions import (
    HOLD_OUT,
    TargetRange,
    class_obstacle,
    holdout_obstacle,
)
from dro_transformer.certificates.certificate import Route
from dro_transformer.certificates.confidence import Evidence, lower_limit
from dro_transformer.certificates.constants import Geometry, constants_of, own_actions, policy_class
from dro_transformer.certificates.paper import Concentration, PaperBound, ball_obstacle
from dro_transformer.data import Dataset
from dro_transformer.layers import distinct_count, family_of
from dro_transformer.model import (
    Training,
    Transformer,
    error_of_mean,
    losses_and_errors,
    network_of,
    setting_of,
)
from dro_transformer.robust import SUPPORTS, WassersteinBall, kind_of

# The routes that bound a mean from its samples: which samples, which mean, and of which model.
SAMPLED: dict[str, tuple[str, Literal["mse", "risk"], bool]] = {
    f"{kind}{'_mse' * (quantity == 'mse')}{'_base' * (not quantized)}": (kind, quantity, quantized)
    for quantity in get_args(Literal["mse", "risk"])
    for kind in ("finite_class", "holdout")
    for quantized in (True, False)
}
# How δ is split among the events that apply.
_WEIGHTS = {
    "finite_class_mse": 12, "finite_class": 8, "finite_class_mse_base": 1, "finite_class_base": 1,
    "holdout_mse": 12, "holdout": 8, "holdout_mse_base": 1, "holdout_base": 1,
    "shift": 4, "shift_base": 1, "best_policy": 2, "concentration": 1,
}  # fmt: skip
_GIVE_DATA = "Give the training samples as data=."


def training_ball(model: Transformer) -> WassersteinBall | None:
    """Return the ball that a model was trained on, unless it had none or listed scenarios."""
    training = model.provenance.training
    if training is None or training.support not in SUPPORTS:
        return None
    support: Any = training.support
    return WassersteinBall(training.radius, training.label_weight, training.order, support)


@dataclass(frozen=True, kw_only=True)
class Hypotheses:
    """The checked arguments of `certify`. `empirical` records a search of the class at radius 0."""

    model: Transformer
    data: Dataset | None
    holdout: Dataset | None
    ball: WassersteinBall | None
    empirical: Training | None
    targets: TargetRange
    assume_fixed: bool

    @cached_property
    def obstacles(self) -> dict[str, str | None]:
        """For each event that ``δ`` pays for, why it is of no use, if it is not."""
        training = self.model.provenance.training
        unfixed = class_obstacle(self.model.provenance, self.assume_fixed)
        unmeasured = unrecorded = unsearched = None
        if self.data is None and (training is None or training.train_mse is None):
            unrecorded = f"The model does not record its error on its training set. {_GIVE_DATA}"
            unmeasured = unrecorded if training is None else None
        if self.empirical is None:
            unsearched = (
                "Only a search at radius 0, on rounded targets, bounds every policy's empirical "
                "risk from below. Solve the problem without a ball, and give that as empirical=."
            )
        if training is None:
            unsolved: str | None = "No search chose this policy. Train it with solve."
        else:
            unsolved = ball_obstacle(asdict(training))
        holdout, missing = holdout_obstacle(self.holdout), {"risk": unmeasured, "mse": unrecorded}
        unshifted = self._ball_obstacle or (holdout and (unfixed or self._shift_data_obstacle))
        return {
            name: holdout if kind == "holdout" else unfixed or missing[quantity]
            for name, (kind, quantity, _) in SAMPLED.items()
        } | {
            "best_policy": unfixed or unsearched,
            "shift": unshifted,
            "shift_base": unshifted or (None if self._raw else "The base model has no grid."),
            "concentration": unfixed or unsolved,
        }

    def shares(self, delta: float) -> dict[str, float]:
        """Split ``δ`` among the events that apply.

        The split must not depend on the samples' values. A radius that the data chose can open or
        close routes, so then those get their shares even when they are closed.
        """
        events = [event for event, obstacle in self.obstacles.items() if not obstacle]
        if (provenance := self.model.provenance).radius != "fixed":
            events += ["shift", *["shift_base"] * self._raw] if self.ball is None else []
            if not class_obstacle(provenance, self.assume_fixed):
                events += ["best_policy", "concentration"]
        total = sum(_WEIGHTS[event] for event in set(events))
        return {event: delta * _WEIGHTS[event] / total for event in events}

    @cached_property
    def refutation(self) -> str | None:
        """Why the targets' range cannot be right, if the samples show that."""
        if self.holdout is None or not (outside := self.targets.describe_outside(self.holdout)):
            return None
        return (
            f"In the hold-out set, {outside}, so that range bounds no error. Certify with a "
            "target_range= that holds every possible target, or read the bounds on quantiles."
        )

    @cached_property
    def on_training(self) -> Evidence:
        provenance = self.model.provenance
        layer, families = setting_of(self.model).layer, map(family_of, provenance.action_sets)
        log_policies = sum(math.log(distinct_count(family, layer)) for family in families)
        return Evidence(samples=provenance.samples, log_policies=log_policies, data=self.data)

    @cached_property
    def on_holdout(self) -> Evidence:
        assert self.holdout is not None
        return Evidence(samples=len(self.holdout), log_policies=0.0, data=self.holdout)

    def losses(self, data: Dataset | None, quantity: str, quantized: bool) -> Floats | float:
        """Return each sample's loss or error or, without samples, the mean that training left."""
        if data is None:
            name = f"{'' if quantized else 'base_'}train_{quantity}"
            return float(getattr(self.model.provenance.training, name))
        return losses_and_errors(network_of(self.model, quantized), data)[quantity == "mse"]

    def measurements(self) -> dict[str, Any]:
        """Return a certificate's fields for the errors of the model and of the mean."""
        training, data = self.model.provenance.training, self.holdout or self.data
        if data is None:
            if training is None or training.train_mse is None:
                return {}
            found = {"measured_mse": training.train_mse, "mean_mse": training.mean_mse}
            return found | {"measured_on": "training"}
        errors = np.asarray(self.losses(data, "mse", True))
        return {
            "measured_mse": float(data.weights @ errors),
            "mean_mse": error_of_mean(data, self.targets.scored),
            "measured_on": "training" if self.holdout is None else "holdout",
            "_errors": errors[:0] if self.obstacles["holdout"] else errors,
        }

    @cached_property
    def shift_ball(self) -> WassersteinBall | None:
        return self.ball or training_ball(self.model)

    def shift_evidence(self, delta: float) -> Evidence:
        """Return the samples that promise the better bound, judged by their number alone."""
        usable = []
        if not (self.obstacles["finite_class"] or self._shift_data_obstacle):
            usable.append(self.on_training)
        if not self.obstacles["holdout"]:
            usable.append(self.on_holdout)
        return min(usable, key=lambda evidence: evidence.price(delta))

    @property
    def _raw(self) -> bool:
        return self.shift_ball is not None and kind_of(self.shift_ball).raw

    @property
    def _ball_obstacle(self) -> str | None:
        ball, training = self.shift_ball, self.model.provenance.training
        listed = training and training.support not in SUPPORTS
        if kind_of(ball).listed if ball else listed:
            return (
                "The ball is a list of scenarios, which can miss the shift that matters. Give a "
                'ball with the support "continuous" or "sequences".'
            )
        if ball is None or ball.radius == 0:
            return "No shift was named. Say with ball= how large it may be."
        return None

    @property
    def _shift_data_obstacle(self) -> str | None:
        if self.data is None:
            return f"A saved model does not hold its samples. {_GIVE_DATA}"
        if self.ball is None and self.model.provenance.radius != "fixed":
            return f"The data chose the ball. Give one that was fixed in advance. Or: {HOLD_OUT}"
        return None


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
