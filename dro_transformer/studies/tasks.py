"""The built-in tasks: seeded data, and settings that suit it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.resources import files
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    Seed,
    generator,
    one_of,
    require_memory,
    whole_number,
)
from dro_transformer.control import Problem
from dro_transformer.data import Dataset, Scaling, cut_windows, marked
from dro_transformer.layers import ActionSet, Grid, Layer, Weights
from dro_transformer.model import token_dim
from dro_transformer.robust import WassersteinBall

BETA = 0.5

_POLE, _DRIVE, _NOISE, _SHIFTED_NOISE = 0.9, 0.1, 0.2, 0.3


def fragile_feature(samples: int, rng: Generator, shifted: bool) -> Dataset:
    """Two tokens show a signal twice: noisily, and precisely until the shift comes."""
    signal = rng.uniform(-0.8, 0.8, (samples, 1, 1))
    noise = rng.standard_normal((samples, 2, 2)) * [0.35, 0.35 if shifted else 0.02]
    x = np.clip(signal * [1.0, 0.5] + noise, -1, 1)
    return Dataset(x, np.broadcast_to(signal * [1.0, 0.0], x.shape))


def denoise(samples: int, rng: Generator, shifted: bool) -> Dataset:
    """Four tokens show a signal with noise. The shift sends 15% of them to an end of the box."""
    signal = rng.uniform(-0.7, 0.7, (samples, 1, 1))
    x = np.clip(signal + 0.15 * rng.standard_normal((samples, 4, 1)), -1, 1)
    if shifted:
        x = np.where(rng.random(x.shape) < 0.15, rng.choice([-1.0, 1.0], x.shape), x)
    return Dataset(x, np.broadcast_to(signal, x.shape))


def imitation(teacher: Sequence[Weights], samples: int, rng: Generator, shifted: bool) -> Dataset:
    """The base model `teacher` maps four uniform tokens. The shift moves them towards a corner."""
    x = y = rng.uniform(-0.4 if shifted else -1.0, 1.0, (samples, 4, 2))
    for weights in teacher:
        y = Layer(Grid(), np.full(4, 1 / 4), BETA, "relu", quantized=False)(y, weights)
    return Dataset(x, y)


def in_context(samples: int, rng: Generator, shifted: bool) -> Dataset:
    """Eight tokens ``(x, a x)``, of which the last hides its ``a x``. The target is ``a x``.

    The shift halves the ``x`` of the seven examples, so that the last token asks beyond them.
    """
    slope, x = rng.uniform(-1, 1, (samples, 1, 1)), rng.uniform(-1, 1, (samples, 8, 1))
    x[:, :-1] *= 0.5 if shifted else 1.0
    tokens = np.concatenate([x, slope * x], axis=2)
    tokens[:, -1, 1] = 0.0
    return Dataset(tokens, slope * x)


def regress_in_context(tokens: Floats) -> Floats:
    """Fit each sequence's slope to its examples, which makes no error."""
    x, y = tokens[:, :-1].T
    return np.asarray(((x * y).sum(axis=0) / (x * x).sum(axis=0))[:, None, None] * tokens[..., :1])


def filtering(samples: int, rng: Generator, shifted: bool) -> Dataset:
    """16 steps of a stationary ``s ← 0.9 s + 0.1 ξ``, seen with noise 0.2, or 0.3 if shifted."""
    state = _DRIVE * rng.standard_normal((samples, 16, 1))
    state[:, 0] /= math.sqrt(1 - _POLE**2)
    for step in range(1, 16):
        state[:, step] += _POLE * state[:, step - 1]
    seen = state + (_SHIFTED_NOISE if shifted else _NOISE) * rng.standard_normal(state.shape)
    return Dataset(np.clip(seen, -1, 1), np.clip(state, -1, 1))


