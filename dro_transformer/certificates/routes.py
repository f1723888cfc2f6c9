"""The routes of a certificate: what each bounds, what it assumes, and its share of ``δ``.

The routes under shift rest on weak duality. For a fixed multiplier ``γ``, the worst case is at most
``γ ρ^p + E φ_γ``, where ``φ_γ`` is a sample's largest loss less ``γ`` times the cost of moving it.
That is a bounded loss like any other. A confidence limit rises with each sample's value, so any
upper bounds on ``φ_γ`` serve, even ones that depend on the clock or on the other samples.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Budget, Floats, InputError, product
from dro_transformer.certificates.assumptions import Hypotheses, TargetRange, Withheld
from dro_transformer.certificates.certificate import Quantity, Route, best_bound
from dro_transformer.certificates.confidence import Evidence, Proved, lower_limit
from dro_transformer.certificates.constants import Geometry, constants_of, own_actions, policy_class
from dro_transformer.certificates.paper import NO_LATTICE, Concentration, excess_bound
from dro_transformer.data import Dataset
from dro_transformer.model import Setting, Training, setting_of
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
    if known.targets.model is not None:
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


class Event(NamedTuple):
    """An event that ``δ`` pays for, in proportion to its weight.

    `obstacles` names the attributes of `Hypotheses` that must be None for it to be of use.
    """

    weight: int
    obstacles: tuple[str, ...]


EVENTS = {
    "finite_class_mse": Event(12, ("unfixed_class", "unrecorded_error")),
    "finite_class_mse_base": Event(1, ("unfixed_class", "unrecorded_error")),
    "holdout_mse": Event(12, ("no_holdout",)),
    "holdout_mse_base": Event(1, ("no_holdout",)),
    "finite_class": Event(8, ("unbounded_loss", "unfixed_class", "unrecorded_risk")),
    "finite_class_base": Event(1, ("unbounded_loss", "unfixed_class", "unrecorded_risk")),
    "holdout": Event(8, ("unbounded_loss", "no_holdout")),
    "holdout_base": Event(1, ("unbounded_loss", "no_holdout")),
    "best_policy": Event(2, ("unbounded_loss", "unfixed_class", "no_empirical_search")),
    "shift": Event(4, ("no_ball", "no_shift_samples")),
    "shift_base": Event(1, ("no_ball", "no_shift_samples", "no_base_attack")),
    "concentration": Event(1, ("unbounded_loss", "unfixed_class", "outside_theorems")),
}


class Rule(NamedTuple):
    """A route: what it bounds, for which model, on which of the `EVENTS`, and by which method."""

    quantity: Quantity
    quantized: bool
    event: str
    prove: Callable[["Prover", "Rule"], Proved]


@dataclass
class Prover:
    """Takes the `ROUTES` in order, so that a route may use those before it."""

    known: Hypotheses
    delta: float
    accuracy: float | None
    budget: Budget
    routes: dict[str, Route] = field(default_factory=dict)

    def prove_all(self) -> dict[str, Route]:
        """Return every route by name, with its bound or the reason why it is withheld."""
        training = self.known.model.provenance.training
        for name, rule in ROUTES.items():
            if training is not None and training.radius:
                name = name.replace("3.5", "5.7").replace("4.5", "5.9")
            route = Route(quantity=rule.quantity, quantized=rule.quantized)
            try:
                if obstacle := self._obstacle(rule.event):
                    raise Withheld(obstacle)
                bound, terms = rule.prove(self, rule)
                route = replace(route, bound=bound, terms=terms, vacuous=self._vacuous(rule, bound))
            except Withheld as reason:
                route = replace(route, withheld=str(reason))
            self.routes[name] = route
        return self.routes

    @cached_property
    def shares(self) -> dict[str, float]:
        """``δ``, split among the events that apply.

        The split must not depend on the samples' values. A radius that the data chose can open or
        close routes, so then those get their shares even when they are closed.
        """
        known, events = self.known, {event for event in EVENTS if not self._obstacle(event)}
        if known.model.provenance.radius != "fixed":
            if known.stated_ball is None:
                events |= {"shift"} if known.no_base_attack else {"shift", "shift_base"}
            if not known.unfixed_class:
                events |= {"best_policy", "concentration"}
        total = sum(EVENTS[event].weight for event in events)
        return {event: self.delta * EVENTS[event].weight / total for event in events}

    def _obstacle(self, event: str) -> str | None:
        """Return the first of an event's assumptions that fails, or None."""
        names = ("dependent_samples", *EVENTS[event].obstacles)
        return next(filter(None, (getattr(self.known, name) for name in names)), None)

    def _vacuous(self, rule: Rule, bound: float) -> bool:
        """Whether a bound is no better than the range of the loss, or a constant's error."""
        known = self.known
        if rule.quantity == "best_risk":
            return bound <= 1e-9 * known.largest_loss[True]
        if rule.quantity in ("mse", "shifted_mse"):
            constant = math.inf if known.mean_mse is None else known.mean_mse
            return bound >= min(known.largest_mse[rule.quantized], constant)
        return bound >= known.largest_loss[rule.quantized]

    def finite_class(self, rule: Rule) -> Proved:
        """Bound a mean from the training samples, with a union over all policies."""
        return self._mean(rule, self.known.on_training)

    def holdout(self, rule: Rule) -> Proved:
        """Bound a mean from the hold-out set."""
        return self._mean(rule, self.known.on_holdout)

    def _mean(self, rule: Rule, evidence: Evidence) -> Proved:
        """Return the upper confidence limit on the model's mean squared error, or on its risk."""
        known, delta = self.known, self.shares[rule.event]
        largest, name = known.largest_loss[rule.quantized], "largest_loss"
        if rule.quantity == "mse":
            delta *= known.unrefuted_range().share
            largest, name = known.largest_mse[rule.quantized], "largest_mse"
        losses = known.losses(evidence.data, rule.quantity, rule.quantized)
        # Where predictions are taken as clipped, the unclipped errors may exceed the largest.
        mean = float(np.mean(np.minimum(losses, largest)))
        terms = {f"empirical_{rule.quantity}": mean, name: largest}
        return evidence.upper_limit(losses, largest, delta), terms | evidence.terms(delta)

    def best_policy(self, rule: Rule) -> Proved:
        """Bound the least true risk from below, from the search's bound on all empirical risks.

        The truly best policy does not depend on the samples, so there is no union to pay for. It is
        not known either, so its loss has only the range that all policies share.
        """
        known, delta = self.known, self.shares[rule.event]
        assert known.empirical is not None
        setting, samples = setting_of(known.model), known.samples_without_copies()
        optimum, largest, error = known.empirical.lower_bound, setting.loss.largest(), 0.0
        if not rule.quantized:
            error = constants_of(Geometry(setting), policy_class(known.model)).quantization_error
        bound = max(lower_limit(optimum, largest, -math.log(delta) / samples) - error, 0.0)
        terms = {"empirical_optimum": optimum, "quantization": error, "largest_loss": largest}
        return bound, terms | {"samples": samples, "delta": delta}

    def excess(self, rule: Rule) -> Proved:
        """Subtract the bound on the best policy's risk from the best bound on the model's."""
        best, _ = self.best_policy(rule)
        largest = self.known.largest_loss[rule.quantized]
        risk = best_bound(self.routes, "risk", rule.quantized, largest)
        return max(risk - best, 0.0), {"risk_bound": risk, "best_risk_bound": best}

    def concentration(self, rule: Rule) -> Proved:
        """Bound the risk by the training objective and the true law's distance from the ball."""
        training, near, samples = self._concentration
        constants = constants_of(near.geometry, own_actions(self.known.model), near.label_weight)
        return training.value + product(constants.quantized_loss, near.beyond_ball(samples)), {
            "objective": training.value,
            "lipschitz": constants.quantized_loss,
            "concentration": near.distance(samples),
            "radius": near.covered_radius,
            "samples": samples,
            "delta": near.delta,
        }

    def theorem(self, rule: Rule, all_weights: bool = False) -> Proved:
        """Evaluate the paper's theorem for this model, with the solver's gap added."""
        (training, near, samples), model = self._concentration, self.known.model
        gap = max(training.value - training.lower_bound, 0.0)
        bound = excess_bound(model, near, samples, rule.quantized, all_weights, gap)
        accuracy = self.accuracy or self.known.largest_loss[rule.quantized]
        return bound.value, bound.terms | {
            "delta": near.delta,
            "accuracy": accuracy,
            "log10_samples_needed": bound.log10_samples_needed(accuracy),
        }

    def theorem_for_all_weights(self, rule: Rule) -> Proved:
        """Evaluate that theorem against all weights in the box of the model's lattices."""
        if not all(actions.covering_radius for actions in self.known.model.provenance.action_sets):
            raise Withheld(NO_LATTICE)
        return self.theorem(rule, all_weights=True)

    @property
    def _concentration(self) -> tuple[Training, Concentration, int]:
        """The record of training, how near its samples are to the true law, and their number."""
        model, samples = self.known.model, self.known.samples_without_copies()
        training = model.provenance.training
        assert training is not None
        delta = self.shares["concentration"]
        return training, Concentration.of(model, delta, asdict(training)), samples

    def shifted_mse(self, rule: Rule) -> Proved:
        """Bound the mean squared error under every shift of the raw data's true law."""
        known, targets = self.known, self.known.unrefuted_range()
        if known.needs_quadratic_bound:
            return quadratic_shift_bound(known, self.shares["shift"] * targets.share, self.budget)
        return self._shifts.mse(targets)

    def shifted_risk(self, rule: Rule) -> Proved:
        """Bound the risk over the ball around the true law, as `worst_case` defines it."""
        return self._shifts.risk()

    def raw_shifted_risk(self, rule: Rule) -> Proved:
        """Bound the risk under every shift of the raw data, for the quantized or the base model."""
        proved = self._shifts.raw_risk(rule.quantized)
        if rule.quantized or "shift_base" not in self.shares:
            return proved
        attacked = self._shifts.base_risk(self.shares["shift_base"], self.budget)
        return min(proved, attacked, key=lambda one: one[0])

    @cached_property
    def _shifts(self) -> ShiftBounds:
        """The attack that all routes under shift share. It leaves time for the base model's."""
        if self.known.needs_quadratic_bound:
            raise Withheld(
                "Under the ball of a shift, or with a linear path, only the mean squared error is "
                "bounded. Read the route shift_mse."
            )
        budget = self.budget.share(0.5 if "shift_base" in self.shares else 1.0)
        return ShiftBounds(self.known, self.shares["shift"], budget)


