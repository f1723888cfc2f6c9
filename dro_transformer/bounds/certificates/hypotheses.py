"""A model and all that is known about it, from which it follows which routes are open."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from dro_transformer.bounds.certificates.assumptions import (
    HOLD_OUT,
    class_obstacle,
    holdout_obstacle,
)
from dro_transformer.bounds.certificates.evidence import Evidence
from dro_transformer.bounds.constants.paper import ball_obstacle
from dro_transformer.data import Dataset
from dro_transformer.layers import distinct_count, family_of
from dro_transformer.model import Training, Transformer, network_of, setting_of
from dro_transformer.robust import SUPPORTS, WassersteinBall, kind_of

_HEADLINE = ("finite_class", "holdout")
_GIVE_DATA = "Give the training samples as data."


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
    assume_fixed: bool

    @cached_property
    def obstacles(self) -> dict[str, str | None]:
        """For each event that ``δ`` pays for, why it is of no use, if it is not."""
        training = self.model.provenance.training
        unfixed = class_obstacle(self.model.provenance, self.assume_fixed)
        unmeasured = unsearched = None
        if training is None and self.data is None:
            unmeasured = f"No search recorded this model's training risk. {_GIVE_DATA}"
        if self.empirical is None:
            unsearched = (
                "Only a search at radius 0 bounds every policy's empirical risk from below. Solve "
                "the problem without a ball, and give that solution as empirical."
            )
        if training is None:
            unsolved: str | None = "No search chose this policy. Train it with solve."
        else:
            unsolved = ball_obstacle(asdict(training))
        finite_class, holdout = unfixed or unmeasured, holdout_obstacle(self.holdout)
        return {
            "finite_class": finite_class,
            "finite_class_base": finite_class,
            "holdout": holdout,
            "holdout_base": holdout,
            "best_policy": unfixed or unsearched,
            "shift": self._ball_obstacle or (holdout and (unfixed or self._shift_data_obstacle)),
            "concentration": unfixed or unsolved,
        }

    def shares(self, delta: float) -> dict[str, float]:
        """Split ``δ``: half for the headline's open routes, and half for all the other events.

        The split must not depend on the samples' values. Whether the other events are of use may,
        through a radius that the data chose, so they get their shares even when they are not.
        """
        headline = [event for event in _HEADLINE if not self.obstacles[event]]
        others = [event for event in self.obstacles if event not in _HEADLINE]
        return {event: delta / 2 / len(group) for group in (headline, others) for event in group}

    @cached_property
    def on_training(self) -> Evidence:
        provenance = self.model.provenance
        layer, families = setting_of(self.model).layer, map(family_of, provenance.action_sets)
        log_policies = sum(math.log(distinct_count(family, layer)) for family in families)
        if (training := provenance.training) is None:
            return self._measured(self.data, log_policies)
        return Evidence(
            samples=provenance.samples,
            log_policies=log_policies,
            risk=training.train_risk,
            base_risk=training.base_train_risk,
            data=self.data,
        )

    @cached_property
    def on_holdout(self) -> Evidence:
        return self._measured(self.holdout, 0.0)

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
    def _ball_obstacle(self) -> str | None:
        ball, training = self.shift_ball, self.model.provenance.training
        listed = training and training.support not in SUPPORTS
        if kind_of(ball).listed if ball else listed:
            return (
                "The ball is a list of scenarios, which can miss the shift that matters. Give a "
                'ball with the support "sequences".'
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

    def _measured(self, data: Dataset | None, log_policies: float) -> Evidence:
        assert data is not None
        return Evidence(
            samples=len(data),
            log_policies=log_policies,
            risk=float(network_of(self.model).losses(data).mean()),
            base_risk=float(network_of(self.model, quantized=False).losses(data).mean()),
            data=data,
        )
