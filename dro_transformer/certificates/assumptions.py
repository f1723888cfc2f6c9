"""What the routes assume. An obstacle is a failed assumption with its remedy; None means none."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Array, Bools, Floats, InputError, per_coordinate, to_json
from dro_transformer.certificates.constants import output_box
from dro_transformer.certificates.overlap import are_same, check_is_new
from dro_transformer.certificates.paper import is_raw
from dro_transformer.data import Dataset
from dro_transformer.model import (
    Provenance,
    Training,
    Transformer,
    describe_action_sets,
    describe_setting,
    scored_entries,
    setting_of,
    squared_errors,
    steered_by,
    trained_on,
)
from dro_transformer.robust import WassersteinBall, ground_cost

_SLACK = 1e-6  # of the range, as for the model's own: float32 data may pass an end by rounding
_MARGIN, _GROWTH, _REST = 0.1, 3.0, 0.2  # of a fitted range; `of_model` says how


@dataclass(frozen=True, eq=False)
class TargetRange:
    """The assumption that the `scored` entries of every target lie between `low` and `high`.

    A bound that rests on it may spend only `share` of its ``δ``. A `guessed` one was not stated.
    """

    low: Floats
    high: Floats
    scored: Bools
    share: float = 1.0
    guessed: bool = False

    @classmethod
    def stated(
        cls, ends: tuple[ArrayLike, ArrayLike], scored: Bools, known: dict[str, Dataset | None]
    ) -> "TargetRange":
        """Check the argument `target_range`, also against the `known` samples."""
        try:
            low, high = ends
        except (TypeError, ValueError):
            raise InputError(f"target_range={ends!r} is not a pair. Give (low, high).") from None
        low, high = per_coordinate(**{"target_range's low": low, "target_range's high": high})
        if low.size not in (1, dim := scored.shape[1]) or np.any(low >= high):
            raise InputError(
                f"target_range= goes from {low.tolist()} to {high.tolist()}. Give each high above "
                f"its low: one of each for all of the targets' {dim} coordinates, or one for each."
            )
        stated = cls(np.broadcast_to(low, dim), np.broadcast_to(high, dim), scored)
        for name, data in known.items():
            if data is not None and (outside := stated.describe_outside(data)):
                raise InputError(f"In the {name}, {outside}. Give a target_range= that holds all.")
        return stated

    @classmethod
    def of_model(cls, model: Transformer, holdout: Dataset | None) -> "TargetRange":
        """Return the model's range or, if that was fitted, a wider one that holds the hold-out.

        New targets are sure to leave a fitted range. It is widened at both ends by 10%, 30%, 90%, …
        of itself. These are fixed before the hold-out is seen, and share ``δ`` as 0.8, 0.16, ….
        """
        setting = setting_of(model)
        low, high, scored = setting.targets.low, setting.targets.high, scored_entries(setting)
        if model.provenance.scaling != "chosen":
            return cls(low, high, scored)
        margin, share = _MARGIN * (high - low), 1 - _REST
        while True:
            wider = cls(low - margin, high + margin, scored, share, guessed=True)
            if holdout is None or not wider.describe_outside(holdout) or share < 1e-6:
                return wider
            margin, share = margin * _GROWTH, share * _REST

    def describe_outside(self, data: Dataset) -> str | None:
        """Say how many targets contradict the assumption, if any do."""
        slack = _SLACK * self.high - _SLACK * self.low
        outside = ((data.y < self.low - slack) | (data.y > self.high + slack)) & self.scored
        if not outside.any():
            return None
        found = data.y[outside]
        return (
            f"{len(found):,} of the targets' values lie outside {describe_range(*self.ends)}, such "
            f"as {found[np.argmax(abs(found))]:.6g}"
        )

    @property
    def ends(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return tuple(self.low.tolist()), tuple(self.high.tolist())

    def largest_error(self, low: Floats, high: Floats) -> float:
        """Bound a sample's mean squared error, given that the outputs lie between these ends."""
        with np.errstate(over="ignore"):
            return self._mean_square(np.maximum(high - self.low, self.high - low))

    def largest_model_error(self, model: Transformer, quantized: bool) -> float:
        """The same, from the outputs that a model is proved to stay within."""
        low, high = map(setting_of(model).targets.from_box, output_box(model, quantized))
        return self.largest_error(low, high)

    def overshoot(self, low: Floats, high: Floats) -> float:
        """Bound the root mean square by which clipping to these ends moves a target."""
        return math.sqrt(self._mean_square(np.maximum(low - self.low, self.high - high).clip(0)))

    def _mean_square(self, gaps: Floats) -> float:
        return float(squared_errors(gaps, np.zeros(self.scored.shape), self.scored))


def describe_range(low: tuple[float, ...], high: tuple[float, ...]) -> str:
    ranges = [_interval(start, end) for start, end in zip(low, high, strict=True)]
    return ranges[0] if len(set(ranges)) == 1 else " x ".join(ranges)


def _interval(low: float, high: float) -> str:
    """Write the ends with as many digits as show four of the width."""
    digits = 4 + math.ceil(math.log10(max(abs(low), abs(high)) / (high / 2 - low / 2)))
    return f"[{low:.{digits}g}, {high:.{digits}g}]"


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