# A robust model's theorems are 5.7 and 5.9, in the places of 3.5 and 4.5.
ROUTES = {
    "finite_class_mse": Rule("mse", True, "finite_class_mse", Prover.finite_class),
    "finite_class_mse_base": Rule("mse", False, "finite_class_mse_base", Prover.finite_class),
    "holdout_mse": Rule("mse", True, "holdout_mse", Prover.holdout),
    "holdout_mse_base": Rule("mse", False, "holdout_mse_base", Prover.holdout),
    "finite_class": Rule("risk", True, "finite_class", Prover.finite_class),
    "finite_class_base": Rule("risk", False, "finite_class_base", Prover.finite_class),
    "holdout": Rule("risk", True, "holdout", Prover.holdout),
    "holdout_base": Rule("risk", False, "holdout_base", Prover.holdout),
    "concentration": Rule("risk", True, "concentration", Prover.concentration),
    "best_policy": Rule("best_risk", True, "best_policy", Prover.best_policy),
    "excess": Rule("excess_risk", True, "best_policy", Prover.excess),
    "best_policy_base": Rule("best_risk", False, "best_policy", Prover.best_policy),
    "excess_base": Rule("excess_risk", False, "best_policy", Prover.excess),
    "shift_mse": Rule("shifted_mse", True, "shift", Prover.shifted_mse),
    "shift": Rule("shifted_risk", True, "shift", Prover.shifted_risk),
    "raw_shift": Rule("shifted_risk", True, "shift", Prover.raw_shifted_risk),
    "raw_shift_base": Rule("shifted_risk", False, "shift", Prover.raw_shifted_risk),
    "theorem_3.5": Rule("excess_risk", True, "concentration", Prover.theorem),
    "theorem_4.5": Rule("excess_risk", False, "concentration", Prover.theorem),
    "theorem_4.5_all_weights": Rule(
        "excess_risk", False, "concentration", Prover.theorem_for_all_weights
    ),
}
