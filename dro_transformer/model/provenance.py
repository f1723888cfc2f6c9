"""How a model came about: what a certificate needs to know to be valid."""

from dataclasses import dataclass, field
from typing import Literal

from dro_transformer._support import Origin, Seen
from dro_transformer.data import Arrangement
from dro_transformer.layers import ActionSet, Weights

# "optimal" is proved. The others say why a run ended first: the clock, the fixed amount of work,
# Ctrl-C, the gap that the user accepts, or an adversary whose bounds did not meet.
Status = Literal["optimal", "time_limit", "work_limit", "interrupted", "gap_reached", "bracketed"]


@dataclass(frozen=True, kw_only=True)
class Training:
    """The outcome of the search that chose a model's policy.

    Attributes
    ----------
    value, lower_bound, status
        As in `Solution`.
    train_risk, base_train_risk : float
        The empirical risk of the quantized and of the base model.
    train_mse, base_train_mse, mean_mse : float or None
        Their mean squared errors in the user's units, and that of predicting the mean target. None
        in a model from release 0.1.0.
    radius, label_weight, order, support
        The ball. The support is one of those of `WassersteinBall`, or ``"scenarios"``.
    """

    value: float
    lower_bound: float
    status: Status
    train_risk: float
    base_train_risk: float
    train_mse: float | None = None
    base_train_mse: float | None = None
    mean_mse: float | None = None
    radius: float = 0.0
    label_weight: float = 1.0
    order: int = 1
    support: str = "sequences"


@dataclass(frozen=True, eq=False, kw_only=True)
class Provenance:
    """What a model was chosen from, and with which data.

    Attributes
    ----------
    actions, scaling, radius : {"fixed", "chosen", "unknown"}
        Whether each was fixed without the data, was chosen from it, or was passed as arrays.
    action_sets : tuple of ActionSet
        The class of policies, as one set per layer.
    policy : tuple of int
        The model's place in that class.
    samples : int
        The number of training samples.
    equal_weights, windows : bool
        Whether they were weighted equally, and whether they were windows of one series.
    training : Training or None
        None if no search chose the policy.
    """

    actions: Origin
    scaling: Origin
    radius: Origin
    action_sets: tuple[ActionSet, ...]
    policy: tuple[int, ...]
    samples: int
    equal_weights: bool
    windows: bool
    training: Training | None
    _arrangement: Arrangement = field(repr=False)
    # The training samples come first, and then all others that steered a choice.
    _seen: Seen = field(repr=False)


def chosen_weights(provenance: Provenance) -> tuple[Weights, ...]:
    chosen = zip(provenance.action_sets, provenance.policy, strict=True)
    return tuple(actions[index] for actions, index in chosen)


def trained_on(provenance: Provenance) -> Seen:
    return provenance._seen[: provenance.samples]


def steered_by(provenance: Provenance) -> Seen:
    """Return the other samples that steered a choice."""
    return provenance._seen[provenance.samples :]
