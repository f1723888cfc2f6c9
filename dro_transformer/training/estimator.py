"""A scikit-learn estimator. Importing this module loads scikit-learn."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    normalized_weights,
    real_number,
    whole_number,
)
from dro_transformer.control import Problem
from dro_transformer.data import Dataset, Scaling
from dro_transformer.layers import ActionSet
from dro_transformer.model import setting_of
from dro_transformer.robust import WassersteinBall
from dro_transformer.training.refining import refine
from dro_transformer.training.solving import solve
from dro_transformer.training.trainer import default_problem


class DPTransformerRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A Transformer trained by `refine`, as a scikit-learn regressor.

    `X` and `y` have shape (samples, tokens, dim), and their `dim` may differ. A table of shape
    (samples, columns) is cut into `tokens` tokens a row. A `y` of shape (samples,) is one value for
    each sequence, which its last token gives. Predictions have the shape of `y`.

    Parameters
    ----------
    layers : int
    radius, label_weight, order
        As in `WassersteinBall`. At radius 0 the empirical risk is minimized.
    levels : int or array_like, optional
        Of the grid. By default from 21 to 201, fine enough for the data's noise; 21 at effort 0.
    effort : float
        As in `refine`. At 0, `solve` searches `actions` and nothing is proposed from the data.
    actions : ActionSet, or a list with one per layer, optional
        The sets to start from. By default `ActionSet.structured`.
    tokens : int
        How many tokens a row of a table holds, one after another.
    scaling : Scaling, optional
        By default, the range of the training data. Inputs outside it are clipped, with a warning.
    position : bool, optional
        As in `Problem`. By default, and without `actions`, tokens see their position if `causal`,
        or if a linear fit shows that order matters.
    heads : int
        Of attention. Given `actions` have their own.
    width, residual, causal, scored_tokens, beta, activation, position_weight
        As in `Problem`.
    time_limit : float, optional
        Seconds for one fit.
    random_state : int, RandomState or None

    Attributes
    ----------
    model_ : Transformer
    solution_ : Solution
        Its ``problem`` holds the action sets that its status is about.

    Examples
    --------
    >>> x = np.random.default_rng(0).uniform(0, 10, (40, 3, 1))
    >>> y = np.broadcast_to(x.mean(axis=1, keepdims=True), x.shape)
    >>> DPTransformerRegressor(layers=1, effort=0.1).fit(x, y).score(x, y) > 0.95
    True
    """

    # Estimators that were pickled without these take the class's.
    width: int | None = None
    heads: int = 1
    residual: bool = False
    causal: bool = False
    scored_tokens: ArrayLike | None = None

    def __init__(
        self,
        layers: int = 2,
        radius: float = 0.0,
        *,
        label_weight: float = 1.0,
        order: int = 1,
        levels: ArrayLike | None = None,
        effort: float = 1.0,
        actions: ActionSet | list[ActionSet] | None = None,
        tokens: int = 1,
        scaling: Scaling | None = None,
        position: bool | None = None,
        width: int | None = None,
        heads: int = 1,
        residual: bool = False,
        causal: bool = False,
        scored_tokens: ArrayLike | None = None,
        beta: float = 0.5,
        activation: str = "relu",
        position_weight: float | None = None,
        time_limit: float | None = None,
        random_state: Any = 0,
    ):
        self.layers = layers
        self.radius = radius
        self.label_weight = label_weight
        self.order = order
        self.levels = levels
        self.effort = effort
        self.actions = actions
        self.tokens = tokens
        self.scaling = scaling
        self.position = position
        self.width = width
        self.heads = heads
        self.residual = residual
        self.causal = causal
        self.scored_tokens = scored_tokens
        self.beta = beta
        self.activation = activation
        self.position_weight = position_weight
        self.time_limit = time_limit
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train on inputs `X` and targets `y`. A sample of weight 0 has no effect at all.

        Returns
        -------
        DPTransformerRegressor
            Itself.
        """
        inputs, targets = validate_data(self, X, y, validate_separately=(_ANY, _ANY_OR_VECTOR))
        tokens = whole_number(self.tokens, "tokens")
        if inputs.ndim == 3:
            tokens = inputs.shape[1]
        weights = normalized_weights(sample_weight, "sample_weight", len(inputs))
        inputs = _as_sequences(inputs, tokens, "X")
        values = _as_sequences(targets, 1 if targets.shape[1:] in ((), (1,)) else tokens, "y")
        data = Dataset(inputs, values, weights)
        ball = WassersteinBall(self.radius, self.label_weight, self.order)
        problem, robust = self._problem(data[weights > 0]), ball if ball.radius else None
        if real_number(self.effort, "effort") == 0:
            self.solution_ = solve(problem, robust, time_limit=self.time_limit)
        else:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            self.solution_ = refine(
                problem, robust, effort=self.effort, rng=seed, time_limit=self.time_limit
            )
        self.model_ = self.solution_.model
        self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Return the quantized model's outputs, in the units and the shape of `y`.

        Returns
        -------
        ndarray, shape (samples, ...)
        """
        check_is_fitted(self)
        inputs = validate_data(self, X, reset=False, **_ANY)
        outputs = self.model_.predict(_as_sequences(inputs, setting_of(self.model_).tokens, "X"))
        last = outputs.reshape(len(outputs), -1)[:, -math.prod(self._target_shape) :]
        return last.reshape(len(outputs), *self._target_shape)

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

    def _problem(self, data: Dataset) -> Problem:
        def actions(dim: int) -> ActionSet | list[ActionSet]:
            if self.actions is not None:
                return self.actions
            return ActionSet.structured(
                dim, activation=self.activation, residual=self.residual, heads=self.heads
            )

        names = ("layers", "beta", "activation", "position_weight", "scaling", "width")
        given: Any = {n: getattr(self, n) for n in (*names, "residual", "causal", "scored_tokens")}
        position = self.position if self.actions is None else bool(self.position)
        refined = real_number(self.effort, "effort") > 0
        return default_problem(data, actions, self.levels, position, given, refined)


_ANY: dict[str, Any] = {"allow_nd": True, "dtype": np.float64}
_ANY_OR_VECTOR = _ANY | {"ensure_2d": False}


def _as_sequences(values: Array, tokens: int, name: str) -> Array:
    if values.ndim > 2:
        return values
    table = values.reshape(len(values), -1)
    if table.shape[1] % tokens:
        raise InputError(
            f"{name} has {table.shape[1]} columns, which do not make {tokens} tokens. Give {name} "
            f"the shape (samples, {tokens}, dim), or a multiple of {tokens} columns."
        )
    return table.reshape(len(table), tokens, -1)
