"""The laws of the built-in tasks. Each generator's samples lie in the box [-1, 1]."""

import math
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
from numpy.random import Generator

from dro_transformer._support import Floats
from dro_transformer.data import Dataset
from dro_transformer.layers import Grid, Layer, Weights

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


def sunspots() -> tuple[Floats, Floats]:
    """Return the years 1700 to 2008 and their sunspot numbers. The file gives the source."""
    with files("dro_transformer.studies").joinpath("sunspots.csv").open() as stream:
        years, numbers = np.loadtxt(stream, delimiter=",", skiprows=2, unpack=True)
    return years, numbers