def kalman(seen: Floats) -> Floats:
    """Return the Kalman filter's estimates under the training law."""
    estimates, mean, variance = np.empty(seen.shape), 0 * seen[:, 0], _DRIVE**2 / (1 - _POLE**2)
    for step in range(seen.shape[1]):
        gain = variance / (variance + _NOISE**2)
        estimates[:, step] = mean + gain * (seen[:, step] - mean)
        mean, variance = _POLE * estimates[:, step], _POLE**2 * (1 - gain) * variance + _DRIVE**2
    return estimates


def wiener(mixtures: Floats, tokens: int, samples: int, rng: Generator, shifted: bool) -> Dataset:
    """A Wiener plant from rest: a first-order state, of which the absolute value is measured.

    `mixtures` holds two unit vectors. The first mixes the inputs that drive the state, and the
    second those that reach the target directly. The shift adds an offset to every input's reading.
    """
    drive, direct = mixtures
    pole, gain, through = (0.7, 0.5, 0.0) if len(drive) == 1 else (0.6, 0.6, 0.3)
    u = rng.uniform(-0.85, 0.85, (samples, tokens, len(drive)))
    state = gain * u @ drive
    for step in range(1, tokens):
        state[:, step] += pole * state[:, step - 1]
    y = abs(state) - 0.3 + through * u @ direct + 0.03 * rng.standard_normal(state.shape)
    offset = _WIENER_RADIUS / math.sqrt(len(drive)) if shifted else 0.0
    return Dataset(u + offset, np.clip(y, -1, 1)[..., None])


def sunspots() -> tuple[Floats, Floats]:
    """Return the years 1700 to 2008 and their sunspot numbers. The file gives the source."""
    with files("dro_transformer.studies").joinpath("sunspots.csv").open() as stream:
        years, numbers = np.loadtxt(stream, delimiter=",", skiprows=2, unpack=True)
    return years, numbers


RADII = (0.01, 0.03, 0.1)

_WIENER_RADIUS = 0.05
_TEST_SAMPLES = 1000
_BYTES_PER_SAMPLE = 1024  # an upper estimate, with the generators' temporary arrays
_ERAS = ((1700, 1879), (1880, 1939), (1940, 2008))

Draw = Callable[[int, Generator, bool], Dataset]
Splits = tuple[Dataset, Dataset, Dataset]  # training, test and shifted test data


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """A training problem with data to judge its solutions on.

    Attributes
    ----------
    name : str
    problem : Problem
    test, shifted : Dataset or None
        Fresh samples from the training law, and from a shifted one. Built-in tasks have both.
    balls : tuple of WassersteinBall
        Balls that suit the task, by rising radius.
    references : dict of str to callable
        Predictors by name that are optimal under the training law, where one is known.
    """

    name: str
    problem: Problem
    test: Dataset | None = None
    shifted: Dataset | None = None
    balls: tuple[WassersteinBall, ...]
    references: dict[str, Callable[[Floats], Floats]] = field(default_factory=dict)

    @property
    def test_sets(self) -> dict[str, Dataset]:
        """The test sets by name, as `compare` takes them."""
        named = {"test": self.test, "shifted": self.shifted}
        return {name: data for name, data in named.items() if data is not None}


@dataclass(frozen=True, kw_only=True)
class _Preset:
    """A task's data and its default settings. `options` are arguments of its `Problem`."""

    data: Callable[..., Splits]  # from the two sample sizes and a generator
    dim: int = 2
    heads: int = 1
    levels: int = 21
    sampled: int = 100
    designed: Callable[[], ActionSet] | None = None  # actions that come before the sampled ones
    balls: tuple[WassersteinBall, ...] = tuple(map(WassersteinBall, RADII))
    options: dict[str, Any] = field(default_factory=dict)
    references: dict[str, Callable[[Floats], Floats]] = field(default_factory=dict)


