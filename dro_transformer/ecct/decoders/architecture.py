"""The shape of a Transformer decoder: its settings, and the weights that they call for."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from dro_transformer._support import InputError, instance_of, one_of, require_memory, whole_number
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
_BY_KIND: Any = None
_DEFAULTS: dict[str, dict[str, Any]] = {
    "practical": {"layers": 2, "width": 32, "expansion": 4, "heads": 8, "activation": "gelu"},
    "analysed": {"layers": 2, "width": 32, "expansion": 4, "heads": 1, "activation": "relu"},
    "tied": {"layers": 1, "width": 2, "expansion": 1, "heads": 1, "activation": "relu"},
}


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
