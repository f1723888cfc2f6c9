"""Which target each output token is compared with, for methods that differentiate the loss."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from dro_transformer._support import Floats, Ints
from dro_transformer.model import Setting


def best_matching(setting: Setting, outputs: Floats, targets: Floats) -> tuple[Ints, Floats]:
    """Return the target of each token in the base model's ``W_λ²``, and its cost in position.

    Sequences have shape (..., tokens, dim) and broadcast. Both results have shape (..., tokens).
    """
    gaps = outputs[..., :, None, setting.scored] - targets[..., None, :, setting.scored]
    costs = np.nan_to_num(np.einsum("...c,...c->...", gaps, gaps)) + setting.travel
    tokens = setting.tokens
    order = np.array([linear_sum_assignment(cost)[1] for cost in costs.reshape(-1, tokens, tokens)])
    order = order.reshape(costs.shape[:-1])
    return order, setting.travel[np.arange(tokens), order]
