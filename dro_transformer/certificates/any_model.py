"""The certificate of a model of which only the predictions are known."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import NOTHING, InputError, seen_by
from dro_transformer.certificates.assumptions import WINDOWS, holdout_obstacle
from dro_transformer.certificates.certificate import Certificate, Route
from dro_transformer.certificates.evidence import Evidence
from dro_transformer.certificates.overlap import check_is_new
from dro_transformer.certificates.routes import mean_route
from dro_transformer.certificates.targets import TargetRange
from dro_transformer.data import Dataset
from dro_transformer.model import Predictor, error_of_mean, squared_errors

_NO_RANGE = (
    "No sample can bound the mean of an unbounded error. Give target_range=, or read the bounds on "
    "quantiles."
)


def certify_predictor(
    predict: Predictor,
    holdout: Dataset | None,
    data: Dataset | None,
    target_range: tuple[ArrayLike, ArrayLike] | None,
    delta: float,
) -> Certificate:
    """Take the hold-out route, with all of ``δ``. `data` is what the model was trained on."""
    if holdout is None:
        raise InputError("Only samples that this model never saw can certify it. Give holdout=.")
    shapes = holdout.x.shape[1:], holdout.y.shape[1:]
    if data is not None and (data.x.shape[1:], data.y.shape[1:]) != shapes:
        raise InputError(f"data is {data!r}, but holdout is {holdout!r}. Give sequences alike.")
    if data is None:
        caveats = [
            "Nothing records what this model saw. The bounds are void if the hold-out set played "
            "any part in making or choosing it."
        ]
    else:
        caveats = check_is_new(holdout, seen_by(data), NOTHING)
    if holdout.windows:
        caveats.append(WINDOWS)
    if (outputs := predict(holdout.x)).shape != holdout.y.shape:
        raise InputError(
            f"The model's output has shape {outputs.shape}, but the hold-out's targets have "
            f"{holdout.y.shape}. Give data that the model was made for."
        )
    scored, ends, largest = np.ones(shapes[1], bool), None, math.inf
    scored[:-1] = not holdout.one_target  # then only the last token counts, as in a `Problem`
    if target_range is not None:
        known = {"hold-out set": holdout, "training data": data}
        targets = TargetRange.stated(target_range, scored, known)
        ends, largest = targets.ends, targets.largest_error(targets.low, targets.high)
        clipped = np.clip(outputs, targets.low, targets.high)
        changed = (clipped != outputs)[:, scored]
        caveats.append(
            "Every figure is about the model with its outputs clipped to the targets' range, which "
            f"changed {changed.sum():,} of its {changed.size:,} values on the hold-out set. "
            "Clip them when you use it."
        )
        outputs = clipped
    errors, weighted = squared_errors(outputs, holdout.y, scored), holdout_obstacle(holdout)
    if obstacle := weighted or (_NO_RANGE if ends is None else None):
        route = Route(quantity="mse", quantized=True, withheld=obstacle)
    else:
        evidence = Evidence(samples=len(holdout), log_policies=0.0, data=holdout)
        route = mean_route("mse", True, evidence, errors, largest, delta)
    return Certificate(
        delta=delta,
        largest_loss=math.inf,
        largest_base_loss=math.inf,
        routes={"holdout_mse": route},
        caveats=tuple(caveats),
        target_range=ends,
        measured_mse=float(holdout.weights @ errors),
        mean_mse=error_of_mean(holdout, scored),
        measured_on="holdout",
        largest_mse=largest,
        _errors=errors[:0] if weighted else errors,
    )
