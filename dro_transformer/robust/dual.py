"""Upper bounds on ``φ_γ(z) = max_z' [loss(z') - γ d(z', z)^p]``, for certificates under shift."""

import math

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats
from dro_transformer.control import Law
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.robust.adversaries.adversary import Adversary
from dro_transformer.robust.ball import WassersteinBall
from dro_transformer.robust.bracket import centre_of
from dro_transformer.search import WORK_LIMIT, Run


def dual_upper_bounds(
    model: Transformer, data: Dataset, ball: WassersteinBall, gammas: ArrayLike, run: Run
) -> Floats:
    """Return proved upper bounds on ``φ_γ``, with shape (gammas, samples).

    They are exact unless the run ends first; one without a time limit gets a tenth of its usual
    work. The larger ``γ`` become exact first. The radius only steers that order.
    """
    prices, centre = np.asarray(gammas, np.float64), centre_of(model, data)
    atoms, copy_of = np.unique(np.stack([centre.x, centre.y], 1), axis=0, return_inverse=True)
    weights = np.bincount(copy_of.ravel(), data.weights).astype(np.float64)
    distinct = Law(atoms[:, 0], atoms[:, 1], weights)
    attack = Adversary(model._setting, distinct, ball).attack(model)
    work = WORK_LIMIT / 10 if run.time_limit is None else math.inf
    attack.tighten_duals(prices, ball._budget, run, work)
    return np.stack([attack.dual(price) for price in prices])[:, copy_of.ravel()]
