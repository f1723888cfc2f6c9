"""The layer and the grid's rounding in torch. Importing this module loads torch."""

from collections.abc import Sequence

from torch import Tensor

from dro_transformer.layers.grid import TIE_NUDGE


def torch_layer(
    tokens: Tensor, masses: Tensor, weights: Sequence[Tensor], beta: float, activation: str
) -> Tensor:
    """Return `apply_layer` before its clipping, for the weights ``(W, A, b, Q, K, V)``."""
    W, A, b, Q, K, V = weights
    scores = tokens @ (Q.mT @ K) @ (tokens - tokens[..., :1, :]).mT
    exponents = beta * (scores - scores.detach().amax(dim=-1, keepdim=True))
    attention = exponents.exp() * masses
    mean = attention @ tokens / attention.sum(dim=-1, keepdim=True)
    hidden = tokens @ A.mT + b.unsqueeze(-2)
    return (hidden.tanh() if activation == "tanh" else hidden.relu()) @ W.mT + mean @ V.mT


def torch_level(values: Tensor, low: Tensor, high: Tensor, step: Tensor) -> Tensor:
    """Clip values to the box, and return their levels as floats."""
    return ((values.clamp(low, high) - low) / step + 0.5 + TIE_NUDGE).floor()
