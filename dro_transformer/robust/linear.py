"""Linear models, as Transformers with only a linear path, and the best of them under a ball."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Budget, Floats, InputError, instance_of, one_blas_thread
from dro_transformer.control import Outcome, Problem, Solution, make_solution
from dro_transformer.data import NOTHING, Dataset, Scaling, Seen, marked
from dro_transformer.layers import MAX_LEVELS, ActionSet, Grid
from dro_transformer.model import (
    Status,
    Transformer,
    as_predictor,
    network_of,
    scored_entries,
    setting_of,
)
from dro_transformer.robust.affine import TOLERANCE, fit_affine
from dro_transformer.robust.ball import (
    WassersteinBall,
    ball_record,
    input_units,
    is_quadratic,
    shift_sizes,
)
from dro_transformer.robust.relaxed.raw import RawAdversary

FINE_LEVELS = MAX_LEVELS - 1  # odd, so that the middle of the box is a level
MAX_READINGS = 4096  # tokens times inputs, and tokens times targets
_LONGEST_STEP = 1e50  # in an input, by which another library's model is probed
_AFFINE_STEPS = {"StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "PCA"}


def robust_linear(
    data: Dataset | Problem,
    ball: WassersteinBall,
    *,
    causal: bool = False,
    scaling: Scaling | None = None,
    scored_tokens: ArrayLike | None = None,
    time_limit: float | None = None,
) -> Solution:
    """Find the affine model ``B x + c`` of least worst-case risk, with a proof.

    The worst case is convex in the model, and has a closed form. The lower bound is the error of
    least squares on a law in the ball. For one output this is square-root ridge regression.

    Parameters
    ----------
    data : Dataset or Problem
        Up to 4,096 readings a sample. A problem brings its own box, scaling and masks.
    ball : WassersteinBall
        From `WassersteinBall.from_shift`, or with order 2, ``label_weight=inf`` and
        ``support="continuous"``. At radius 0 the model is least squares.
    causal : bool
        Let each output read only the tokens up to its own.
    scaling : Scaling, optional
        The map into the box, in whose units risks and radii are. For a shift it is fitted to the
        data by default. With a radius the data must otherwise lie in [-1, 1].
    scored_tokens : sequence of bool, optional
        As in `Problem`.
    time_limit : float, optional
        Seconds after which the best model so far is returned, with true bounds.

    Returns
    -------
    Solution
        Its `lower_bound` holds for every affine model, causal if this one is. The status is
        ``"optimal"`` if `value` is within a millionth of it. ``model.linear`` is ``(B, c)``.

    Examples
    --------
    >>> data = Dataset([[[-1.0]], [[1.0]]], [[[-1.0]], [[1.0]]])
    >>> best = robust_linear(data, WassersteinBall.from_shift(0.5))
    >>> best.status, round(best.value, 4), best.model.linear[0].round(4)
    ('optimal', 0.25, array([[1.]]))
    """
    budget = Budget(time_limit=time_limit)
    instance_of(ball, "ball", WassersteinBall)
    if isinstance(data, Problem):
        if causal or scaling is not None or scored_tokens is not None:
            raise InputError("A Problem has its own causal, scaling and scored_tokens. Give none.")
        return best_linear(data, ball, budget)
    if scaling is None and ball.shift is not None:
        scaling = Scaling.fit(instance_of(data, "data", Dataset))
    options = {"causal": causal, "scaling": scaling, "scored_tokens": scored_tokens}
    return best_linear(_problem_without_layers(data, **options), ball, budget)


@one_blas_thread()
def best_linear(problem: Problem, ball: WassersteinBall, budget: Budget) -> Solution:
    """Do `robust_linear` for the data, the box and the masks of a problem."""
    if not is_quadratic(ball) or ball.radius == math.inf:
        raise InputError(
            f"The robust linear model needs a finite ball of order 2 around the raw data, with "
            f"fixed targets, but ball={ball!r}. Give WassersteinBall.from_shift(size), or order=2, "
            "label_weight=inf and support='continuous'."
        )
    setting, data = setting_of(problem), problem.data
    setting_of(problem.model([0] * problem.layers)).loss.require_quadratic("The linear model")
    tokens, scored = setting.tokens, scored_entries(setting).ravel()
    if (readings := tokens * max(setting.input_dim, setting.target_dim)) > MAX_READINGS:
        raise InputError(
            f"A sample has {readings:,} readings, above the limit of {MAX_READINGS:,} for a linear "
            "model. Give shorter sequences, or fewer columns."
        )
    scale = np.tile(setting.targets.scale, tokens)[scored] * math.sqrt(problem.scored_tokens.sum())
    visible = np.tri(tokens, k=0 if setting.causal else tokens, dtype=bool)
    fit = fit_affine(
        data.x.reshape(len(data), -1),
        data.y.reshape(len(data), -1)[:, scored] / scale,
        data.weights,
        np.tile(input_units(ball, problem), tokens) * ball.radius * math.sqrt(tokens),
        visible.repeat(setting.target_dim, 0).repeat(setting.input_dim, 1)[scored],
        budget,
    )
    B, c = np.zeros((len(scored), data.x[0].size)), data.weights @ data.y.reshape(len(data), -1)
    B[scored], c[scored] = fit.B * scale[:, None], fit.c * scale
    linear = _linear_problem(problem, B, c)
    value = RawAdversary(linear.model([0]), data, ball, budget).prove().upper
    lower = min(fit.lower_bound, value)
    status: Status = "time_limit" if budget.seconds_left <= 0 else "bracketed"
    if value - lower <= TOLERANCE * value + setting.tolerance:
        status = "optimal"
    outcome = Outcome((0,), value, lower, status, own_lower_bound=value)
    return make_solution(linear, outcome, budget.seconds, **ball_record(ball))


def linear_model(problem: Problem, B: Floats, c: Floats) -> Transformer:
    """Return the model ``B x + c``, with a problem's box, scaling and masks."""
    return _linear_problem(problem, B, c).model([0])