def make_task(
    name: str,
    rng: Seed = 0,
    *,
    samples: int | None = None,
    test_samples: int | None = None,
    levels: ArrayLike | None = None,
    layers: int | None = None,
    actions: int | None = None,
    width: int | None = None,
    heads: int | None = None,
    hidden: int | None = None,
    tokens: int | None = None,
    inputs: int | None = None,
) -> Task:
    """Return a built-in task. What is left out takes the task's own setting.

    Each dataset and the actions have their own random stream, so changing one leaves the others.

    Parameters
    ----------
    name : str
        ``"fragile-feature"``, ``"attention"``, ``"denoise"``, ``"sunspots"``, ``"teacher"``,
        ``"in-context"``, ``"filter"`` or ``"wiener"``.
    rng : int or Generator
    samples, test_samples : int, optional
        The size of the training set, and of each test set.
    levels : int or array_like, optional
        Of the grid.
    layers : int, optional
    actions : int, optional
        The number of sampled actions. Some tasks have designed ones as well.
    width, heads, hidden : int, optional
        The coordinates of a token, and the heads and hidden units of the sampled actions.
    tokens, inputs : int, optional
        The length of a sequence and the number of inputs, for ``"wiener"`` only: 16 and 1.

    Returns
    -------
    Task

    Examples
    --------
    >>> make_task("attention", rng=0).problem.policy_count
    10000
    """
    preset = _PRESETS[one_of(name, "task", _PRESETS)]
    data_rng, action_rng = generator(rng).spawn(2)
    sizes = _size(samples, "samples"), _size(test_samples, "test_samples")
    given = {"tokens": tokens, "inputs": inputs}
    shape = {key: whole_number(value, key) for key, value in given.items() if value is not None}
    if shape and name != "wiener":
        raise InputError(f"The task {name} has one shape. Leave out {next(iter(shape))}=.")
    train, test, shifted = preset.data(*sizes, data_rng, **shape)
    count = preset.sampled if actions is None else whole_number(actions, "actions")
    position = preset.options.get("position", False)
    width = preset.dim + shape.get("inputs", 1) - 1 if width is None else width
    dim = token_dim(train.x.shape[2], train.y.shape[2], position, width)
    heads = preset.heads if heads is None else heads
    action_set = ActionSet.sample(count, dim, rng=action_rng, hidden=hidden, heads=heads)
    if preset.designed is not None:
        action_set = _widened(preset.designed(), dim) + action_set
    grid = Grid(levels=preset.levels if levels is None else levels)
    balls = preset.balls
    if name == "wiener":  # its radius is in the units of the box, as the others' are
        balls = (
            replace(WassersteinBall.from_shift(train.x.shape[2] ** -0.5), radius=_WIENER_RADIUS),
        )
    return Task(
        name=name,
        problem=Problem(
            train, action_set, layers, grid=grid, beta=BETA, width=dim, **preset.options
        ),
        test=test,
        shifted=shifted,
        balls=balls,
        references=dict(preset.references),
    )


def _widened(actions: ActionSet, dim: int) -> ActionSet:
    """Give designed actions, which have only attention, `dim` coordinates."""
    spare = (0, 0), (0, dim - actions.dim), (0, dim - actions.dim)
    Q, K, V = (np.pad(weight, spare) for weight in (actions.Q, actions.K, actions.V))
    return marked(ActionSet(Q=Q, K=K, V=V), "fixed")


def _size(value: int | None, name: str) -> int | None:
    """Check a number of samples, if one is given."""
    if value is None:
        return None
    size = whole_number(value, name)
    require_memory(size * _BYTES_PER_SAMPLE, f"{name}={size:,}", "Ask for fewer.")
    return size


def _drawn(
    draw: Draw, default: int, samples: int | None, test_samples: int | None, rng: Generator
) -> Splits:
    """Draw the training, test and shifted sets, each from its own random stream."""
    train, test, shifted = rng.spawn(3)
    size = test_samples or _TEST_SAMPLES
    return (
        draw(samples or default, train, False),
        draw(size, test, False),
        draw(size, shifted, True),
    )


def _attention(samples: int | None, test_samples: int | None, rng: Generator) -> Splits:
    """Draw sets whose targets are the inputs' self-attention with identity weights."""
    identity = ActionSet(Q=[np.eye(2)], K=[np.eye(2)], V=[np.eye(2)])
    return _drawn(partial(imitation, list(identity)), 35, samples, test_samples, rng)


