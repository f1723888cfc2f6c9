"""Adam on the base model, from several starts at once. Importing this module loads torch."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dro_transformer._support import Floats
from dro_transformer.layers import Weights
from dro_transformer.layers.torch import apply_side_by_side
from dro_transformer.measures import Law
from dro_transformer.model import Setting
from dro_transformer.refinement import WeightSpace

_BATCH_TOKENS = 1024  # beyond this many, each step draws some of the samples


def base_risks(
    setting: Setting, weights: list[Tensor], x: Tensor, y: Tensor, shares: Tensor
) -> Tensor:
    """Return the base model's risk for each start.

    `weights` are ``W, A, b, βQ, K, V``, of shape (starts, layers, ...).
    """
    scored = torch.tensor(setting.scored[:, None, None], dtype=x.dtype)
    tokens = x.permute(2, 1, 0).contiguous().expand(len(weights[0]), -1, -1, -1)
    for own in zip(*(weight.unbind(1) for weight in weights), strict=True):
        tokens = apply_side_by_side(setting.layer, own, tokens)
    targets, travel = y[None], torch.zeros((), dtype=x.dtype)
    if not setting.matched:
        order, costs = setting.loss.matching(tokens.detach().permute(0, 3, 2, 1).numpy(), y.numpy())
        targets = targets.take_along_dim(torch.tensor(order)[..., None], dim=2)
        travel = torch.tensor(costs, dtype=x.dtype).mT
    errors = ((tokens - targets.permute(0, 3, 2, 1)).square() * scored).sum(dim=1)
    return x.new_tensor(setting.base.loss.masses) @ (errors + travel) @ shares


def run_adam(
    space: WeightSpace,
    samples: Law,
    starts: Floats,
    learning_rate: float,
    rng: np.random.Generator,
    fraction_done: Callable[[int], float],
) -> Floats:
    """Train rows of shape (starts, layers, size) side by side, with ``Q`` and ``K`` both free.

    The rate falls along a cosine, until `fraction_done`, given the steps taken, reaches 1.
    """
    units = space.weights(space.units)._replace(K=np.ones(1))
    scales = [
        torch.tensor(unit, dtype=torch.float32)
        for unit in units._replace(Q=space.setting.beta * units.Q)
    ]
    free = [
        torch.tensor(weight / unit, dtype=torch.float32, requires_grad=True)
        for weight, unit in zip(space.weights(starts), units, strict=True)
    ]
    data = [
        torch.tensor(array, dtype=torch.float32)
        for array in (samples.x, samples.y, samples.weights)
    ]
    size = max(_BATCH_TOKENS // space.setting.tokens, 16)
    optimizer, step = torch.optim.Adam(free, betas=(0.9, 0.99)), 0
    with torch.enable_grad():
        while (done := fraction_done(step)) < 1:
            x, y, shares = data
            if len(x) > size:
                drawn = rng.choice(len(x), size, p=samples.weights)
                x, y, shares = x[drawn], y[drawn], torch.full((size,), 1 / size, dtype=x.dtype)
            optimizer.param_groups[0]["lr"] = learning_rate * (1 + math.cos(math.pi * done)) / 2
            optimizer.zero_grad()
            weights = [part * scale for part, scale in zip(free, scales, strict=True)]
            torch.autograd.backward(base_risks(space.setting, weights, x, y, shares).sum())
            optimizer.step()
            step += 1
    trained = (part.detach().numpy() * unit for part, unit in zip(free, units, strict=True))
    return space.rows(Weights(*trained))
