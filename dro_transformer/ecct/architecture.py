"""The shape of a Transformer decoder: its weights, which of them are tied, and their start.

Ties are an array of labels in the shape of their weight. Entries with one label share one number,
and those with the label 0 are fixed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    Ints,
    Singles,
    instance_of,
    one_of,
    require_memory,
    whole_number,
)
from dro_transformer.ecct.codes import Code

# The largest slope of each activation. GELU's is at √2.
ACTIVATION_SLOPES = {
    "relu": 1.0,
    "gelu": (1 + math.erf(1)) / 2 + math.exp(-1) / math.sqrt(math.pi),
    "tanh": 1.0,
    "sigmoid": 0.25,
}
MAX_LAYERS = 1024
_MAX_WEIGHT_BYTES = 2**28  # a checkpoint holds three times as much
_BY_KIND: Any = None
_DEFAULTS: dict[str, dict[str, Any]] = {
    "practical": {"layers": 2, "width": 32, "expansion": 4, "heads": 8, "activation": "gelu"},
    "analysed": {"layers": 2, "width": 32, "expansion": 4, "heads": 1, "activation": "relu"},
    "tied": {"layers": 1, "width": 2, "expansion": 1, "heads": 1, "activation": "relu"},
}
_BITS_PER_NUMBER = 6
_STEP = 0.25
_LIMIT = _STEP * 2 ** (_BITS_PER_NUMBER - 1)
_NOISE = 0.3  # the share of the random start that an analysed decoder keeps, to break symmetry
_CONFIDENCE = 3.0  # the logit of a bit that is right 19 times in 20


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Which Transformer decoder to build.

    Attributes
    ----------
    kind : {"practical", "analysed", "tied"}
        The ECCT of Choukroun and Wolf, which decodes best; the decoder of the theorems, which has
        one head and no biases, residual paths or normalization; or an analysed decoder with so few
        free numbers, on a grid, that its training words alone bound its error rate.
    layers, width, expansion : int, optional
        The paper's T, d and u. The feed-forward block has ``expansion * width`` units. By default
        2, 32 and 4, and for the tied decoder 1, 2 and 1.
    heads : int, optional
        By default 8 for the practical decoder. The others have 1.
    activation : {"relu", "gelu", "tanh", "sigmoid"}, optional
        By default GELU for the practical decoder, and ReLU for the others.
    masked : bool
        Whether attention keeps to the code's mask. If not, every token sees every other.

    Examples
    --------
    >>> Architecture(kind="tied").width, Architecture(layers=4, width=16).heads
    (2, 8)
    """

    kind: Literal["practical", "analysed", "tied"] = "practical"
    layers: int = _BY_KIND
    width: int = _BY_KIND
    expansion: int = _BY_KIND
    heads: int = _BY_KIND
    activation: str = _BY_KIND
    masked: bool = True

    def __post_init__(self) -> None:
        fields, kind = vars(self), one_of(self.kind, "kind", _DEFAULTS)
        fields |= {name: value for name, value in _DEFAULTS[kind].items() if fields[name] is None}
        for name in ("layers", "width", "expansion", "heads"):
            most = MAX_LAYERS if name == "layers" else None
            fields[name] = whole_number(fields[name], name, most=most)
        one_of(self.activation, "activation", ACTIVATION_SLOPES)
        instance_of(self.masked, "masked", bool)
        width, heads = self.width, self.heads
        if kind != "practical" and heads != 1:
            raise InputError(f"heads={heads}, but the {kind} decoder has one. Leave heads out.")
        if width % heads:
            raise InputError(f"width={width} is not a multiple of heads={heads}. Change either.")
        if kind == "tied" and (width < 2 or self.expansion != 1):
            raise InputError(
                f"width={width} and expansion={self.expansion} do not suit the tied decoder. Give "
                "a width of at least 2, and leave expansion out."
            )


