"""Gradient training from many starts: the baseline that exact training is compared with."""

import numpy as np

from dro_transformer._support import (
    InputError,
    Options,
    ProgressCallback,
    Seed,
    generator,
    instance_of,
    real_number,
    require_extra,
    whole_number,
)
from dro_transformer.control import Problem, samples_of
from dro_transformer.model import Transformer, risk
from dro_transformer.refinement import WeightSpace
from dro_transformer.search import Run

MAX_STARTS = 1024
STEPS = 600
LEARNING_RATE = 0.05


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
        Seconds, not counting the import of torch.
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
    space = WeightSpace.of(instance_of(problem, "problem", Problem))
    starts, random = whole_number(starts, "starts", most=MAX_STARTS), generator(rng)
    learning_rate = real_number(learning_rate, "learning_rate", positive=True)
    if steps is not None:
        steps = whole_number(steps, "steps")
    elif time_limit is None:
        steps = STEPS
    elif time_limit == np.inf:
        raise InputError("time_limit=inf would never end. Give steps, or a finite time_limit.")
    require_extra("torch", "Training by gradient")
    from dro_transformer.training.adam import run_adam

    run = Run(Options(time_limit=time_limit, progress=progress))

    def fraction_done(step: int) -> float:
        done = step / steps if steps else run.seconds / (run.options.time_limit or np.inf)
        done = 1.0 if run.seconds_left <= 0 else done
        run.report("training by gradient", done)
        return done

    first = np.stack([space.draw(random, space.layers) for _ in range(starts)])
    runs = run_adam(space, samples_of(problem), first, learning_rate, random, fraction_done)
    models = (
        problem.replace(actions=[space.action_set(row[None]) for row in rows]).model(
            [0] * len(rows)
        )
        for rows in runs
    )
    return min(models, key=lambda model: risk(model, problem.data))
