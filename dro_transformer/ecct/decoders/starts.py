"""The weights from which training starts."""

import math

import numpy as np

from dro_transformer._support import Array
from dro_transformer.ecct.codes.code import Code
from dro_transformer.ecct.decoders.architecture import Architecture, weight_shapes
from dro_transformer.ecct.decoders.ties import TiedClass, readout, token_types

_NOISE = 0.3  # the share of the random start that an analysed decoder keeps, to break symmetry
_CONFIDENCE = 3.0  # the logit of a bit that is right 19 times in 20


def initial_weights(
    code: Code, architecture: Architecture, method: str | None, rng: np.random.Generator
) -> dict[str, Array]:
    """Return a random start, moved close to hard decision if the method is guided."""
    weights = _xavier(code, architecture, rng)
    if method == "plain":
        return weights
    if architecture.kind == "practical":
        return weights | {
            "W_emb": rng.standard_normal((2, architecture.width))[token_types(code)],
            "W_o2": readout(code, 1, 0),
            "bias_o2": np.full(code.bits, _CONFIDENCE),
        }
    return (_tied if architecture.kind == "tied" else _analysed)(code, architecture, weights)


def _xavier(code: Code, architecture: Architecture, rng: np.random.Generator) -> dict[str, Array]:
    """Draw Xavier-uniform matrices, and biases as torch does. Normalizations start neutral."""
    shapes = weight_shapes(code, architecture)
    weights = {}
    for name, shape in shapes.items():
        role, _, owner = name.partition("_")
        if role in ("gain", "shift"):
            weights[name] = np.full(shape, role == "gain", np.float32)
        else:
            reach = math.sqrt(6 / sum(shape) if role == "W" else 1 / shapes[f"W_{owner}"][0])
            weights[name] = rng.uniform(-reach, reach, shape).astype(np.float32)
    return weights


def _analysed(code: Code, architecture: Architecture, noise: dict[str, Array]) -> dict[str, Array]:
    """Let each layer average its neighbours, since no residual path carries a token past it."""
    d, hidden = architecture.width, architecture.expansion * architecture.width
    split = np.eye(d, hidden) - np.eye(d, hidden, d)  # x = relu(x) - relu(-x)
    centre = {"W_QK": np.zeros((d, d)), "W_V": np.eye(d), "W_F1": split, "W_F2": split.T}
    centre |= _ends(code, d)
    weights = {name: centre[name.partition("/")[0]] + _NOISE * w for name, w in noise.items()}
    return weights | {"W_o2": centre["W_o2"]}


def _tied(code: Code, architecture: Architecture, noise: dict[str, Array]) -> dict[str, Array]:
    identity = np.eye(architecture.width)
    weights = {
        name: identity + (np.abs(w) if name.startswith("W_V") else w)
        for name, w in noise.items()
        if "/" in name
    }
    weights |= _ends(code, architecture.width) | {"W_QK/1": 0 * identity}
    return TiedClass(code, architecture).nearest(weights, rounded=0)


def _ends(code: Code, width: int) -> dict[str, Array]:
    """Give bits and checks a coordinate each. Reliability keeps a bit; failed checks flip it."""
    types = np.eye(2, width)
    return {
        "W_emb": types[token_types(code)],
        "W_o1": (types[0] - types[1])[:, None],
        "W_o2": readout(code, 1, code.bits / code.parity_check.nnz),
    }