def weight_shapes(code: Code, architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """Name every weight. A matrix multiplies from the right, so its shape is (inputs, outputs)."""
    d, hidden = architecture.width, architecture.expansion * architecture.width
    layer = {"V": (d, d), "F1": (d, hidden), "F2": (hidden, d)}
    practical = architecture.kind == "practical"
    layer |= dict.fromkeys(("Q", "K", "O") if practical else ("QK",), (d, d))
    numbers = range(1, architecture.layers + 1)
    maps = {f"{name}/{t}": shape for t in numbers for name, shape in layer.items()}
    maps |= {"o1": (d, 1), "o2": (code.tokens, code.bits)}
    shapes: dict[str, tuple[int, ...]] = {"W_emb": (code.tokens, d)}
    shapes |= {f"W_{name}": shape for name, shape in maps.items()}
    if practical:
        shapes |= {f"bias_{name}": shape[1:] for name, shape in maps.items()}
        norms = [f"{block}/{t}" for t in numbers for block in ("attention", "feedforward")]
        norms += ["middle", "last"] if architecture.layers > 1 else ["last"]
        shapes |= {f"{part}_{norm}": (d,) for norm in norms for part in ("gain", "shift")}
    require_memory(
        4 * sum(map(math.prod, shapes.values())),
        f"The weights of this decoder for {code.name}",
        "Choose a shorter code or a smaller decoder. The bounds need no weights.",
        limit=_MAX_WEIGHT_BYTES,
    )
    return shapes


def tied_means(array: Array, labels: Ints) -> Floats:
    """Replace tied entries by their mean, and fixed ones by 0."""
    means = np.bincount(labels.ravel(), array.ravel()) / np.bincount(labels.ravel()).clip(1)
    means[0] = 0
    result: Floats = means[labels]
    return result


def token_types(code: Code) -> Ints:
    """Return 0 for each bit and 1 for each check."""
    return np.repeat([0, 1], [code.bits, code.checks])


def ties_by_degree(code: Code, width: int) -> dict[str, Ints]:
    """Tie the weights of bits that are in equally many checks, and of checks of equal weight."""
    matrix = code.parity_check
    degrees = np.r_[np.bincount(matrix.indices, minlength=code.bits), np.diff(matrix.indptr)]
    classes = np.unique(2 * degrees + token_types(code), return_inverse=True)[1]
    pairs = 1 + classes[:, None] * (classes.max() + 1) + classes[: code.bits]
    return {
        "W_emb": 1 + classes[:, None] * width + np.arange(width),
        "W_o2": pairs * readout(code, 1, 1),
        "bias_o2": 1 + classes[: code.bits],
    }


def readout(code: Code, own: float, checks: float) -> Array:
    """Return W_o2 = [own · I; checks · H]: a bit's logit reads its own token and its checks."""
    return np.vstack([own * np.eye(code.bits, dtype=int), checks * code.parity_check.toarray()])


class TiedClass:
    """The analysed decoders of one code and shape whose free numbers lie on a grid.

    The class depends on no data, so a member is named by `bits` bits.
    """

    def __init__(self, code: Code, architecture: Architecture) -> None:
        shapes, d = weight_shapes(code, architecture), architecture.width
        free = {"W_o1": np.ones((d, 1), bool)}
        for t in range(architecture.layers, 0, -1):
            used = np.arange(d) < (2 if t == 1 else d)  # an embedding has two coordinates
            free[f"W_QK/{t}"] = np.outer(used, used)
            if t < architecture.layers:
                free[f"W_V/{t}"] = np.outer(used, np.ones(d, bool))
        self.labels = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}
        self.labels["W_o2"], self.count = readout(code, 2, 1), 2
        for name, places in free.items():
            self.labels[name][places] = self.count + 1 + np.arange(places.sum())
            self.count += int(places.sum())
        self.bits = _BITS_PER_NUMBER * self.count
        self._fixed = {name: np.eye(d) for name in shapes if "/" in name and name not in free}
        self._fixed["W_emb"] = np.eye(d)[token_types(code)]

    def nearest(self, weights: Mapping[str, Array], rounded: float = 1.0) -> dict[str, Singles]:
        """Project weights onto the ties, and round the first share `rounded` of the numbers."""
        result = {}
        for name, labels in self.labels.items():
            numbers = tied_means(weights[name], labels).clip(-_LIMIT, _LIMIT - _STEP)
            on_grid = (numbers / _STEP).round() * _STEP
            numbers = np.where(labels <= rounded * self.count, on_grid, numbers)
            result[name] = (numbers + self._fixed.get(name, 0)).astype(np.float32)
        return result

    def contains(self, weights: Mapping[str, Array]) -> bool:
        """Tell whether these are exactly the weights of a member."""
        return all(np.array_equal(weights[name], w) for name, w in self.nearest(weights).items())