def _teacher(samples: int | None, test_samples: int | None, rng: Generator) -> Splits:
    """Draw a random two-layer model, and sets whose targets are its outputs."""
    teacher = ActionSet.sample(2, dim=2, rng=rng)
    return _drawn(partial(imitation, list(teacher)), 200, samples, test_samples, rng)


def _wiener(
    samples: int | None, test_samples: int | None, rng: Generator, tokens: int = 16, inputs: int = 1
) -> Splits:
    """Draw a Wiener plant's mixtures of its inputs, and then its sets."""
    largest = max(samples or 0, test_samples or _TEST_SAMPLES)
    require_memory(64 * largest * tokens * inputs, "The task's data", "Ask for less.")
    mixtures = rng.standard_normal((2, inputs)) if inputs > 1 else np.ones((2, 1))
    mixtures /= np.linalg.norm(mixtures, axis=1, keepdims=True)
    return _drawn(partial(wiener, mixtures, tokens), 200, samples, test_samples, rng)


def _sunspots(samples: int | None, test_samples: int | None, _: Generator) -> Splits:
    """Cut the three eras of the sunspot series into windows of three years."""
    years, numbers = sunspots()
    train, test, shifted = (
        cut_windows(numbers[era], 3, times=years[era].astype(int), input_names=["sunspots"])
        for era in ((first <= years) & (years <= last) for first, last in _ERAS)
    )
    for name, size, data in (("samples", samples, train), ("test_samples", test_samples, test)):
        if size is not None and size > len(data):
            raise InputError(
                f"{name}={size:,}, but this task has {len(data)} such windows. Ask for fewer."
            )
    return train[-(samples or len(train)) :], test[:test_samples], shifted[:test_samples]


def _mixtures() -> ActionSet:
    """Plain averages over the tokens, with every mixture of the two features."""
    shares = product(np.linspace(0, 1, 9), np.linspace(0, 2, 5))
    return ActionSet(V=[[[noisy, fragile], [0, 0]] for noisy, fragile in shares])


def _averages() -> ActionSet:
    """Scaled averages, whose attention avoids, ignores or seeks the tokens at the far end."""
    pairs = np.array(list(product((-2.0, 0.0, 2.0), np.linspace(0.25, 1.25, 9))))
    scores, gains = pairs.T[..., None, None]
    return ActionSet(Q=scores, K=np.ones_like(scores), V=gains)


_FIXED_TARGETS = tuple(WassersteinBall(radius, label_weight=math.inf) for radius in RADII)
_PRESETS = {
    "fragile-feature": _Preset(
        data=partial(_drawn, fragile_feature, 30),
        levels=11,
        sampled=5,
        designed=_mixtures,
        balls=_FIXED_TARGETS,
    ),
    "attention": _Preset(data=_attention),
    "denoise": _Preset(
        data=partial(_drawn, denoise, 40),
        dim=1,
        sampled=73,
        designed=_averages,
        balls=_FIXED_TARGETS,
    ),
    "sunspots": _Preset(data=_sunspots, options={"scaling": Scaling(0, 200), "position": True}),
    "teacher": _Preset(data=_teacher),
    "in-context": _Preset(
        data=partial(_drawn, in_context, 500),
        dim=4,
        heads=2,
        levels=101,
        balls=_FIXED_TARGETS,
        options={"residual": True, "scored_tokens": np.arange(8) == 7},
        references={"regression in context": regress_in_context},
    ),
    "filter": _Preset(
        data=partial(_drawn, filtering, 500),
        dim=4,
        heads=2,
        levels=61,
        balls=_FIXED_TARGETS,
        options={"residual": True, "causal": True, "position": True},
        references={"Kalman filter": kalman},
    ),
    "wiener": _Preset(
        data=_wiener,
        dim=4,
        heads=2,
        levels=61,
        options={"residual": True, "causal": True},
    ),
}
TASKS = tuple(_PRESETS)
FITTED_TASKS = ("in-context", "filter", "wiener")  # whose sampled actions are only a start
