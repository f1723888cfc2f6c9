"""What the routes assume. An obstacle is a failed assumption with its remedy; None means none."""

import numpy as np

from dro_transformer._support import Array, InputError, seen_by, to_json
from dro_transformer.bounds.certificates.overlap import are_same, holds_copies
from dro_transformer.data import STRETCH, Dataset
from dro_transformer.model import (
    Provenance,
    Training,
    Transformer,
    describe_action_sets,
    describe_setting,
    setting_of,
    steering_prints,
    training_prints,
)

HOLD_OUT = "Keep samples out of training, and give them as holdout=."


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
    """Return the record of a model's search, if that was at radius 0."""
    training = model.provenance.training
    return training if training is not None and training.radius == 0 else None


def check_empirical(model: Transformer, other: Transformer) -> None:
    """Refuse `other` unless a search at radius 0 chose it, in the problem that `model` is from."""
    # A file of format 1 has its sampled sets written out, so that form is compared if need be.
    same = (_problem_of(other, brief) == _problem_of(model, brief) for brief in (True, False))
    if empirical_search(other) is None or not any(same):
        raise InputError(
            "empirical is not the solution, at radius 0, of the problem that the model came from. "
            "Solve that problem, with the same data, actions and options, without a ball."
        )


def _problem_of(model: Transformer, brief: bool) -> tuple[object, ...]:
    provenance = model.provenance
    arrays: dict[str, Array] = {"samples": np.sort(training_prints(provenance))}
    header = (
        describe_setting(setting_of(model)),
        describe_action_sets(provenance.action_sets, arrays, brief),
    )
    contents = [(array.shape, array.tobytes()) for array in arrays.values()]
    return to_json(header), provenance.equal_weights, contents


def is_training_set(model: Transformer, data: Dataset) -> bool:
    return are_same(seen_by(data).samples, training_prints(model.provenance))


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
    outside = [
        setting.inputs.describe_outside(holdout.x),
        setting.targets.describe_outside(holdout.y),
    ]
    caveats = [
        f"In the hold-out set, {text}, and were clipped. The bounds do not count the error that "
        "clipping hides."
        for text in outside
        if text
    ]
    prints = seen_by(holdout).samples
    seen = {
        "the model was trained on": training_prints(provenance),
        "steered a choice of actions, scaling, scenarios or radius": steering_prints(provenance),
    }
    for role, known in seen.items():
        if not (count := np.count_nonzero(np.isin(prints, known))):
            continue
        shared = f"{count:,} of the {len(holdout):,} hold-out samples equal samples that {role}"
        if holds_copies(prints, known):
            raise InputError(
                f"{shared}, so this is no hold-out set. Give samples that training never saw. If "
                "these are fresh draws from a few possible values, give more of them."
            )
        caveats.append(
            f"{shared}. Fresh draws from a small population do that; copies would void the bounds."
        )
    if np.isin(seen_by(holdout).stretches, seen_by(provenance).stretches).any():
        raise InputError(
            f"The hold-out series repeats {STRETCH} or more steps of a series that training saw, "
            "so it is no hold-out set. Give a later period."
        )
    return caveats


def model_caveats(provenance: Provenance, holdout: Dataset | None, assume_fixed: bool) -> list[str]:
    caveats = []
    if provenance.windows or (holdout is not None and holdout.windows):
        caveats.append(
            "The samples are windows of one series, so they are not independent, least of all if "
            "they overlap. The bounds assume that they are: read them as a guide, not as proof."
        )
    if provenance.scaling == "chosen":
        caveats.append(
            "The range was fitted to the data, so new targets may lie outside it. The bounds are "
            "on the loss against targets clipped to that range."
        )
    if assume_fixed and "unknown" in (provenance.actions, provenance.scaling):
        caveats.append(
            "You vouched, with assume_fixed, that the data played no part in the arrays you gave."
        )
    return caveats