def initial_weights(
    code: Code, architecture: Architecture, method: str | None, rng: np.random.Generator
) -> dict[str, Array]:
    """Return a random start, moved close to hard decision if the method is guided.

    The paper prescribes no start. From a Xavier start a deep analysed decoder stalls, and the
    practical one spends many steps on learning to keep the bits that it is given.
    """
    weights = _xavier_start(code, architecture, rng)
    if method == "plain":
        return weights
    if architecture.kind == "practical":
        return weights | {
            "W_emb": rng.standard_normal((2, architecture.width))[token_types(code)],
            "W_o2": readout(code, 1, 0),
            "bias_o2": np.full(code.bits, _CONFIDENCE),
        }
    start = _tied_start if architecture.kind == "tied" else _analysed_start
    return start(code, architecture, weights)


def _xavier_start(
    code: Code, architecture: Architecture, rng: np.random.Generator
) -> dict[str, Array]:
    """Draw Xavier-uniform matrices, and biases as torch does. Normalizations start neutral."""
    shapes = weight_shapes(code, architecture)
    weights = {}
    for name, shape in shapes.items():
        role, _, owner = name.partition("_")
        if role in ("gain", "shift"):
            weights[name] = np.full(shape, role == "gain", np.float32)
        else:
            limit = math.sqrt(6 / sum(shape) if role == "W" else 1 / shapes[f"W_{owner}"][0])
            weights[name] = rng.uniform(-limit, limit, shape).astype(np.float32)
    return weights


def _analysed_start(
    code: Code, architecture: Architecture, noise: dict[str, Array]
) -> dict[str, Array]:
    """Start each layer near an average over neighbours, as no residual path can bypass it."""
    d, hidden = architecture.width, architecture.expansion * architecture.width
    split = np.eye(d, hidden) - np.eye(d, hidden, d)  # x = relu(x) - relu(-x)
    centre = {"W_QK": np.zeros((d, d)), "W_V": np.eye(d), "W_F1": split, "W_F2": split.T}
    centre |= _embedding_and_readout(code, d)
    weights = {name: centre[name.partition("/")[0]] + _NOISE * w for name, w in noise.items()}
    return weights | {"W_o2": centre["W_o2"]}


def _tied_start(
    code: Code, architecture: Architecture, noise: dict[str, Array]
) -> dict[str, Array]:
    """Start a tied decoder near identity maps, with uniform attention in its first layer."""
    identity = np.eye(architecture.width)
    weights = {
        name: identity + (np.abs(w) if name.startswith("W_V") else w)
        for name, w in noise.items()
        if "/" in name
    }
    weights |= _embedding_and_readout(code, architecture.width) | {"W_QK/1": 0 * identity}
    return TiedClass(code, architecture).nearest(weights, rounded=0)


def _embedding_and_readout(code: Code, width: int) -> dict[str, Array]:
    """Give bits and checks an axis each, read out so that |y| keeps a bit and checks flip it."""
    types = np.eye(2, width)
    return {
        "W_emb": types[token_types(code)],
        "W_o1": (types[0] - types[1])[:, None],
        "W_o2": readout(code, 1, code.bits / code.parity_check.nnz),
    }
