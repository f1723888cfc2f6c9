"""How a model came about: what a certificate needs to know to be valid."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dro_transformer._origin import Origin
from dro_transformer.data._dataset import Dataset
from dro_transformer.layers._actions import ActionSet

Fingerprints = NDArray[np.uint64]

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
    radius, label_weight, order, support
        The ball. The support is ``"sequences"``, ``"measures"`` or ``"scenarios"``.
    """

    value: float
    lower_bound: float
    status: Status
    train_risk: float
    base_train_risk: float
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
    # One fingerprint for each training sample, and for each other one that steered a choice.
    _trained_on: Fingerprints = field(repr=False)
    _also_saw: Fingerprints = field(repr=False)


def fingerprints(data: Dataset) -> Fingerprints:
    """Return a hash of each sample, by which a later hold-out set is checked.

    Values are hashed as float32, so that a sample is still known after a trip through such a file.
    """
    with np.errstate(over="ignore"):
        rows = np.concatenate([data.x, data.y], axis=2).astype("<f4") + np.float32(0)  # no -0.0
    digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(digests, dtype="<u8")
