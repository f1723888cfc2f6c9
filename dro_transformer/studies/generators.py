"""The laws of the built-in tasks. Each generator's samples lie in the box [-1, 1]."""

from collections.abc import Sequence
from importlib.resources import files

import numpy as np
from numpy.random import Generator

from dro_transformer._support import Floats
from dro_transformer.data import Dataset
from dro_transformer.layers import Grid, Layer, Weights

BETA = 0.5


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


def sunspots() -> tuple[Floats, Floats]:
    """Return the years 1700 to 2008 and their sunspot numbers. The file gives the source."""
    with files("dro_transformer.studies").joinpath("sunspots.csv").open() as stream:
        years, numbers = np.loadtxt(stream, delimiter=",", skiprows=2, unpack=True)
    return years, numbers
