"""What the routes assume. An obstacle is a failed assumption with its remedy; None means none."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Array, Bools, Floats, InputError, per_coordinate, to_json
from dro_transformer.certificates.confidence import Evidence
from dro_transformer.certificates.constants import largest_model_loss, output_box
from dro_transformer.certificates.paper import ball_obstacle, is_raw
from dro_transformer.data import Dataset, are_same, by_names
from dro_transformer.layers import distinct_count, family_of
from dro_transformer.model import (
    Training,
    Transformer,
    describe_action_sets,
    describe_setting,
    error_of_mean,
    losses_and_errors,
    network_of,
    scored_entries,
    setting_of,
    squared_errors,
    trained_on,
)
from dro_transformer.robust import SUPPORTS, WassersteinBall, ground_cost, kind_of, shift_sizes
from dro_transformer.training import training_ball

_SLACK = 1e-6  # of the range, as for the model's own: float32 data may pass an end by rounding
_MARGIN, _GROWTH, _REST = 0.1, 3.0, 0.2  # of a fitted range; `of_model` says how

Known = dict[str, Dataset | None]  # samples, by what a message calls them


@dataclass(frozen=True, eq=False)
class TargetRange:
    """The assumption that the `scored` entries of every target lie between `low` and `high`.

    A bound that rests on it may spend only `share` of its ``δ``. A `guessed` one was not stated.

    A linear path follows its inputs out of any range. So for such a model a stated range must hold
    the predictions too, and a guessed one only limits the errors of `model` and of its base model,
    to half its width.
    """

    low: Floats
    high: Floats
    scored: Bools
    share: float = 1.0
    guessed: bool = False
    model: Transformer | None = None

    @classmethod
    def stated(
        cls,
        ends: tuple[ArrayLike, ArrayLike],
        scored: Bools,
        known: Known,
        model: Transformer | None = None,
    ) -> "TargetRange":
        """Check the argument `target_range`, also for a `contradiction`."""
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
        if outside := stated.contradiction(known, model):
            raise InputError(f"{outside}. Give a target_range= that holds all.")
        return stated

    @classmethod
    def of_model(cls, model: Transformer, known: Known) -> "TargetRange":
        """Return the model's range or, if that was fitted, a wider one that holds the samples.

        New targets are sure to leave a fitted range. It is widened at both ends by 10%, 30%, 90%, …
        of itself. These are fixed before the hold-out is seen, and share ``δ`` as 0.8, 0.16, ….
        """
        setting = setting_of(model)
        low, high, scored = setting.targets.low, setting.targets.high, scored_entries(setting)
        unbounded = None if model.linear is None else model
        if model.provenance.scaling != "chosen" and unbounded is None:
            return cls(low, high, scored)
        margin, share = _MARGIN * (high - low), 1 - _REST
        while True:
            wider = cls(low - margin, high + margin, scored, share, True, unbounded)
            if not wider.contradiction(known, model) or share < 1e-6:
                return wider
            margin, share = margin * _GROWTH, share * _REST

    def contradiction(self, known: Known, model: Transformer | None) -> str | None:
        """Say what contradicts the assumption, if the `known` samples or a model's record do."""
        for name, data in known.items():
            if data is not None and (outside := self._describe_outside(data)):
                return f"In the {name}, {outside}"
        return None if model is None else self._describe_record(model)

    def _describe_record(self, model: Transformer) -> str | None:
        """Say so if a model recorded a mean error above the largest that the assumption allows.

        That is all that a saved model knows of its samples. It says nothing of clipped predictions.
        """
        training, clipped = model.provenance.training, model.linear and self.model is None
        if training is None or clipped:
            return None
        for quantized, error in ((True, training.train_mse), (False, training.base_train_mse)):
            largest = self.largest_model_error(model, quantized)
            if error and error > largest * (1 + 10 * _SLACK):
                return (
                    f"In training, the {'' if quantized else 'base '}model's mean squared error "
                    f"was {error:.4g}, but none is above {largest:.4g} if {self.condition(False)}"
                )
        return None

    def _describe_outside(self, data: Dataset) -> str | None:
        """Say how many targets contradict the assumption, if any do."""
        if self.model is not None:
            networks = (network_of(self.model, quantized) for quantized in (True, False))
            errors = np.maximum(*(abs(n.predict(data.x, quiet=True) - data.y) for n in networks))
            count = np.count_nonzero((errors > self._error_limits) & self.scored)
            if not count:
                return None
            return f"{count:,} predictions are off by more than {self._describe_limits()}"
        slack = _SLACK * self.high - _SLACK * self.low
        outside = ((data.y < self.low - slack) | (data.y > self.high + slack)) & self.scored
        if not outside.any():
            return None
        found = data.y[outside]
        return (
            f"{len(found):,} of the targets' values lie outside {describe_range(*self.ends)}, such "
            f"as {found[np.argmax(abs(found))]:.6g}"
        )

    def condition(self, clipped: bool) -> str:
        """Word the assumption as a clause, which also says if predictions must be `clipped`."""
        clause = f"all targets lie in {describe_range(*self.ends)}"
        if self.model is not None:
            clause = f"no prediction is off by more than {self._describe_limits()}"
        elif clipped:
            clause += " and the predictions are clipped to that range"
        return clause + " (a guess)" * self.guessed

    @property
    def _error_limits(self) -> Floats:
        """The largest error in each coordinate that a guess allows a model with a linear path."""
        return (self.high - self.low) / 2

    def _describe_limits(self) -> str:
        """Write `_error_limits` for a message."""
        return " x ".join(f"{limit:.4g}" for limit in self._error_limits)

    @property
    def ends(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return tuple(self.low.tolist()), tuple(self.high.tolist())

    def largest_error(self, low: Floats, high: Floats) -> float:
        """Bound a sample's mean squared error, given that the outputs lie between these ends."""
        with np.errstate(over="ignore"):
            return self._mean_square(np.maximum(high - self.low, self.high - low))

    def largest_model_error(self, model: Transformer, quantized: bool) -> float:
        """Bound that error from the outputs that a model is proved, or assumed, to stay within."""
        if self.model is not None:
            return self._mean_square(self._error_limits)
        if model.linear is not None:
            return self.largest_error(self.low, self.high)
        low, high = map(setting_of(model).targets.from_box, output_box(model, quantized))
        return self.largest_error(low, high)

    def overshoot(self, low: Floats, high: Floats) -> float:
        """Bound the root mean square by which clipping to these ends moves a target."""
        return math.sqrt(self._mean_square(np.maximum(low - self.low, self.high - high).clip(0)))

    def _mean_square(self, gaps: Floats) -> float:
        """Return the mean square, over the scored entries, of one gap for each coordinate."""
        return float(squared_errors(gaps, np.zeros(self.scored.shape), self.scored))


def describe_range(low: tuple[float, ...], high: tuple[float, ...]) -> str:
    """Write a range of targets: one interval, or one for each coordinate."""
    ranges = [_interval(start, end) for start, end in zip(low, high, strict=True)]
    return ranges[0] if len(set(ranges)) == 1 else " x ".join(ranges)


def _interval(low: float, high: float) -> str:
    """Write the ends with as many digits as show four of the width."""
    digits = 4 + math.ceil(math.log10(max(abs(low), abs(high)) / (high / 2 - low / 2)))
    return f"[{low:.{digits}g}, {high:.{digits}g}]"


_GIVE_DATA = "Give the training samples as data=."
HOLD_OUT = "Keep samples out of training, and give them as holdout=."
DEPENDENT = (
    "The samples are windows of a series, so they are not independent, and nothing is proved about "
    "new data. If they are far enough apart to be independent, say so with assume_independent=True."
)


class Withheld(Exception):
    """A route is closed. The message names the assumption that fails, and the remedy."""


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
    # Listing a sampled set is slow, and needed only if the other model holds it as a list.
    same = (_problem_of(other, listed) == _problem_of(model, listed) for listed in (False, True))
    first, second = (trained_on(each.provenance).exact for each in (model, other))
    differ = first is not None and second is not None and set(first) != set(second)
    training = other.provenance.training
    if training is None or training.radius or differ or not any(same):
        raise InputError(
            "empirical is not the solution, at radius 0, of the problem that the model came from. "
            "Solve that problem, with the same data, actions and options, without a ball."
        )


def _problem_of(model: Transformer, listed: bool) -> tuple[object, ...]:
    """Return what identifies a model's problem: its samples, its setting and its action sets."""
    provenance = model.provenance
    arrays: dict[str, Array] = {"samples": np.sort(trained_on(provenance).samples)}
    header = (
        describe_setting(setting_of(model)),
        describe_action_sets(provenance.action_sets, arrays, listed),
    )
    contents = [(array.shape, array.tobytes()) for array in arrays.values()]
    return to_json(header), provenance.equal_weights, contents


def is_training_set(model: Transformer, data: Dataset) -> bool:
    """Return whether `data` holds just the samples that a model was trained on, in any order."""
    data = by_names(data, model.input_names, model.target_names)
    return are_same(data, trained_on(model.provenance))


def check_training_data(model: Transformer, data: Dataset) -> None:
    """Refuse `data` unless it is the model's training set."""
    if not is_training_set(model, data):
        raise InputError(
            f"The {len(data):,} samples in data are not the {model.provenance.samples:,} that the "
            "model was trained on. Give exactly those, or give new samples as holdout."
        )


@dataclass(frozen=True, kw_only=True)
class Hypotheses:
    """The checked arguments of `certify`, and which assumptions of the routes they meet.

    `empirical` records a search of the model's class at radius 0. The obstacles, which are the
    attributes of type ``str | None``, never depend on the samples' values, since they decide how
    ``δ`` is split. What the values rule out raises `Withheld`, and forfeits its share.
    """

    model: Transformer
    data: Dataset | None
    holdout: Dataset | None
    stated_ball: WassersteinBall | None
    empirical: Training | None
    targets: TargetRange
    assume_fixed: bool
    assume_independent: bool

    @property
    def windows(self) -> bool:
        return self.model.provenance.windows or (self.holdout is not None and self.holdout.windows)

    @property
    def dependent_samples(self) -> str | None:
        return DEPENDENT if self.windows and not self.assume_independent else None

    @property
    def unfixed_class(self) -> str | None:
        """Routes on the training samples need equal weights, and a class fixed before the draw."""
        provenance, reasons = self.model.provenance, []
        units = "scaling" if self.model.linear is None else "scaling or the linear path"
        for name, origin in (("actions", provenance.actions), (units, provenance.scaling)):
            if origin == "chosen":
                reasons.append(f"The data chose the {name}.")
            elif origin == "unknown" and not self.assume_fixed:
                reasons.append(
                    f"Nothing records where the {name} came from: if the data played no part, say "
                    "so with assume_fixed."
                )
        if not provenance.equal_weights:
            reasons.append("The training samples have unequal weights.")
        return " ".join([*reasons, HOLD_OUT]) if reasons else None

    @property
    def unrecorded_error(self) -> str | None:
        training = self.model.provenance.training
        if self.data is None and (training is None or training.train_mse is None):
            return f"The model does not record its error on its training set. {_GIVE_DATA}"
        return None

    @property
    def unrecorded_risk(self) -> str | None:
        return None if self.model.provenance.training else self.unrecorded_error

    @property
    def no_holdout(self) -> str | None:
        return holdout_obstacle(self.holdout)

    @property
    def unbounded_loss(self) -> str | None:
        if self.model.linear is None:
            return None
        return (
            "With a linear path the risk has no range. Read the bounds on the mean squared error."
        )

    @property
    def no_empirical_search(self) -> str | None:
        if self.empirical is not None:
            return None
        return (
            "Only a search at radius 0, on rounded targets, bounds every policy's empirical risk "
            "from below. Solve the problem without a ball, and give that as empirical=."
        )

    @property
    def outside_theorems(self) -> str | None:
        if (training := self.model.provenance.training) is None:
            return "No search chose this policy. Train it with solve."
        return ball_obstacle(asdict(training))

    @property
    def no_ball(self) -> str | None:
        ball, training = self.ball, self.model.provenance.training
        if kind_of(ball).listed if ball else training and training.support not in SUPPORTS:
            return (
                "The ball is a list of scenarios, which can miss the shift that matters. Give a "
                'ball with the support "continuous" or "sequences".'
            )
        if ball is None or ball.radius == 0:
            return "No shift was named. Say with ball= how large it may be."
        return None

    @property
    def no_shift_samples(self) -> str | None:
        """Why neither a hold-out set nor the training samples can serve the routes under shift."""
        if self.needs_quadratic_bound:  # its multipliers are tuned on the training samples
            return self.no_holdout
        return self.no_holdout and self._no_shift_on_training

    @property
    def no_base_attack(self) -> str | None:
        if self.ball is not None and kind_of(self.ball).raw and not self.needs_quadratic_bound:
            return None
        return "The base model is attacked only under a continuous ball in the box."

    @property
    def _no_shift_on_training(self) -> str | None:
        """Why the training samples cannot serve the routes under shift, if they cannot."""
        if self.unfixed_class:
            return self.unfixed_class
        if self.data is None:
            return f"A saved model does not hold its samples. {_GIVE_DATA}"
        if self.stated_ball is None and self.model.provenance.radius != "fixed":
            return f"The data chose the ball. Give one that was fixed in advance. Or: {HOLD_OUT}"
        return None

    @cached_property
    def ball(self) -> WassersteinBall | None:
        """The shifts to certify: those that were stated, or else those of training."""
        return self.stated_ball or training_ball(self.model)

    @property
    def needs_quadratic_bound(self) -> bool:
        """Whether the model or the ball reaches out of the box, where no attack on a grid goes."""
        return self.model.linear is not None or bool(self.ball and self.ball.shift is not None)

    @cached_property
    def refutation(self) -> str | None:
        """Why the targets' range cannot be right, if the samples show that."""
        samples = {"hold-out set": self.holdout, "training data": self.data}
        if not (outside := self.targets.contradiction(samples, self.model)):
            return None
        return (
            f"{outside}, so that range bounds no error. Certify with a target_range= that holds "
            "every possible target, or read the bounds on quantiles."
        )

    def unrefuted_range(self) -> TargetRange:
        """Return the targets' range, or withhold the route if the samples contradict it."""
        if self.refutation:
            raise Withheld(self.refutation)
        return self.targets

    @cached_property
    def largest_loss(self) -> dict[bool, float]:
        """The largest loss of the quantized model, under True, and of the base model."""
        return {kind: largest_model_loss(self.model, kind) for kind in (True, False)}

    @cached_property
    def largest_mse(self) -> dict[bool, float]:
        """The same for a sample's mean squared error. It is infinite if no range is assumed."""
        if self.refutation or self.dependent_samples:
            return {True: math.inf, False: math.inf}
        return {kind: self.targets.largest_model_error(self.model, kind) for kind in (True, False)}

    @cached_property
    def mean_mse(self) -> float | None:
        """The error of the best constant prediction on the hold-out set, or else in training."""
        if (data := self.holdout or self.data) is not None:
            return error_of_mean(data, self.targets.scored)
        training = self.model.provenance.training
        return None if training is None else training.mean_mse

    @cached_property
    def on_training(self) -> Evidence:
        """The training samples. If only their mean losses are known, none of them may repeat."""
        provenance, vouched = self.model.provenance, self.assume_independent
        seen = trained_on(provenance)
        distinct = len(np.unique(seen.samples if seen.exact is None else seen.exact))
        if self.data is None and not vouched and distinct < provenance.samples:
            raise Withheld(f"Some training samples are equal, and may be copies. {_GIVE_DATA}")
        layer, families = setting_of(self.model).layer, map(family_of, provenance.action_sets)
        log_policies = sum(math.log(distinct_count(family, layer)) for family in families)
        return Evidence(
            samples=provenance.samples, data=self.data, log_policies=log_policies, vouched=vouched
        )

    @cached_property
    def on_holdout(self) -> Evidence:
        assert self.holdout is not None
        return Evidence(
            samples=len(self.holdout), data=self.holdout, vouched=self.assume_independent
        )

    def samples_without_copies(self) -> int:
        """Return the number of training samples, or withhold the route if some are copies."""
        if self.on_training.originals is not None:
            raise Withheld(
                "Some training samples look like copies of others. Train without those, or say "
                "with assume_independent=True that they are separate draws."
            )
        return self.on_training.samples

    def shift_evidence(self, delta: float) -> Evidence:
        """Return the samples that promise the better bound, judged by their number alone."""
        usable = [] if self._no_shift_on_training else [self.on_training]
        usable += [] if self.no_holdout else [self.on_holdout]
        return min(usable, key=lambda evidence: evidence.complexity(delta))

    def losses(self, data: Dataset | None, quantity: str, quantized: bool) -> Floats | float:
        """Return each sample's loss or error or, without samples, the mean that training left."""
        if data is None:
            name = f"{'' if quantized else 'base_'}train_{quantity}"
            return float(getattr(self.model.provenance.training, name))
        return losses_and_errors(network_of(self.model, quantized), data)[quantity == "mse"]

    def caveats(self) -> list[str]:
        """Say what the bounds rest on that no sample can show, and what the model clips."""
        provenance, setting, caveats = self.model.provenance, setting_of(self.model), []
        if self.targets.guessed and not self.dependent_samples:
            caveats.append(
                "No range was stated for the targets, so the bounds on the mean squared error "
                f"assume that {self.targets.condition(False)}. One rare sample beyond that can "
                "make the error larger than any bound; quantiles are not affected. If you know the "
                "range, certify with target_range=."
            )
        if not (self.targets.guessed or self.dependent_samples or setting.linear is None):
            caveats.append(
                "A linear path can leave the targets' range, and predict does not clip it. The "
                "bounds on the mean squared error hold only if you do. The measured error is that "
                "of the unclipped predictions."
            )
        if self.assume_fixed and "unknown" in (provenance.actions, provenance.scaling):
            caveats.append(
                "You vouched, with assume_fixed, that the data played no part in the arrays you "
                "gave."
            )
        if self.holdout is not None and setting.linear is None:
            if outside := setting.inputs.describe_outside(self.holdout.x):
                caveats.append(f"In the hold-out set, {outside}. The model clips such inputs.")
            if outside := setting.targets.describe_outside(self.holdout.y):
                caveats.append(
                    f"In the hold-out set, {outside}. A risk clips such targets, and so hides a "
                    "part of the error; a mean squared error does not."
                )
        return caveats

    def shift_caveats(self, ball: WassersteinBall) -> list[str]:
        """Say what no law in the ball changes, so that no radius covers a change in it."""
        model, setting = self.model, setting_of(self.model)
        names = model.input_names or [f"x[..., {index}]" for index in range(setting.input_dim)]
        moves = setting.movable if ball.shift is None else shift_sizes(ball, model)
        fixed = [f"the input {n!r}" for n, free in zip(names, moves, strict=False) if not free]
        fixed += [] if ground_cost(ball).moves_targets else ["the targets"]
        if not fixed:
            return []
        return [
            f"A shift must leave fixed, in every sample: {', '.join(fixed)}. A shift that changes "
            "their law, however little, is outside the ball, and no bound here covers it."
        ]
