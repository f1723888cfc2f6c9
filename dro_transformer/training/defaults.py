"""The defaults for a user's data, which the commands and the estimator share."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import warn
from dro_transformer.control import Arguments, Problem
from dro_transformer.data import Dataset, Scaling
from dro_transformer.layers import ActionSet, Grid
from dro_transformer.model import setting_of, token_dim
from dro_transformer.robust import WassersteinBall, ground_cost, kind_of, sweepable_levels

_COARSE = 5  # levels


def default_problem(
    data: Dataset,
    actions: Callable[[int], ActionSet | Sequence[ActionSet]],
    balls: Sequence[WassersteinBall],
    levels: ArrayLike | None,
    position: bool | None,
    given: Arguments,
) -> Problem:
    """Return the problem with the `given` arguments. `actions` makes the sets for a token's `dim`.

    The scaling is by default the range of the data, and windows of a series see their position.
    """
    position = data.windows if position is None else position
    sets = actions(token_dim(data.x.shape[2], data.y.shape[2], position))
    arguments: Arguments = {"data": data, "actions": sets, "position": position, **given}
    arguments["scaling"] = given.get("scaling") or Scaling.fit(data)
    return with_levels(Problem(**arguments), balls, levels)


def with_levels(
    problem: Problem, balls: Sequence[WassersteinBall], levels: ArrayLike | None
) -> Problem:
    """Set the grid. By default it is the finest on which an adversary, if any, is quick."""
    setting, ball = setting_of(problem), next((ball for ball in balls if ball.radius), None)
    if levels is not None:
        return problem.replace(grid=Grid(levels=levels))
    if ball is None or kind_of(ball).listed:
        return problem
    swept = int(setting.movable.sum())
    if not setting.matched:  # targets are then enumerated too
        swept += int(setting.scored.sum()) * ground_cost(ball).moves_targets
    finest = int(problem.grid.levels.max())
    quick = sweepable_levels(setting.tokens, max(swept, 1), finest)
    if quick < _COARSE:
        warn(
            f"The grid has only {quick} levels, since the exact adversary is slow with more on "
            "sequences this large. Use fewer tokens or movable columns, or give levels=21 and a "
            "time limit to get bounds on the worst case instead of its exact value."
        )
    counts = np.full(setting.dim, quick)
    if setting.position:
        counts[-1] = max(setting.tokens, finest)  # no adversary moves it, so it costs nothing
    return problem.replace(grid=Grid(levels=counts))
