"""Upper bounds on ``φ_γ(z) = max_z' [loss(z') - γ d(z', z)^p]``, for certificates under shift."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats, distinct_rows
from dro_transformer.data import Dataset
from dro_transformer.measures import Law
from dro_transformer.model import Transformer, network_of, setting_of
from dro_transformer.robust.ball import WassersteinBall, budget_of, kind_of, support_around
from dro_transformer.search import WORK_LIMIT, Run


def dual_upper_bounds(
    model: Transformer,
    data: Dataset,
    ball: WassersteinBall,
    gammas: ArrayLike,
    run: Run,
    quantized: bool = True,
) -> Floats:
    """Return proved upper bounds on ``φ_γ``, with shape (gammas, samples).

    They are exact unless the run ends first; one without a time limit gets a tenth of its usual
    work. The larger ``γ`` become exact first. The radius only steers that order. The base
    model's are never exact, and get a hundredth.
    """
    setting = setting_of(model, quantized)
    prices, centre = (
        np.asarray(gammas, np.float64),
        kind_of(ball).centred(setting.to_box(data), setting),
    )
    first, copy_of = distinct_rows(np.stack([centre.x, centre.y], axis=1))
    weights = np.bincount(copy_of, data.weights).astype(np.float64)
    distinct = Law(centre.x[first], centre.y[first], weights)
    attack = support_around(distinct, setting, ball).attack(network_of(model, quantized))
    work = WORK_LIMIT / (10 if quantized else 100) if run.options.time_limit is None else math.inf
    attack.tighten_duals(prices, budget_of(ball), run, work)
    return np.stack([attack.dual(price) for price in prices])[:, copy_of]