def is_linear(model: Transformer) -> bool:
    """Whether a model is its linear path alone."""
    return model.linear is not None and network_of(model).constant


def with_linear_path(
    problem: Problem, actions: list[ActionSet], B: Floats, c: Floats, seen: Seen = NOTHING
) -> Problem:
    """Return a problem with these layers and this path, chosen from data, on the finest grid.

    It keeps the box of the data's coordinates, so that risks and radii keep their units.
    """
    setting, width = setting_of(problem), actions[0].dim
    own = max(setting.input_dim, setting.target_dim)
    low, high = (
        np.pad(end[:own], (0, width - own), constant_values=default)
        for end, default in ((setting.grid.low, -1.0), (setting.grid.high, 1.0))
    )
    return Problem(
        problem.data,
        [marked(one, "chosen", seen) for one in actions],
        grid=Grid(low, high, FINE_LEVELS),
        scaling=setting.scaling,
        scored=setting.scored[: setting.target_dim],
        movable=setting.movable[: setting.input_dim],
        causal=setting.causal,
        scored_tokens=problem.scored_tokens,
        width=width if width > own else None,
        linear=(B, c),
    )


def _linear_problem(problem: Problem, B: Floats, c: Floats) -> Problem:
    """Return the problem whose only policy is ``B x + c``: its layer puts out the box's middle."""
    setting = setting_of(problem)
    width = max(setting.input_dim, setting.target_dim)
    middle = (setting.grid.low + setting.grid.high)[:width] / 2
    constant = ActionSet(W=middle[None, :, None], b=[[1.0]])
    return with_linear_path(problem, [constant], B, c)


def _problem_without_layers(data: Dataset, **options: Any) -> Problem:
    """Return a problem that only holds data and options."""
    width = max(instance_of(data, "data", Dataset).x.shape[2], data.y.shape[2])
    return Problem(data, ActionSet(V=np.zeros((1, width, width))), 1, **options)


def from_scikit_learn(
    estimator: Any, data: Dataset, balls: list[WassersteinBall]
) -> Transformer | None:
    """Return a fitted linear model of scikit-learn as ours, in the data's own units, or None.

    It may end a pipeline of affine steps. Its coefficients are read off its predictions, and are
    checked on the data and far from it. The steps for both are at least as long as the moves of the
    `balls`, since round-off would hide the coefficient of an input that is 0 in all the data.
    """
    *steps, last = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
    module = type(last).__module__
    if not module.startswith(("sklearn.linear_model", "sklearn.cross_decomposition")):
        return None
    if hasattr(last, "classes_") or "glm" in module:  # a classifier, or a model with a link
        return None
    if any(type(one).__name__ not in _AFFINE_STEPS or getattr(one, "clip", False) for one in steps):
        return None
    predict, shape = as_predictor(estimator, data.input_names), data.x.shape[1:]

    def flat(x: Floats) -> Floats:
        return predict(x.reshape(-1, *shape)).reshape(len(x), -1)

    size = np.maximum(abs(data.x).max(axis=0), 1e-100)
    for ball in balls:
        sizes = 1.0 if ball.shift is None else shift_sizes(ball, data)
        size = np.maximum(size, np.minimum(min(ball.radius, _LONGEST_STEP) * sizes, _LONGEST_STEP))
    x, size = data.x.reshape(len(data), -1), size.ravel()
    centre = x.mean(axis=0)
    at_centre = flat(centre[None])[0]
    if len(at_centre) != data.y[0].size:
        raise InputError(
            f"The model has {len(at_centre)} outputs, but a sample has {data.y[0].size} targets. "
            "Give data that the model was made for."
        )
    B = ((flat(centre + np.diag(size)) - at_centre) / size[:, None]).T
    c = at_centre - B @ centre
    trials = np.vstack(
        [x[:64], centre + 3 * size * np.random.default_rng(0).normal(size=(8, len(size)))]
    )
    if (abs(flat(trials) - trials @ B.T - c) > 1e-9 * (abs(trials) @ abs(B).T + abs(c))).any():
        return None
    # With a power of 2 at its ends, the grid has a level of exactly 0 for the layer to put out.
    edge = 2.0 ** math.frexp(max(abs(data.x).max(), abs(data.y).max()))[1]
    return linear_model(_problem_without_layers(data, grid=Grid(-edge, edge, 3)), B, c)
