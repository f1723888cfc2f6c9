"""Adam on the base model from many starts: the baseline that exact training is compared with."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from dro_transformer._support import (
    Budget,
    Floats,
    InputError,
    ProgressCallback,
    Seed,
    generator,
    instance_of,
    real_number,
    require_extra,
    whole_number,
)
from dro_transformer.control import Problem, samples_of
from dro_transformer.layers import Form, Layer, Weights
from dro_transformer.measures import Law
from dro_transformer.model import Setting, Transformer, risk
from dro_transformer.refinement import WeightSpace

if TYPE_CHECKING:
    from torch import Tensor

MAX_STARTS = 1024
STEPS = 600
LEARNING_RATE = 0.05
_FORM = Form("training by gradient", {"residual", "causal"})


def train_by_gradient(
    problem: Problem,
    *,
    starts: int = 8,
    steps: int | None = None,
    learning_rate: float = LEARNING_RATE,
    time_limit: float | None = None,
    rng: Seed = 0,
    progress: ProgressCallback | None = None,
) -> Transformer:
    """Train the base model by Adam from several starts at once. This needs the ``torch`` extra.

    Nothing is proved about the result. It is the usual way to train, for comparison with `refine`.

    Parameters
    ----------
    problem : Problem
        Its actions give only the number of heads, and that of hidden units if it is above two a
        coordinate.
    starts : int
        The number of runs, up to 1,024.
    steps : int, optional
        By default 600, or with a `time_limit` as many as fit into it.
    learning_rate : float
        The first step size. It falls to zero along a cosine, over `steps` or else over the time.
    time_limit : float, optional
        Seconds for the whole call.
    rng : int or Generator
    progress : callable, optional
        Called with a `Progress` before each step.

    Returns
    -------
    Transformer
        The run with the least quantized risk on the training data.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> dt.train_by_gradient(problem, starts=2, steps=20)
    <Transformer of 1 layers, tokens=4, dim=1>
    """
    budget = Budget(time_limit=time_limit, progress=progress)
    space = WeightSpace.of(instance_of(problem, "problem", Problem))
    _FORM.require(space.setting.layer)
    starts, random = whole_number(starts, "starts", most=MAX_STARTS), generator(rng)
    learning_rate = real_number(learning_rate, "learning_rate", positive=True)
    if steps is not None:
        steps = whole_number(steps, "steps")
    elif time_limit is None:
        steps = STEPS
    elif time_limit == np.inf:
        raise InputError("time_limit=inf would never end. Give steps, or a finite time_limit.")
    require_extra("torch", "Training by gradient")

    import torch  # noqa: F401  (so that the schedule of the rate starts after it has loaded)

    adam = budget.share()

    def fraction_done(step: int) -> float:
        done = step / steps if steps else adam.seconds / (adam.time_limit or np.inf)
        done = 1.0 if budget.seconds_left <= 0 else done
        budget.report("training by gradient", done)
        return done

    first = np.stack([space.draw(random, space.layers) for _ in range(starts)])
    runs = _run_adam(space, samples_of(problem), first, learning_rate, random, fraction_done)
    models = (
        problem.replace(actions=[space.action_set(row[None]) for row in rows]).model(
            [0] * len(rows)
        )
        for rows in runs
    )
    return min(models, key=lambda model: risk(model, problem.data))


_BATCH_TOKENS = 1024  # beyond this many, each step draws some of the samples


def _apply_side_by_side(layer: Layer, weights: Sequence["Tensor"], tokens: "Tensor") -> "Tensor":
    """Apply the base layer once for each start, whose weights are ``W, A, b, βQ, K, V``.

    Tokens have shape (starts, dim, tokens, samples): on such small matrices that is three times as
    fast as `Layer.unclipped`.
    """
    import torch

    W, A, b, Q, K, V = weights
    flat = tokens.flatten(2)
    moved: Tensor = W @ layer.sigma.function(torch, A @ flat + b[..., None])
    scores, V = (w if w.ndim == 4 else w[:, None] for w in (K.mT @ Q, V))
    keys, hidden = tokens[:, :, None], flat.new_tensor(layer.visible).log()[..., None]
    for head in range(V.shape[1]):
        exponents = ((scores[:, head] @ flat).view_as(tokens)[:, :, :, None] * keys).sum(1, True)
        attention = (exponents + hidden if layer.causal else exponents).softmax(dim=3)
        moved = moved + V[:, head] @ (attention * keys).sum(dim=3).flatten(2)
    moved = moved + flat if layer.residual else moved
    low, high = (
        flat.new_tensor(end.tolist())[:, None] for end in (layer.grid.low, layer.grid.high)
    )
    return moved.clamp(low, high).view_as(tokens)


def base_risks(
    setting: Setting, weights: list["Tensor"], x: "Tensor", y: "Tensor", shares: "Tensor"
) -> "Tensor":
    """Return the base model's risk for each start.

    `weights` are ``W, A, b, βQ, K, V``, of shape (starts, layers, ...).
    """
    import torch

    scored = torch.tensor(setting.scored[:, None, None], dtype=x.dtype)
    tokens = x.permute(2, 1, 0).contiguous().expand(len(weights[0]), -1, -1, -1)
    for own in zip(*(weight.unbind(1) for weight in weights), strict=True):
        tokens = _apply_side_by_side(setting.layer, own, tokens)
    targets, travel = y[None], torch.zeros((), dtype=x.dtype)
    if not setting.matched:
        order, costs = setting.loss.matching(tokens.detach().permute(0, 3, 2, 1).numpy(), y.numpy())
        targets = targets.take_along_dim(torch.tensor(order)[..., None], dim=2)
        travel = torch.tensor(costs, dtype=x.dtype).mT
    errors = ((tokens - targets.permute(0, 3, 2, 1)).square() * scored).sum(dim=1)
    return x.new_tensor(setting.base.loss.masses) @ (errors + travel) @ shares


def _run_adam(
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
    import torch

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
