"""Actions that need no data: linear maps, averaging and attention."""

import itertools

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers.activations import ACTIVATIONS
from dro_transformer.layers.weights import Weights

_GAIN = 2.0**-10  # tanh(g x) / g is within g² |x|³ / 3 of x


def linear_layers(maps: Floats, activation: str, gain: float = _GAIN) -> Weights:
    """Return the actions ``x -> M x`` for matrices of shape (actions, dim, dim).

    They rest on ``x = relu(x) - relu(-x)``, which is exact, or on the straight middle of a curve.
    """
    count, dim, _ = maps.shape
    sigma = ACTIVATIONS[activation]
    gain = 1.0 if sigma.homogeneous else gain
    both_signs = np.concatenate([np.eye(dim), -np.eye(dim)])
    A = np.tile(gain * both_signs, (count, 1, 1))
    return Weights(
        maps @ both_signs.T / (sigma.odd_slope * gain),
        A,
        np.zeros((count, 2 * dim)),
        *np.zeros((3, count, dim, dim)),
    )


def structured_layers(dim: int, activation: str, residual: bool) -> Weights:
    """Return the actions that `ActionSet.structured` describes."""
    eye = np.eye(dim)
    maps = [factor * eye for factor in (1.0, 0.0, 0.5, 2.0, -0.5, -1.0)]
    if dim > 1:
        maps += [np.roll(eye, 1, axis=0), *(np.diag(row) for row in eye)]
    mixes = [(0.0, 0.0), *itertools.product((0.0, 1.0, 4.0, -1.0), (1.0, 0.5, -0.5, -1.0))]
    sharpness, share = np.tile(mixes, (len(maps), 1)).T[..., None, None]
    layers = linear_layers(np.repeat(maps, len(mixes), axis=0) - residual * eye, activation)
    return layers._replace(Q=sharpness * eye, K=np.ones_like(share) * eye, V=share * eye)
