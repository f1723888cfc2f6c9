"""The shape of a Transformer decoder: its settings, and the weights that they call for."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dro_transformer._support import (
    InputError,
    Singles,
    instance_of,
    one_of,
    require_memory,
    whole_number,
)
from dro_transformer.ecct.codes.code import Code

# The largest slope of each activation. GELU's is at √2.
ACTIVATION_SLOPES = {
    "relu": 1.0,
    "gelu": (1 + math.erf(1)) / 2 + math.exp(-1) / math.sqrt(math.pi),
    "tanh": 1.0,
    "sigmoid": 0.25,
}
MAX_LAYERS = 1024
_MAX_WEIGHT_BYTES = 2**28  # a checkpoint holds three times as much


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Which Transformer decoder to build.

    Attributes
    ----------
    kind : {"practical", "analysed"}
        The ECCT of Choukroun and Wolf, which decodes well, or the decoder of the theorems, which
        has one head and no biases, residual paths or normalization.
    layers, width, expansion : int
        The paper's T, d and u. The feed-forward block has ``expansion * width`` units.
    heads : int, optional
        By default 8 for the practical decoder. The analysed one has 1.
    activation : {"relu", "gelu", "tanh", "sigmoid"}, optional
        By default GELU for the practical decoder, and ReLU for the analysed one.
    masked : bool
        Whether attention keeps to the code's mask. If not, every token sees every other.
    """

    kind: Literal["practical", "analysed"] = "practical"
    layers: int = 2
    width: int = 32
    expansion: int = 4
    heads: int | None = None
    activation: str | None = None
    masked: bool = True

    def __post_init__(self) -> None:
        practical = one_of(self.kind, "kind", ("practical", "analysed")) == "practical"
        heads, activation = (8, "gelu") if practical else (1, "relu")
        width = whole_number(self.width, "width")
        heads = heads if self.heads is None else whole_number(self.heads, "heads")
        if not practical and heads != 1:
            raise InputError(f"heads={heads}, but the analysed decoder has one. Leave heads out.")
        if width % heads:
            raise InputError(f"width={width} is not a multiple of heads={heads}. Change either.")
        instance_of(self.masked, "masked", bool)
        vars(self).update(
            layers=whole_number(self.layers, "layers", most=MAX_LAYERS),
            width=width,
            expansion=whole_number(self.expansion, "expansion"),
            heads=heads,
            activation=one_of(self.activation or activation, "activation", ACTIVATION_SLOPES),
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


def initial_weights(
    code: Code, architecture: Architecture, rng: np.random.Generator
) -> dict[str, Singles]:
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
