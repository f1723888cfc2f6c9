"""A layer's weights, and what it computes: the definition that its other forms are tested against.

A form is code that writes the layer's formula again, or relies on a consequence of it: a kernel, a
bound, a derivative. Each declares a `Form` that lists the options it implements. So an option added
to `Layer`, as a field or by a subclass, is refused everywhere until a form lists it.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Array, Bools, Floats, InputError, Levels, product
from dro_transformer.layers.grid import Grid, clip_to, from_levels, level_range, to_levels


class _Matrices(NamedTuple):
    W: Floats
    A: Floats
    b: Floats
    Q: Floats
    K: Floats
    V: Floats


class Weights(_Matrices):
    """The weights of one layer or, along leading axes, of several.

    It unpacks as ``W, A, b, Q, K, V``. The position bias is an attribute only, so use `map` to
    transform all the arrays.

    Attributes
    ----------
    W, A, b : ndarray, shapes (..., dim, hidden), (..., hidden, dim), (..., hidden)
        The feed-forward part ``W σ(A x + b)``.
    Q, K : ndarray, shape (..., key_dim, dim), or (..., heads, key_dim, dim) with several heads
        Queries and keys.
    V : ndarray, shape (..., dim, dim), or (..., heads, dim, dim) with several heads
        Values.
    position_bias : ndarray, shape (..., 2 R + 1) or (..., heads, 2 R + 1), or None
        Entry ``R + i - j`` is added to the score of token ``j`` for token ``i``, after the factor
        ``beta``. Tokens more than ``R`` apart do not see each other. Where several layers are
        stacked, shorter biases are padded with ``-inf``, and a layer without one has NaN.
    """

    position_bias: Floats | None = None

    def __new__(
        cls, W: Any, A: Any, b: Any, Q: Any, K: Any, V: Any, position_bias: Any = None
    ) -> "Weights":
        weights = super().__new__(cls, W, A, b, Q, K, V)
        if position_bias is not None:
            weights.position_bias = position_bias
        return weights

    def __repr__(self) -> str:
        return f"Weights({', '.join(f'{name}={w!r}' for name, w in self._asdict().items())})"

    def _asdict(self) -> dict[str, Any]:
        """Return the arrays by name, with the position bias if there is one."""
        bias = {} if self.position_bias is None else {"position_bias": self.position_bias}
        return super()._asdict() | bias

    def _replace(self, **arrays: Any) -> "Weights":
        """Return a copy with some arrays replaced."""
        return Weights(**self._asdict() | arrays)

    def map(self, function: Callable[[Any], Any]) -> "Weights":
        """Apply a function to every array, the position bias included.

        Returns
        -------
        Weights
        """
        return Weights(**{name: function(array) for name, array in self._asdict().items()})

    @property
    def heads(self) -> int:
        """The number of attention heads."""
        return int(self.by_head[2].shape[-3])

    @property
    def by_head(self) -> tuple[Floats, Floats, Floats]:
        """``Q``, ``K`` and ``V`` with an axis of heads, even if there is only one."""
        if self.V.ndim > self.W.ndim:
            return self.Q, self.K, self.V
        return self.Q[..., None, :, :], self.K[..., None, :, :], self.V[..., None, :, :]

    @property
    def fixed_mixing(self) -> bool:
        """Whether ``Q`` or ``K`` is zero, so that attention does not depend on the tokens."""
        return not (self.Q.any() and self.K.any())


def score_matrices(weights: Weights) -> Floats:
    """Return ``QᵀK`` with an axis of heads, summed in a fixed order, as BLAS does not promise."""
    Q, K, _ = weights.by_head
    return np.asarray(sum(Q[..., k, :, None] * K[..., k, None, :] for k in range(Q.shape[-2])))


def weight_shapes(
    dim: int, hidden: int, key_dim: int, heads: int = 1
) -> dict[str, tuple[int, ...]]:
    """Return the shape of each of ``W, A, b, Q, K, V`` for one layer."""
    each = (heads,) if heads > 1 else ()
    return {
        "W": (dim, hidden),
        "A": (hidden, dim),
        "b": (hidden,),
        "Q": (*each, key_dim, dim),
        "K": (*each, key_dim, dim),
        "V": (*each, dim, dim),
    }


RELU, TANH = 0, 1


class Activation(NamedTuple):
    """An activation ``σ``. It must be 1-Lipschitz, with ``σ(0) = 0``."""

    function: Callable[[Any, Any], Any]  # of NumPy or torch, and an array of theirs
    slope: Callable[[Floats], Array]  # σ', from the value of σ
    odd_slope: float  # of σ(x) - σ(-x) at 0
    homogeneous: bool  # whether σ(g x) = g σ(x) for g > 0
    monotone: bool = True
    kernel: int | None = None  # its case in the compiled forms, once it has one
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


@dataclass(frozen=True)
class Form:
    """The options of `Layer` that one piece of code implements. It refuses all others.

    `name` is what an error calls that code. `activations` is None if any will do.

    Examples
    --------
    >>> layer = Layer(Grid(), np.ones(1), 1.0, "relu", causal=True)
    >>> Form("my bound", {"residual"}).unsupported(layer)
    ['causal=True']
    """

    name: str
    options: Collection[str]
    activations: Collection[str] | None = None

    def unsupported(self, layer: "Layer") -> list[str]:
        """Return the layer's options that this form lacks, each as ``name=value``."""
        lacking = {name: v for name, v in layer.options.items() if name not in self.options}
        if self.activations is not None and layer.activation not in self.activations:
            lacking["activation"] = layer.activation
        return [f"{name}={value!r}" for name, value in lacking.items()]

    def covers(self, layer: "Layer") -> bool:
        return not self.unsupported(layer)

    def require(self, layer: "Layer") -> None:
        """Raise an `InputError` that names the options which this form lacks, if there are any."""
        if lacking := self.unsupported(layer):
            raise InputError(
                f"A layer with {' and '.join(lacking)} is not covered by {self.name}. Leave that "
                "option out, or use a method that needs only the model's predictions."
            )


