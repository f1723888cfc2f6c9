"""The order of descents by which a robust refinement approaches the floor."""

import math
from collections.abc import Iterator

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.control import Problem, samples_of
from dro_transformer.refinement.crowd import Crowd
from dro_transformer.refinement.descent import Descent, Stage
from dro_transformer.refinement.robust_tournament import RobustTournament
from dro_transformer.refinement.space import WeightSpace
from dro_transformer.robust import kind_of
from dro_transformer.robust.floor import Floor

_STEPS = 100  # of a short stage, at effort 1
_SHORT_TOKENS = 8  # longer sequences get fewer steps, since each takes longer
_MARKUPS = np.linspace(1.05, 1.33, 8).tolist()


def approach(
    problem: Problem,
    space: WeightSpace,
    floor: Floor,
    tournament: RobustTournament,
    effort: float,
    rng: np.random.Generator,
) -> Iterator[float]:
    """Enter one descent after another in the tournament, and yield how much is done.

    The first has outputs that are not rounded. Rounding raises the best price above the floor's,
    and makes the worst case jagged in it. So the next descents each hold one of several higher
    prices, and the last two go on from the best model so far.
    """
    setting, ball = space.setting, floor.ball
    centre = kind_of(ball).centred(samples_of(problem), setting)
    crowd = Crowd(setting, ball, centre, setting.to_box(floor.law), rng)
    scale = max(floor.price * crowd.budget, 0.05 * floor.value, setting.tolerance)
    fair = best = crowd.price = scale / crowd.budget
    descent = Descent(space, crowd, scale, rng, tournament.check_clock)
    steps = math.ceil(effort * _STEPS * min(_SHORT_TOKENS / setting.tokens, 1) ** 2)

    def wins(rows: Floats) -> bool:
        before = tournament.value
        tournament.search_given([space.action_set(row[None]) for row in rows])
        crowd.remember(tournament.hard_samples(rng).x)
        return tournament.value < before

    smooth = Stage(4 * steps, (0.015, 0.005), (0.9, 0.25), rounded=False)
    rows = descent.run(descent.start(), smooth)
    for turn, markup in enumerate(_MARKUPS):
        yield turn / (len(_MARKUPS) + 1)
        rows = descent.run(rows, Stage(steps, (0.006, 0.0003), (0.23, 0.09)), markup * fair)
        best = crowd.price if wins(rows) else best
    for price, rate in ((best, 0.004), (None, 0.001)):
        yield len(_MARKUPS) / (len(_MARKUPS) + 1)
        rows = descent.run(tournament.rows, Stage(2 * steps, (rate, 0.0001), (0.15, 0.06)), price)
        wins(rows)
