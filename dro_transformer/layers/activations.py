"""The activations. Each must be 1-Lipschitz, with ``σ(0) = 0``."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats

RELU, TANH = 0, 1


class Activation(NamedTuple):
    """What the package needs to know of an activation ``σ``."""

    function: Callable[[Any, Any], Any]  # of NumPy or torch, and an array of theirs
    slope: Callable[[Floats], Array]  # σ', from the value of σ
    odd_slope: float  # of σ(x) - σ(-x) at 0
    homogeneous: bool  # whether σ(g x) = g σ(x) for g > 0
    monotone: bool = True
    kernel: int | None = None  # its case in `compiled/activations.py`, once it has one
    kernel_error: float = 0.0  # of that case in float32


ACTIVATIONS = {
    "relu": Activation(
        lambda xp, x: np.maximum(x, 0.0) if xp is np else x.relu(),
        lambda y: y > 0,
        1.0,
        True,
        kernel=RELU,
    ),
    "tanh": Activation(
        lambda xp, x: xp.tanh(x), lambda y: 1 - y**2, 2.0, False, kernel=TANH, kernel_error=2**-19
    ),
}
