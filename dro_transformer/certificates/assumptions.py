"""What the routes assume. An obstacle is a failed assumption with its remedy; None means none."""

import numpy as np

from dro_transformer._support import Array, InputError, to_json
from dro_transformer.certificates.constants.paper import is_raw
from dro_transformer.certificates.overlap import are_same, check_is_new
from dro_transformer.certificates.targets import TargetRange, describe_range
from dro_transformer.data import Dataset
from dro_transformer.model import (
    Provenance,
    Training,
    Transformer,
    describe_action_sets,
    describe_setting,
    setting_of,
    steered_by,
    trained_on,
)
from dro_transformer.robust import WassersteinBall, ground_cost

HOLD_OUT = "Keep samples out of training, and give them as holdout=."
WINDOWS = (
    "The samples are windows of one series, so they are not independent, least of all if they "
    "overlap. The bounds assume that they are: read them as a guide, not as proof."
)


def class_obstacle(provenance: Provenance, assume_fixed: bool) -> str | None:
    """Routes on the training samples need equal weights, and a class fixed before the draw."""
    reasons = []
    for name, origin in (("actions", provenance.actions), ("scaling", provenance.scaling)):
        if origin == "chosen":
            reasons.append(f"The data chose the {name}.")
        elif origin == "unknown" and not assume_fixed:
            reasons.append(
                f"Nothing records where the {name} came from: if the data played no part, say so "
                "with assume_fixed."
            )
    if not provenance.equal_weights:
        reasons.append("The training samples have unequal weights.")
    return " ".join([*reasons, HOLD_OUT]) if reasons else None


def holdout_obstacle(holdout: Dataset | None) -> str | None:
    if holdout is None:
        return f"There is no hold-out set. {HOLD_OUT}"
    if np.ptp(holdout.weights) > 0:
        return "The hold-out samples have unequal weights. Give independent draws without weights."
    return None


def empirical_search(model: Transformer) -> Training | None:
    """Return the record of a model's search, if that minimized the risk against rounded targets."""
    training = model.provenance.training
    if training is None or training.radius or is_raw(training.support):
        return None
    return training


def check_empirical(model: Transformer, other: Transformer) -> None:
    """Refuse `other` unless a search at radius 0 chose it, in the problem that `model` is from."""
    # A file of format 1 has its sampled sets written out, so that form is compared if need be.
    same = (_problem_of(other, brief) == _problem_of(model, brief) for brief in (True, False))
    first, second = (trained_on(each.provenance).exact for each in (model, other))
    differ = first is not None and second is not None and set(first) != set(second)
    training = other.provenance.training
    if training is None or training.radius or differ or not any(same):
        raise InputError(
            "empirical is not the solution, at radius 0, of the problem that the model came from. "
            "Solve that problem, with the same data, actions and options, without a ball."
        )


def _problem_of(model: Transformer, brief: bool) -> tuple[object, ...]:
    provenance = model.provenance
    arrays: dict[str, Array] = {"samples": np.sort(trained_on(provenance).samples)}
    header = (
        describe_setting(setting_of(model)),
        describe_action_sets(provenance.action_sets, arrays, brief),
    )
    contents = [(array.shape, array.tobytes()) for array in arrays.values()]
    return to_json(header), provenance.equal_weights, contents


def is_training_set(model: Transformer, data: Dataset) -> bool:
    return are_same(data, trained_on(model.provenance))


def check_training_data(model: Transformer, data: Dataset) -> None:
    setting_of(model).inputs.describe_outside(data.x)  # refuses another shape
    if not is_training_set(model, data):
        raise InputError(
            f"The {len(data):,} samples in data are not the {model.provenance.samples:,} that the "
            "model was trained on. Give exactly those, or give new samples as holdout."
        )


def check_holdout(model: Transformer, holdout: Dataset) -> list[str]:
    """Refuse a hold-out set that the model does not take or has seen, and return its caveats."""
    setting, provenance = setting_of(model), model.provenance
    caveats = []
    if outside := setting.inputs.describe_outside(holdout.x):
        caveats.append(f"In the hold-out set, {outside}. The model clips such inputs.")
    if outside := setting.targets.describe_outside(holdout.y):
        caveats.append(
            f"In the hold-out set, {outside}. A risk clips such targets, and so hides a part of "
            "the error; a mean squared error does not."
        )
    return caveats + check_is_new(holdout, trained_on(provenance), steered_by(provenance))


def model_caveats(
    provenance: Provenance, holdout: Dataset | None, targets: TargetRange, assume_fixed: bool
) -> list[str]:
    caveats = []
    if provenance.windows or (holdout is not None and holdout.windows):
        caveats.append(WINDOWS)
    if targets.guessed:
        caveats.append(
            f"No range was stated for the targets, so {describe_range(*targets.ends)} is a guess: "
            "the training data's, with a margin. One rare target beyond it can make the mean "
            "squared error larger than any bound; quantiles are not affected. If you know the "
            "range, certify with target_range=."
        )
    if assume_fixed and "unknown" in (provenance.actions, provenance.scaling):
        caveats.append(
            "You vouched, with assume_fixed, that the data played no part in the arrays you gave."
        )
    return caveats


def shift_caveats(model: Transformer, ball: WassersteinBall) -> list[str]:
    """Say what no law in the ball changes, so that no radius covers a change in it."""
    setting = setting_of(model)
    names = model.input_names or [f"x[..., {index}]" for index in range(setting.input_dim)]
    fixed = [
        f"the input {n!r}" for n, free in zip(names, setting.movable, strict=False) if not free
    ]
    fixed += [] if ground_cost(ball).moves_targets else ["the targets"]
    if not fixed:
        return []
    return [
        f"A shift must leave fixed, in every sample: {', '.join(fixed)}. A shift that changes "
        "their law, however little, is outside the ball, and no bound here covers it."
    ]