KERNELS = Form("the compiled layer", {"residual", "causal", "position_bias"}, {"relu", "tanh"})
TORCH = Form("the layer in torch", {"residual", "causal", "position_bias"})
_ROUNDING_RULE = Form("the rule for rounding ties", {"residual", "causal", "position_bias"})
_PERMUTABLE = Form("the symmetry between tokens", {"residual"})
_READS_ONLY_PAST = Form("causality", {"residual", "causal", "position_bias"})
_MONOTONE = Form("interval arithmetic", {"residual", "causal", "position_bias"})
_SEPARABLE = Form(
    "the split into feed-forward and attention", {"residual", "causal", "position_bias"}
)

_NOT_OPTIONS = "grid", "masses", "beta", "activation", "quantized"  # every form takes these
_libm_exp, _libm_tanh = (np.vectorize(f, otypes=[float]) for f in (math.exp, math.tanh))


@dataclass(frozen=True, eq=False)
class Layer:
    """Maps each token to ``clip([x] + W σ(A x + b) + Σ_h V_h m_h(x, μ))``, rounded if `quantized`.

    The term in brackets is there if `residual`. ``m_h`` is the mean of the sequence's tokens under
    softmax attention, times the positive `masses`: if `causal`, only of those up to ``x``. Weights
    may have a position bias only if `position_bias` is set. Tokens have shape (..., tokens, dim),
    and their leading axes broadcast against those of the weights.

    A new option is a field that is None or False when it is off.
    """

    grid: Grid
    masses: Floats
    beta: float
    activation: str
    quantized: bool = True
    residual: bool = False
    causal: bool = False
    position_bias: bool = False

    @cached_property
    def options(self) -> dict[str, Any]:
        """The options that are on. A subclass counts as one, since it may change anything."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in _NOT_OPTIONS}
        on = {name: v for name, v in values.items() if v is not None and v is not False}
        return on if type(self) is Layer else on | {"subclass": type(self).__name__}

    @property
    def sigma(self) -> Activation:
        return ACTIVATIONS[self.activation]

    @cached_property
    def permutable(self) -> bool:
        """Whether permuting the tokens permutes the outputs: exactly so, if they are rounded."""
        return _PERMUTABLE.covers(self) and bool(np.ptp(self.masses) == 0)

    @property
    def reads_only_past(self) -> bool:
        """Whether no output depends on a later token."""
        return self.causal and _READS_ONLY_PAST.covers(self)

    @property
    def monotone(self) -> bool:
        """Whether the activation, like clipping and rounding, takes an interval's ends to ends."""
        return self.sigma.monotone and _MONOTONE.covers(self)

    @property
    def separable(self) -> bool:
        """Whether `unclipped` is `feed_forward`, plus ``V`` times `attend`, plus any residual.

        Hidden units then commute, and only ``QᵀK`` matters. Lattices are searched on these terms.
        """
        return _SEPARABLE.covers(self)

    @property
    def has_kernels(self) -> bool:
        """Whether there are compiled forms. Without them, the search runs in NumPy."""
        return KERNELS.covers(self)

    @property
    def visible(self) -> Bools:
        """Whether the causal mask lets the token of each row attend to that of each column."""
        everyone = np.ones((len(self.masses), len(self.masses)), bool)
        return np.tril(everyone) if self.causal else everyone

    def __call__(self, tokens: Floats, weights: Weights) -> Floats:
        if self.quantized:
            return from_levels(self.grid, self._next_levels(tokens, weights))
        return self.settle(self.unclipped(tokens, weights))

    def settle(self, values: Floats) -> Floats:
        """Clip values to the box, and round them if the layer is quantized."""
        grid = self.grid
        return (
            from_levels(grid, to_levels(grid, values)) if self.quantized else clip_to(grid, values)
        )

    def advance(self, levels: Levels, weights: Weights) -> Levels:
        """Apply the quantized layer to tokens that are given as levels."""
        return self._next_levels(from_levels(self.grid, levels), weights)

    def unclipped(self, tokens: Any, weights: Weights, xp: ModuleType = np) -> Any:
        """Return the tokens before clipping, for the arrays of `xp`: NumPy or torch."""
        if xp is not np:
            TORCH.require(self)
        mixed = _apply(weights.V, self.attend(tokens, weights, xp))
        moved = self.feed_forward(tokens, weights, xp)
        moved = moved + (mixed.sum(axis=-3) if _has_heads(weights) else mixed)
        return tokens + moved if self.residual else moved

    def feed_forward(self, tokens: Any, weights: Weights, xp: ModuleType = np) -> Any:
        """Return ``W σ(A x + b)``."""
        W, A, b, *_ = weights
        return _apply(W, self.sigma.function(xp, _apply(A, tokens) + b[..., None, :]))

    def attend(self, tokens: Any, weights: Weights, xp: ModuleType = np) -> Any:
        """Return the means ``m(x, μ)``, with an axis of heads if ``Q`` has one."""
        values = tokens[..., None, :, :] if _has_heads(weights) else tokens
        if xp is np and weights.fixed_mixing:
            mixing = self.mixing(weights)
            return (mixing if _has_heads(weights) else mixing[..., 0, :, :]) @ values
        shares = self.attention(tokens, weights, xp)
        return shares @ values / shares.sum(axis=-1, keepdims=True)

    def attention(self, tokens: Any, weights: Weights, xp: ModuleType = np) -> Any:
        """Return the attention weights, up to a factor for each row. Heads are as in `attend`."""
        tokens = tokens[..., None, :, :] if _has_heads(weights) else tokens
        # Keys are taken from the first token. That shifts each row of scores alike, and keeps them
        # accurate in a box far from the origin.
        scores = _apply(weights.K.mT @ weights.Q, tokens) @ (tokens - tokens[..., :1, :]).mT
        masses = xp.asarray(self.masses.tolist(), dtype=scores.dtype, device=scores.device)
        if biased := weights.position_bias is not None:
            bias = self._bias_table(weights.position_bias, xp)
            # A hidden token must not set the row's maximum, so it gets the token's own score.
            scores = xp.where(bias > -math.inf, scores, scores.diagonal(0, -2, -1)[..., None])
        elif self.causal:  # a hidden token gets no mass, and the first token's score
            scores, masses = xp.tril(scores), xp.tril(xp.broadcast_to(masses, scores.shape[-2:]))
        # Subtracting before multiplying by beta leaves only harmless overflows to -inf.
        with np.errstate(over="ignore", under="ignore"):
            exponents = self.beta * _below_maximum(scores, xp)
            return xp.exp(_below_maximum(exponents + bias, xp) if biased else exponents) * masses

    def score_offsets(self, weights: Weights) -> Floats:
        """Return what the position bias and the mask add to the scores. Do not write to it.

        The shape is (..., heads, tokens, tokens). Hidden tokens have ``-inf``, and each row's
        maximum is 0.
        """
        lead, bias = weights.by_head[2].shape[:-2], weights.position_bias
        if bias is None:
            return np.broadcast_to(np.where(self.visible, 0.0, -np.inf), lead + self.visible.shape)
        return np.asarray(self._bias_table(bias.reshape(*lead, -1), np))

    def mixing(self, weights: Weights) -> Floats:
        """Return the attention matrices at ``QᵀK = 0``, of shape (..., heads, tokens, tokens)."""
        with np.errstate(under="ignore"):
            shares = np.exp(self.score_offsets(weights)) * self.masses
            return np.asarray(shares / shares.sum(axis=-1, keepdims=True))

    def _bias_table(self, bias: Any, xp: ModuleType) -> Any:
        """Spread a bias over lags into the matrix of `score_offsets`, in NumPy or torch."""
        if not self.position_bias:
            raise InputError(
                "These weights have a position_bias, but the problem or model was made without "
                "one. Make the Problem from action sets that include them."
            )
        window, positions = bias.shape[-1] // 2, np.arange(len(self.masses))
        lags = positions[:, None] - positions
        table = bias[..., np.clip(lags + window, 0, 2 * window)]
        absent = xp.isnan(table)
        near, visible = (
            xp.asarray(mask, device=bias.device) for mask in (abs(lags) <= window, self.visible)
        )
        table = xp.where(visible & (near | absent), xp.where(absent, 0.0, table), -math.inf)
        return _below_maximum(table, xp)

    def _next_levels(self, tokens: Floats, weights: Weights) -> Levels:
        """Apply the quantized layer to grid points, and return the new levels.

        Where round-off could decide a level, `_reference_outputs` does. So the levels depend
        neither on the order of the tokens, nor on the batch, nor on which form computes them.
        """
        moved = self.unclipped(tokens, weights)
        if not _ROUNDING_RULE.covers(self):
            return to_levels(self.grid, moved)
        levels, highest = level_range(self.grid, moved, round_off(self, weights))
        if (doubtful := levels != highest).any():
            doubtful, lead = doubtful.any(axis=-1), weights.b.shape[:-1]
            *sequences, queries = np.nonzero(doubtful)
            owners = np.arange(math.prod(lead)).reshape(*lead, 1)
            actions = np.broadcast_to(owners, doubtful.shape)[doubtful]
            flat = weights.map(lambda w: w.reshape(-1, *w.shape[len(lead) :]))
            inputs = np.broadcast_to(tokens, levels.shape)
            batch = max(2**18 // (tokens.shape[-2] * weights.V.shape[-1] + weights.b.shape[-1]), 1)
            for start in range(0, len(queries), batch):
                rows = slice(start, start + batch)
                places = tuple(axis[rows] for axis in sequences)
                own = np.broadcast_to(inputs[places], (len(queries[rows]), *levels.shape[-2:]))
                own = from_levels(self.grid, to_levels(self.grid, own))
                exact = _reference_outputs(self, flat, actions[rows], own, queries[rows])
                levels[*places, queries[rows]] = to_levels(self.grid, exact)
        return levels


def round_off(layer: Layer, weights: Weights) -> float:
    """Bound, in steps of the grid, how far apart two float64 forms of the layer can come out."""
    grid, (dim, hidden) = layer.grid, weights.W.shape[-2:]
    heads, key_dim = weights.by_head[0].shape[-3:-1]
    W, A, b, Q, K, V = (float(abs(weight).max()) for weight in weights)
    far, span = float(np.maximum(-grid.low, grid.high).max()), float((grid.high - grid.low).max())
    # An error in the scores moves the mean by at most that error times the span of the box. A bias
    # adds no more: each row's largest is 0, and a far smaller one leaves its token no weight.
    by_scores = product(V, heads * dim, span, layer.beta, Q, K, key_dim * dim**2, far, span)
    size = W * hidden * (A * dim * far + b) + (3 * V * heads * dim + 2) * far + by_scores
    terms = len(layer.masses) + hidden + key_dim + (heads + 2) * dim + 8
    return float(2.0**-52 * terms * size / grid.step.min())


@np.errstate(over="ignore", under="ignore")
def _reference_outputs(
    layer: Layer, weights: Weights, actions: Array, tokens: Floats, queries: Array
) -> Floats:
    """Return, for each ``k``, the unclipped output of token ``queries[k]`` of ``tokens[k]``.

    The weights are those of ``actions[k]``. This defines the level at a rounding tie. The float64
    kernel does the same operations in the same order, with the C library's exp and tanh. Tokens
    that may be permuted are summed in sorted order.
    """
    rows, dim = np.arange(len(tokens)), tokens.shape[-1]
    x = tokens[rows, queries]
    if layer.permutable:
        tokens = tokens[rows[:, None], np.lexsort(np.moveaxis(tokens, -1, 0)[::-1])]
    keys = tokens - tokens[:, :1]
    used, actions = np.unique(actions, return_inverse=True)
    weights = weights.map(lambda weight: weight[used])
    (W, A, b), V = weights[:3], weights.by_head[2]
    scores, offsets = score_matrices(weights), layer.score_offsets(weights)

    units = sum((A[actions, :, c] * x[:, c, None] for c in range(dim)), b[actions])
    units = _libm_tanh(units) if layer.sigma.kernel == TANH else layer.sigma.function(np, units)
    total = sum(W[actions, :, u] * units[:, u, None] for u in range(b.shape[1]))
    for head in range(V.shape[1]):
        query: Any = sum(x[:, e, None] * scores[actions, head, e] for e in range(dim))
        logits: Any = sum(query[:, c, None] * keys[..., c] for c in range(dim))
        offset = offsets[actions, head, queries]
        logits = np.where(offset > -np.inf, logits, logits[rows, queries, None])
        exponents = layer.beta * _below_maximum(logits, np) + offset
        shares = layer.masses * _libm_exp(_below_maximum(exponents, np))
        # Unlike `sum`, `cumsum` adds from left to right.
        mean = np.cumsum(shares[..., None] * tokens, axis=1)[:, -1] / np.cumsum(shares, 1)[:, -1:]
        total = sum((V[actions, head, :, e] * mean[:, e, None] for e in range(dim)), total)
    return np.asarray(total + x if layer.residual else total)


def _below_maximum(scores: Any, xp: ModuleType) -> Any:
    """Subtract from each row its maximum."""
    return scores - xp.amax(scores, axis=-1, keepdims=True)


def _apply(matrix: Any, tokens: Any) -> Any:
    """Return ``tokens @ matrix.mT``. One long product is ten times as quick as many short ones."""
    if tokens.ndim < 3 or (matrix.ndim > 2 and matrix.shape[-3] > 1):
        return tokens @ matrix.mT
    *lead, sequences, count, dim = tokens.shape
    rows = tokens.reshape(*lead, 1, sequences * count, dim) @ matrix.mT
    return rows.reshape(*rows.shape[:-3], sequences, count, rows.shape[-1])


def _has_heads(weights: Weights) -> bool:
    return bool(weights.Q.ndim > weights.W.ndim)
