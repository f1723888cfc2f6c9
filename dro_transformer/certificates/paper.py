"""The second paper's bounds on the excess risk, through concentration in Wasserstein distance."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dro_transformer._support import (
    InputError,
    exponential,
    instance_of,
    logarithm,
    probability,
    product,
    real_number,
    whole_number,
)
from dro_transformer.certificates.constants import Geometry, constants_of, policy_class
from dro_transformer.control import Problem
from dro_transformer.model import Transformer, setting_of
from dro_transformer.robust import SUPPORTS, WassersteinBall, ball_record

# By whether the model is robust, and whether it is quantized.
_THEOREMS = {(False, True): "3.5", (False, False): "4.5", (True, True): "5.7", (True, False): "5.9"}
NO_LATTICE = (
    "Only a lattice of actions has a covering radius, which a bound against all weights needs. "
    "Use ActionSet.lattice in every layer."
)


@dataclass(frozen=True)
class Concentration:
    """How close, in ``W_1``, the law of the quantized samples is to the true one.

    It also holds the ball that training used. At radius 0 that plays no part, and the distance is
    the paper's own: a label weight of 1, between sequences.
    """

    geometry: Geometry
    radius: float
    label_weight: float
    delta: float

    @classmethod
    def of(
        cls, subject: Transformer | Problem, delta: float, ball: dict[str, Any]
    ) -> "Concentration":
        """Return it for a model or a problem, and a ball in the form of `ball_record`."""
        if ball["radius"] == 0:
            return cls(Geometry(setting_of(subject)), 0.0, 1.0, delta)
        geometry = Geometry(setting_of(subject), not SUPPORTS[ball["support"]].of_sequences)
        return cls(geometry, ball["radius"], ball["label_weight"], delta)

    @property
    def covered_radius(self) -> float:
        """Every law this close to the data is in the ball. No other is, if an input cannot move."""
        setting = self.geometry.setting
        return self.radius if setting.movable[: setting.input_dim].all() else 0.0

    @property
    def diameter(self) -> float:
        return (1 + self.label_weight) * self.geometry.diameter

    def distance(self, samples: int) -> float:
        """Return ``ε``, which ``W_1`` passes with probability at most ``δ``."""
        return product(self.diameter, exponential(min(0, self._log_scale - math.log(samples) / 2)))

    def beyond_ball(self, samples: int) -> float:
        """Return how far outside the ball the true law can be."""
        distance = self.distance(samples)
        return distance - self.covered_radius if distance > self.covered_radius else 0.0

    def log_samples(self, distance: float) -> float:
        """Return the logarithm of the number of samples at which ``ε`` falls to `distance`."""
        if distance >= self.diameter:
            return 0.0
        return max(0.0, 2 * (self._log_scale + math.log(self.diameter) - logarithm(distance)))

    @property
    def _log_scale(self) -> float:
        """``ln(½ √(|Z| - 1) + √(ln(1/δ) / 2))``, which is ``√n`` times the total variation."""
        log_count = self.geometry.log_sample_count
        expected = (log_count + math.log1p(-math.exp(-log_count))) / 2 - math.log(2)
        return float(np.logaddexp(expected, math.log(-math.log(self.delta) / 2) / 2))


@dataclass(frozen=True, kw_only=True)
class PaperBound:
    """A bound on the risk of the trained policy, less that of the best one.

    Attributes
    ----------
    theorem : {"3.5", "4.5", "5.7", "5.9"}
        The result of the second paper that it stands for.
    value : float
        ``statistical + quantization + action + solver_gap``. Infinite if no float holds it.
    vacuous : bool
        Whether it is no better than the largest loss.
    terms : dict of str to float
        Those four, and what the first is made of: ``lipschitz`` (``L̂_c``), ``concentration``
        (``ε``), ``radius`` (``ρ``), ``samples`` and ``log10_sample_space`` (of ``|Z|``).
    """

    theorem: str
    value: float
    vacuous: bool
    terms: dict[str, float]
    _concentration: Concentration = field(repr=False)

    def __repr__(self) -> str:
        value = "vacuous" if self.vacuous else f"excess risk <= {self.value!r}"
        return f"<PaperBound of Theorem {self.theorem}: {value}>"

    def log10_samples_needed(self, accuracy: float) -> float:
        """Return the logarithm of the number of samples at which the bound falls to `accuracy`.

        Returns
        -------
        float
            It is infinite if the terms that no sample reduces are already that large.

        Examples
        --------
        >>> from dro_transformer import make_task
        >>> paper_bound(make_task("attention", actions=3).problem).log10_samples_needed(0.01) > 20
        True
        """
        terms, covered = self.terms, self._concentration.covered_radius
        fixed = terms["quantization"] + terms["action"] + terms["solver_gap"]
        room = real_number(accuracy, "accuracy", positive=True) - fixed
        if room <= 0:
            return math.inf
        # Solve ε + ρ + max(0, ε - covered) = room / L̂_c.
        spare = room / terms["lipschitz"] - terms["radius"]
        if not spare > 0:
            return math.inf
        return self._concentration.log_samples(min(spare, (spare + covered) / 2)) / math.log(10)


def paper_bound(
    problem: Problem,
    ball: WassersteinBall | None = None,
    *,
    quantized: bool = True,
    all_weights: bool = False,
    samples: int | None = None,
    delta: float = 0.05,
) -> PaperBound:
    """Evaluate Theorem 3.5, 4.5, 5.7 or 5.9 for the exact minimizer of a problem, without solving.

    The excess risk is at most ``L̂_c (ε + max(ε, ρ))``, plus ``2η`` in the base model, with

    ``ε = (1 + κ) D_X min(1, ½ √((|Z| - 1)/n) + √(ln(1/δ)/(2n)))``.

    The formulas are our own derivations. This function only evaluates them: `certify` also checks
    that their assumptions hold for a trained model.

    Parameters
    ----------
    problem : Problem
    ball : WassersteinBall, optional
        For the robust minimizer (5.7 and 5.9) and not the empirical one (3.5 and 4.5). It needs
        order 1, a finite label weight, and the support ``"sequences"`` or ``"measures"``.
    quantized : bool
        False gives the bound for the base model (4.5 and 5.9).
    all_weights : bool
        Compare the base model with all weights in the box of a lattice, which adds ``η_a``.
    samples : int, optional
        By default the problem's own number.
    delta : float
        The bound fails with at most this probability.

    Returns
    -------
    PaperBound
        It is about the risk in the units of the box. On all but the smallest grids it is vacuous.

    Examples
    --------
    >>> from dro_transformer import make_task
    >>> bound = paper_bound(make_task("attention", actions=3).problem, samples=10**6)
    >>> bound.theorem, bound.vacuous
    ('3.5', True)
    """
    problem = instance_of(problem, "problem", Problem)
    ball = WassersteinBall(0.0) if ball is None else instance_of(ball, "ball", WassersteinBall)
    if obstacle := ball_obstacle(ball_record(ball)):
        raise InputError(obstacle)
    if all_weights and quantized:
        raise InputError("all_weights=True is about the base model. Add quantized=False.")
    if all_weights and any(actions.covering_radius is None for actions in problem.actions):
        raise InputError(NO_LATTICE)
    samples = len(problem.data) if samples is None else whole_number(samples, "samples")
    concentration = Concentration.of(problem, probability(delta, "delta"), ball_record(ball))
    return excess_bound(problem, concentration, samples, quantized, all_weights)


def is_raw(support: str) -> bool:
    """Return whether a support's losses, and so its searches' values, are against raw targets."""
    return support in SUPPORTS and SUPPORTS[support].raw


def ball_obstacle(ball: dict[str, Any]) -> str | None:
    """Say why the theorems do not cover training on a ball, if they do not."""
    if is_raw(ball["support"]):
        return (
            "The paper's theorems are about rounded samples, and this ball is about the raw ones. "
            'Train with the support "sequences".'
        )
    if ball["radius"] == 0:
        return None
    if ball["support"] not in SUPPORTS:
        return (
            "The ball is a list of scenarios, which can miss the sample that matters. Train with "
            'the support "sequences".'
        )
    if ball["order"] != 1 or math.isinf(ball["label_weight"]):
        return (
            f"The paper's theorems need order 1 and a finite label weight, but the ball has order "
            f"{ball['order']} and label weight {ball['label_weight']:g}. Train with such a ball."
        )
    return None


def excess_bound(
    subject: Transformer | Problem,
    concentration: Concentration,
    samples: int,
    quantized: bool,
    all_weights: bool,
    solver_gap: float = 0.0,
) -> PaperBound:
    """Add up the terms of the theorem for a class of policies, a ball and a number of samples."""
    geometry, radius = concentration.geometry, concentration.radius
    constants = constants_of(geometry, policy_class(subject), concentration.label_weight)
    distance = concentration.distance(samples)
    moved = distance + radius + concentration.beyond_ball(samples)
    summands = {
        "statistical": product(constants.quantized_loss, moved),
        "quantization": 0.0 if quantized else 2 * constants.quantization_error,
        "action": (constants.action_error or 0.0) if all_weights else 0.0,
        "solver_gap": solver_gap,
    }
    value = sum(summands.values())
    return PaperBound(
        theorem=_THEOREMS[radius > 0, quantized],
        value=value,
        vacuous=value >= setting_of(subject).loss.largest(),
        terms={
            **summands,
            "lipschitz": constants.quantized_loss,
            "concentration": distance,
            "radius": radius,
            "samples": samples,
            "log10_sample_space": geometry.log_sample_count / math.log(10),
        },
        _concentration=concentration,
    )
