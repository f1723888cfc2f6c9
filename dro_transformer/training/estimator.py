"""A scikit-learn estimator. Importing this module loads scikit-learn."""

import inspect
import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from dro_transformer._pickling import register
from dro_transformer._support import (
    Array,
    Budget,
    Floats,
    InputError,
    generator,
    normalized_weights,
    one_blas_thread,
    probability,
    real_number,
    whole_number,
)
from dro_transformer.control import Problem, Solution
from dro_transformer.data import Dataset, Scaling, are_windows, split
from dro_transformer.layers import ActionSet
from dro_transformer.model import setting_of, token_dim
from dro_transformer.robust import WassersteinBall, WorstCase, is_quadratic, worst_case
from dro_transformer.training.certified import train_certified
from dro_transformer.training.intervals import calibrated, predict_interval
from dro_transformer.training.refining import refine_on_grid
from dro_transformer.training.solving import solve_with, training_ball
from dro_transformer.training.trainer import (
    SHIFT_MARGIN,
    default_problem,
    following_drift,
    needs_mask,
)

_ARCHITECTURE = (
    "layers", "levels", "actions", "position", "width", "heads", "residual", "beta", "activation",
    "position_weight",
)  # fmt: skip
_LEAST_CALIBRATION, _MOST_CALIBRATION = 9, 1000  # samples. Fewer give no interval of 90%.


class DPTransformerRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A small Transformer beside a linear path, as a scikit-learn regressor.

    By default it is trained on the quadratic bound, as by `refine` for the ball of a shift, and is
    the linear model if no Transformer beats that on validation data. If an option of the
    architecture is changed, or the ball is not of order 2 with fixed targets, that architecture is
    refined by exact searches on a grid instead.

    `X` and `y` have shape (samples, tokens, dim), and their `dim` may differ. A table of shape
    (samples, columns) is cut into `tokens` tokens a row. A `y` of shape (samples,) is one value for
    each sequence, which its last token gives. Predictions have the shape of `y`. Rows that overlap,
    as sliding windows do, are taken as a series in the order of time.

    Parameters
    ----------
    shift : float, sequence of float, or dict, optional
        How far the readings may be off, in their own units, as in `WassersteinBall.from_shift`.
        Names are those of a table's columns. Without it or a radius, the plain error is minimized.
    radius, label_weight, order
        In place of a shift: a `WassersteinBall` in the units of the box. At order 2 with fixed
        targets it lies around the raw data, and otherwise around the rounded data, as in the paper.
    effort : float
        As in `refine`. At 0, `solve` searches `actions` and nothing is proposed from the data.
    tokens : int
        How many tokens a row of a table holds, one after another.
    causal : bool, optional
        As in `Problem`. By default, only if the inputs show some of the target steps.
    scored_tokens : sequence of bool, optional
        As in `Problem`.
    scaling : Scaling, optional
        By default, from the training data. Outside it the Transformer saturates, with a warning.
    linear : bool, optional
        Whether there is a linear path, which follows inputs out of that range. By default there is,
        except in a search on a grid that has a radius, a `scaling` or an effort of 0. On a
        series that drifts, and without a `scaling`, such a search gets one too, or is refused.
    calibration : float
        The share of the samples, up to 1,000 of them, that is kept out of training for
        `predict_interval`: the latest, of a series. None are if that would be fewer than 9.
    layers, width, residual, beta, activation, position_weight, position, heads, levels, actions
        The architecture, as in `Problem` and `ActionSet.structured`, whose set is the default
        `actions`. By default tokens see their `position` if order matters, and the grid has 21 to
        201 `levels`, fine enough for the data's noise. A shift does not cover these options.
    time_limit : float, optional
        Seconds for one fit.
    threads : int, optional
        By default one per core, within the limits of ``OMP_NUM_THREADS`` and threadpoolctl.
    random_state : int, RandomState or None

    Attributes
    ----------
    model_ : Transformer
    solution_ : Solution
        Its ``problem`` holds the training samples, and the action sets that its status is about.

    Examples
    --------
    >>> x = np.random.default_rng(0).uniform(0, 10, (100, 3, 1))
    >>> y = x.mean(axis=(1, 2))
    >>> fitted = DPTransformerRegressor(shift=0.1).fit(x, y)
    >>> round(float(fitted.worst_case(x, y).rmse_upper[0]), 2)
    0.1
    """

    def __init__(
        self,
        layers: int = 2,
        radius: float = 0.0,
        *,
        shift: ArrayLike | dict[str, float] | None = None,
        label_weight: float = math.inf,
        order: int = 2,
        levels: ArrayLike | None = None,
        effort: float = 1.0,
        actions: ActionSet | list[ActionSet] | None = None,
        tokens: int = 1,
        scaling: Scaling | None = None,
        linear: bool | None = None,
        position: bool | None = None,
        width: int | None = None,
        heads: int = 1,
        residual: bool = False,
        causal: bool | None = None,
        scored_tokens: ArrayLike | None = None,
        beta: float = 0.5,
        activation: str = "relu",
        position_weight: float | None = None,
        calibration: float = 0.2,
        time_limit: float | None = None,
        threads: int | None = None,
        random_state: Any = 0,
    ):
        self.layers = layers
        self.radius = radius
        self.shift = shift
        self.label_weight = label_weight
        self.order = order
        self.levels = levels
        self.effort = effort
        self.actions = actions
        self.tokens = tokens
        self.scaling = scaling
        self.linear = linear
        self.position = position
        self.width = width
        self.heads = heads
        self.residual = residual
        self.causal = causal
        self.scored_tokens = scored_tokens
        self.beta = beta
        self.activation = activation
        self.position_weight = position_weight
        self.calibration = calibration
        self.time_limit = time_limit
        self.threads = threads
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on inputs `X` and targets `y`. A sample of weight 0 has no effect at all.

        Returns
        -------
        DPTransformerRegressor
            Itself. If this raises, it is left unfitted.
        """
        try:
            budget = Budget(time_limit=self.time_limit, threads=self.threads)
            inputs, targets = validate_data(self, X, y, validate_separately=(_ANY, _ANY_OR_VECTOR))
            data = self._dataset(inputs, targets, sample_weight)
            rng = generator(int(check_random_state(self.random_state).randint(2**31 - 1)))
            data, unseen = self._set_aside(data, rng)
            with one_blas_thread():
                solution = self._train(data, budget, rng)
                if unseen is not None:
                    solution = replace(solution, model=calibrated(solution.model, unseen, None))
        except BaseException:
            for name in [name for name in vars(self) if name.endswith("_")]:
                delattr(self, name)
            raise
        self.solution_, self.model_ = solution, solution.model
        self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Return the quantized model's outputs, in the units and the shape of `y`.

        Returns
        -------
        ndarray, shape (samples, ...)
        """
        x = self._sequences(X)
        return self._shaped_like_y(self.model_.predict(x))

    def predict_interval(self, X: ArrayLike, coverage: float = 0.9) -> tuple[Floats, Floats]:
        """Return an interval for each value, which holds when readings are off by up to the shift.

        See `predict_interval` for what is proved. For a series, coverage is only measured, on its
        latest windows: ``model_.calibration.windows`` is then true.

        Returns
        -------
        low, high : ndarray
            In the shape of `predict`.
        """
        x = self._sequences(X)
        if self.model_.calibration is None:
            raise InputError(
                f"No samples were set aside for intervals, which need {_LEAST_CALIBRATION}. Fit on "
                "more samples, or with a larger calibration=."
            )
        low, high = predict_interval(self.model_, x, coverage)
        return self._shaped_like_y(low), self._shaped_like_y(high)

    def worst_case(
        self, X: ArrayLike, y: ArrayLike, shift: ArrayLike | dict[str, float] | None = None
    ) -> WorstCase:
        """Bracket the largest error around these samples, under `shift` or the ball of training.

        Returns
        -------
        WorstCase
            Its ``rmse_lower`` and ``rmse_upper`` are in the units of `y`.
        """
        x, targets = self._sequences(X), check_array(y, input_name="y", **_ANY_OR_VECTOR)
        ball = training_ball(self.model_) if shift is None else WassersteinBall.from_shift(shift)
        if ball is None or ball.radius == 0:
            raise InputError("This model was fitted without a shift. Give its size as shift=.")
        return worst_case(self.model_, self._dataset(x, targets), ball, threads=self.threads)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R², averaged over every coordinate of every scored token.

        Returns
        -------
        float
        """
        outputs, targets = self.predict(X), check_array(y, input_name="y", **_ANY_OR_VECTOR)
        scored = self.model_.scored_tokens
        if not (scored.all() or self.solution_.problem.data.one_target):
            shape = len(outputs), len(scored), -1
            outputs, targets = (side.reshape(shape)[:, scored] for side in (outputs, targets))
        flat = (side.reshape(len(side), -1) for side in (targets, outputs))
        return float(r2_score(*flat, sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.target_tags.multi_output = True
        return tags

    def _sequences(self, X: ArrayLike) -> Floats:
        """Check new inputs against those of `fit`, and cut a table's rows into tokens."""
        check_is_fitted(self)
        inputs = validate_data(self, X, reset=False, **_ANY)
        return _as_sequences(inputs, setting_of(self.model_).tokens, "X")

    def _shaped_like_y(self, outputs: Floats) -> Floats:
        """Give outputs of shape (samples, tokens, dim) the shape that `y` had in `fit`."""
        last = outputs.reshape(len(outputs), -1)[:, -math.prod(self._target_shape) :]
        return last.reshape(len(outputs), *self._target_shape)

    def _dataset(self, inputs: Array, targets: Array, weights: ArrayLike | None = None) -> Dataset:
        """Return checked arrays as sequences, without the samples of weight 0."""
        tokens = inputs.shape[1] if inputs.ndim == 3 else whole_number(self.tokens, "tokens")
        shares = normalized_weights(weights, "sample_weight", len(inputs))
        x = _as_sequences(inputs, tokens, "X")
        y = _as_sequences(targets, 1 if targets.shape[1:] in ((), (1,)) else tokens, "y")
        names = getattr(self, "feature_names_in_", None) if tokens == 1 else None
        windows = len(x) == len(y) and are_windows(x[shares > 0], y[shares > 0])
        return Dataset(x, y, shares, input_names=names, windows=windows)[shares > 0]

    def _set_aside(self, data: Dataset, rng: np.random.Generator) -> tuple[Dataset, Dataset | None]:
        """Return the samples to train on, and those to calibrate on if there are enough."""
        share = real_number(self.calibration, "calibration")
        if share == 0 or round(probability(share, "calibration") * len(data)) < _LEAST_CALIBRATION:
            return data, None
        try:
            return split(data, min(share, _MOST_CALIBRATION / len(data)), rng)
        except InputError:  # overlapping windows, or copies, would leave none to train on
            return data, None

    def _train(self, data: Dataset, budget: Budget, rng: np.random.Generator) -> Solution:
        """Train on the quadratic bound or, if some option rules that out, by searches on a grid."""
        ball, effort = self._ball(), real_number(self.effort, "effort")
        given: dict[str, Any] = {
            "causal": needs_mask(data) if self.causal is None else self.causal,
            "scored_tokens": self.scored_tokens,
            "scaling": self.scaling,
        }
        if not (options := self._options_for_search()):
            given["scaling"] = self.scaling or Scaling.fit(data, margin=SHIFT_MARGIN)
            dim = token_dim(data.x.shape[2], data.y.shape[2], position=False)
            problem = Problem(data, ActionSet(V=np.zeros((1, dim, dim))), **given)
            return train_certified(problem, ball, effort=effort, rng=rng, budget=budget)
        if ball.shift is not None:
            raise InputError(
                f"Training for a shift has its own architecture, and does not cover {options[0]}=. "
                "Leave that at its default, or give radius= in place of shift=."
            )
        problem, robust = self._problem_on_grid(data, given), ball if ball.radius else None
        if effort == 0:
            return solve_with(problem, robust, budget)
        return refine_on_grid(problem, robust, budget, effort, rng)

    def _ball(self) -> WassersteinBall:
        """Return the ball that the parameters describe."""
        ball = WassersteinBall(self.radius, self.label_weight, self.order)
        raw = replace(ball, support="continuous")
        if self.shift is None:
            return raw if is_quadratic(raw) else ball
        if ball.radius or not is_quadratic(raw):
            raise InputError(
                "shift= sets the whole ball. Leave out radius, label_weight and order."
            )
        return WassersteinBall.from_shift(self.shift)

    def _options_for_search(self) -> list[str]:
        """Return the parameters whose values only a search on a grid covers."""
        defaults = inspect.signature(DPTransformerRegressor).parameters
        names = (*_ARCHITECTURE, "label_weight", "order")
        changed = [name for name in names if _differs(getattr(self, name), defaults[name].default)]
        return changed + ["linear"] * (self.linear is False) + ["effort"] * (self.effort == 0)

    def _problem_on_grid(self, data: Dataset, given: dict[str, Any]) -> Problem:
        """Return the problem with this architecture, and with the defaults for a user's data."""

        def actions(dim: int) -> ActionSet | list[ActionSet]:
            if self.actions is not None:
                return self.actions
            return ActionSet.structured(
                dim, activation=self.activation, residual=self.residual, heads=self.heads
            )

        names = ("layers", "beta", "activation", "position_weight", "width", "residual")
        given = given | {name: getattr(self, name) for name in names}
        refined, linear = self.effort > 0, self.linear
        if linear is None:
            covered = not self.radius and self.scaling is None and self.position_weight is None
            # Least squares on few samples would leave the layers nothing but zeros to fit.
            linear = refined and covered and len(data) > 2 * data.x[0].size
        position = self.position if self.actions is None else bool(self.position)
        given["linear"] = bool(linear)
        problem = default_problem(data, actions, self.levels, position, given, refined)
        if self.linear is None and self.scaling is None:
            return following_drift(problem, robust=self.radius > 0)
        return problem


register(DPTransformerRegressor)

_ANY: dict[str, Any] = {"allow_nd": True, "dtype": np.float64}
_ANY_OR_VECTOR = _ANY | {"ensure_2d": False}


def _as_sequences(values: Array, tokens: int, name: str) -> Array:
    """Cut each row of a table into `tokens` tokens. Sequences are returned as they are."""
    if values.ndim > 2:
        return values
    table = values.reshape(len(values), -1)
    if table.shape[1] % tokens:
        raise InputError(
            f"{name} has {table.shape[1]} columns, which do not make {tokens} tokens. Give {name} "
            f"the shape (samples, {tokens}, dim), or a multiple of {tokens} columns."
        )
    return table.reshape(len(table), tokens, -1)


def _differs(value: Any, default: Any) -> bool:
    """Whether a parameter, which may be an array, is not at its default."""
    return value is not None if default is None else bool(value != default)
