"""The defaults for a user's data, which the commands and the estimator share."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats
from dro_transformer.control import Arguments, Problem
from dro_transformer.data import Dataset, Scaling
from dro_transformer.layers import ActionSet, Grid
from dro_transformer.model import setting_of, token_dim

_LEVELS = (21, 41, 101, 201)
_STEPS_PER_DEVIATION = 4  # of the noise: three roundings then add under 2% to its variance
_ORDER_GAIN = 0.9  # order matters if reading it leaves at most this share of the squared error
_MOST_SAMPLES = 2000  # that the noise is estimated from


def default_problem(
    data: Dataset,
    actions: Callable[[int], ActionSet | Sequence[ActionSet]],
    levels: ArrayLike | None,
    position: bool | None,
    given: Arguments,
    refined: bool,
) -> Problem:
    """Return the problem with the `given` arguments. `actions` makes the sets for a token's `dim`.

    The scaling is by default the range of the data. Tokens see their position in windows of a
    series, and under a causal mask.

    If the weights will be `refined`, the data also chooses the grid, and adds the position where
    order matters. Otherwise it must not: a class that is fixed without the data can be certified
    on the training samples.
    """
    (_, tokens, input_dim), target_dim = data.x.shape, data.y.shape[2]
    scaling, width = given.get("scaling") or Scaling.fit(data), given.get("width")
    errors = _linear_errors(data, given) if refined else None
    if position is None:
        room = width is None or width > max(input_dim, target_dim)
        helps = errors is not None and errors[0].sum() + 1e-12 < _ORDER_GAIN * errors[1].sum()
        # Levels that are given for each coordinate leave none for the position.
        helps = (
            helps
            and (levels is None or np.size(levels) == 1)
            and given.get("position_weight") is None
        )
        position = bool(room and (data.windows or given.get("causal") or helps))
    sets = actions(token_dim(input_dim, target_dim, position, width))
    arguments: Arguments = {**given, "data": data, "actions": sets, "position": position}
    arguments["scaling"] = scaling
    problem = Problem(**arguments)
    if levels is None and errors is not None:
        setting = setting_of(problem)
        deviations = np.sqrt(errors.min(axis=0)) * _ranges(data) / setting.targets.scale
        wanted = 2 * _STEPS_PER_DEVIATION / max(deviations[setting.scored[:target_dim]].min(), 1e-9)
        levels = np.full(setting.dim, next((n for n in _LEVELS if n > wanted), _LEVELS[-1]))
        levels[-1] = max(levels[-1], position * tokens)
    return problem if levels is None else problem.replace(grid=Grid(levels=levels))


def _linear_errors(data: Dataset, given: Arguments) -> Floats:
    """Estimate the squared errors on new data of two affine maps, by generalized cross-validation.

    The first reads the whole sequence. The second is blind to order: it reads a token and the mean.
    The result has shape (2, target coordinates), in units of each coordinate's range.
    """
    every = -(-len(data) // _MOST_SAMPLES)
    x, y = data.x[::every], data.y[::every] / _ranges(data)
    x = (x - x.mean(axis=(0, 1))) / np.where((spans := np.ptp(x, axis=(0, 1))) > 0, spans, 1)
    tokens, marked = x.shape[1], given.get("scored_tokens")
    counted = np.arange(tokens)
    if given.get("causal") or data.one_target:  # only the last token may read the whole sequence
        counted = counted[-1:]
    elif marked is not None and np.shape(marked) == (tokens,) and np.any(marked):
        counted = np.flatnonzero(marked)
    y, means = y[:, counted], np.broadcast_to(x.mean(axis=1, keepdims=True), x.shape)
    whole = _fit_errors(x.reshape(len(x), -1), y.reshape(len(y), -1))
    own = np.concatenate([x, means], axis=2)[:, counted]
    blind = _fit_errors(own.reshape(-1, own.shape[2]), y.reshape(-1, y.shape[2]))
    return np.stack([whole.reshape(y.shape[1:]).mean(axis=0), blind])


def _fit_errors(features: Floats, targets: Floats) -> Floats:
    features = np.column_stack([features, np.ones(len(features))])
    slopes, _, rank, _ = np.linalg.lstsq(features, targets)
    if (freedom := 1 - rank / len(features)) == 0:
        return np.ones(targets.shape[1])
    return np.asarray(np.mean((features @ slopes - targets) ** 2, axis=0) / freedom**2)


def _ranges(data: Dataset) -> Floats:
    spans = np.ptp(data.y, axis=(0, 1))
    return np.where(spans > 0, spans, 1.0)
