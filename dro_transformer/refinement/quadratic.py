"""Descent on the quadratic bound: proposals whose worst case can be proved tightly.

The model is a linear path beside two layers whose heads mix tokens by a position bias alone. The
objective is the bound of `robust.relaxed.quadratic` with one multiplier for each unit, shared by
the tokens and the samples, and a log-determinant barrier. L-BFGS runs on the weights and the
multipliers together. Nothing here is a proof: it ignores rounding and the clips, and on long
sequences it treats each stretch of `SEGMENT` tokens as a sequence of its own.

Inputs and targets are standardized, and arrays have the shape (tokens, coordinates, samples).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.linalg import lapack

from dro_transformer._support import Bools, Budget, Floats, InputError, Ints, lbfgs
from dro_transformer.robust import diagonally_dominant, whitening

SEGMENT = 32  # up to this many tokens, the linear path is any matrix and the heads see all tokens
_LAGS = 12  # how far the linear path and each head see in longer sequences
_HEADS, _UNITS, _WIDTH = 3, 4, 4
_PATIENCE, _LEAST_PROGRESS = 60, 0.002  # steps, and the share of the objective that they must gain
_BARRIER = 0.1  # relative to the objective. With a faint one L-BFGS stalls near a singular matrix.
# On the squares of the layers' weights, relative to the objective: on the bound, and in `fit`.
_DECAY, _FIRST_DECAY = 1e-4, 1e-2


class MixingLayer(NamedTuple):
    """The weights of ``W relu(A x + b) + Σ_h V_h P_h x``, with ``P_h`` the softmax of a bias."""

    W: Floats
    A: Floats
    b: Floats
    V: Floats
    bias: Floats


class Proposal(NamedTuple):
    """A model in standardized units, whose prediction is ``B x + c`` plus the layers' output."""

    layers: tuple[MixingLayer, ...]
    B: Floats
    c: Floats


class _Trace(NamedTuple):
    """What a layer computed: its input, its units before and after the activation, its heads."""

    tokens: Floats
    arguments: Floats
    units: Floats
    mixed: Floats
    output: Floats


class _Mixing:
    """A layer and its derivative, on sequences of `tokens` of which it puts out the `last` few."""

    def __init__(self, weights: MixingLayer, tokens: int, last: int, causal: bool):
        self.weights, self._last, max_lag = weights, last, weights.bias.shape[1] // 2
        lags = np.subtract.outer(np.arange(tokens - last, tokens), np.arange(tokens))
        self._seen = (lags <= max_lag) & (lags >= (0 if causal else -max_lag))
        self._index = lags[self._seen] + max_lag
        shares = np.zeros((len(weights.bias), last, tokens))
        shares[:, self._seen] = np.exp(weights.bias.clip(-300, 300))[:, self._index]
        self._shares = shares / shares.sum(axis=2, keepdims=True)

    def forward(self, tokens: Floats, units: Floats | None = None) -> _Trace:
        """Apply the layer. Given the moves of the `units`, map moves of the tokens instead."""
        W, A, b, V, _ = self.weights
        arguments = A @ tokens[-self._last :]
        if units is None:
            units = np.maximum(arguments + b[:, None], 0)
        mixed = self._shares.reshape(-1, len(tokens)) @ tokens.reshape(len(tokens), -1)
        mixed = mixed.reshape(len(V), self._last, *tokens.shape[1:])
        return _Trace(tokens, arguments, units, mixed, W @ units + (V[:, None] @ mixed).sum(axis=0))

    def backward(
        self, trace: _Trace, d_output: Floats, d_arguments: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return the derivatives in the flattened weights and in the tokens.

        For a trace of moves, give the derivative in the moves of the units' arguments.
        """
        W, A, b, V, bias = self.weights
        count, d_b = len(trace.tokens), np.zeros_like(b)
        if d_arguments is None:
            d_arguments = (W.T @ d_output) * (trace.units > 0)
            d_b = d_arguments.sum(axis=(0, 2))
        d_mixed = (V.mT[:, None] @ d_output).reshape(len(V), self._last, -1)
        d_scores = self._shares * (d_mixed @ trace.tokens.reshape(count, -1).T)
        d_scores -= self._shares * d_scores.sum(axis=2, keepdims=True)
        d_bias = [np.bincount(self._index, d[self._seen], bias.shape[1]) for d in d_scores]
        d_tokens = self._shares.reshape(-1, count).T @ d_mixed.reshape(len(V) * self._last, -1)
        d_tokens = d_tokens.reshape(trace.tokens.shape)
        d_tokens[-self._last :] += A.T @ d_arguments
        d_W, d_A = d_output @ trace.units.mT, d_arguments @ trace.tokens[-self._last :].mT
        d_V = (d_output @ trace.mixed.mT).sum(axis=1)
        d_weights = _flatten([d_W.sum(axis=0), d_A.sum(axis=0), d_b, d_V, np.array(d_bias)])
        return d_weights, d_tokens


class Samples(NamedTuple):
    """Standardized training data, with the samples' weights."""

    x: Floats
    y: Floats
    weights: Floats


@dataclass(frozen=True, eq=False)
class CertifiedDescent:
    """The objective and its descent. A point holds the weights, then the multipliers' logarithms.

    `units` is how far the whole budget moves one reading of each input, and is 0 for all of them in
    the empirical problem. `scored` marks the targets that count, with shape (tokens, target_dim).
    `reference` sets the scale of the objective, and `samples` the whitening of the linear path.
    """

    samples: Samples
    units: Floats
    scored: Bools
    causal: bool
    reference: float
    width = _WIDTH  # of the tokens between the two layers

    def random_layers(self, rng: Generator) -> tuple[MixingLayer, ...]:
        """Return layers that add little to the linear path."""
        (tokens, outputs), inputs = self.scored.shape, len(self.units)
        max_lag = tokens - 1 if tokens <= SEGMENT else _LAGS
        lags, parts = abs(np.arange(-max_lag, max_lag + 1)), []
        for fan_in, fan_out, size in ((inputs, _WIDTH, 1.0), (_WIDTH, outputs, 0.03)):
            # The first head starts near the identity, and the others as filters of random length.
            decays = np.append(3.0, np.exp(rng.uniform(-2.5, 0, _HEADS - 1)))
            parts.append(
                MixingLayer(
                    size * rng.normal(size=(fan_out, _UNITS)) / _UNITS,
                    rng.normal(size=(_UNITS, fan_in)) / np.sqrt(fan_in),
                    0.3 * rng.normal(size=_UNITS),
                    size * rng.normal(size=(_HEADS, fan_out, fan_in)) / np.sqrt(fan_in),
                    -np.outer(decays, lags).clip(max=8),
                )
            )
        return tuple(parts)

    def point(self, model: Proposal) -> Floats:
        """Return the point of a model, whose multipliers are still to be found."""
        parts = [*model.layers[0], *model.layers[1]]
        if [part.shape for part in parts] != self._shapes[:10]:
            raise InputError("The start has other layers than certified training makes.")
        path = self._path.parameters(model.B), self._path.offsets(model.c)
        return _flatten([*parts, *path, np.zeros(self._shapes[12])])

    def proposal(self, point: Floats) -> Proposal:
        parts = self._split(point)
        layers = MixingLayer(*parts[:5]), MixingLayer(*parts[5:10])
        c = np.broadcast_to(parts[11], self.scored.shape).ravel()
        return Proposal(layers, self._path.matrix(parts[10]), c)

    def fit(self, point: Floats, steps: int, budget: Budget) -> Floats:
        """Descend on the empirical risk."""
        return _descend(lambda at: self.objective(at, robust=False), point, steps, budget)[0]

    def with_multipliers(self, point: Floats, steps: int, budget: Budget) -> Floats:
        """Keep the weights, and find multipliers that suit them."""
        if not self.units.any():
            return point
        A, C, *_ = self._moves(self.proposal(point))
        multipliers = np.log(diagonally_dominant(A, C, self._groups) + 1e-9)
        weights = point[: -len(multipliers)]

        def objective(at: Floats) -> tuple[float, Floats]:
            value, gradient = self.objective(np.append(weights, at))
            return value, gradient[len(weights) :]

        return np.append(weights, _descend(objective, multipliers, steps, budget)[0])

    def descend(self, point: Floats, steps: int, budget: Budget) -> tuple[Floats, float]:
        """Descend on the bound, from a point whose multipliers are feasible."""
        return _descend(self.objective, point, steps, budget)

    def objective(self, point: Floats, robust: bool = True) -> tuple[float, Floats]:
        """Return the logarithm of the bound, or if not `robust` of the risk, and its gradient."""
        (x, y, weights), model = self.samples, self.proposal(point)
        first, second = self._layers(model, len(x))
        hidden = first.forward(x)
        last = second.forward(hidden.output)
        y, x = y[-self._outputs :], x.reshape(-1, len(weights))
        root, rows = self.scored[-len(y) :, :, None] * np.sqrt(weights), y[..., 0].size
        linear = (model.B[-rows:] @ x + model.c[-rows:, None]).reshape(y.shape)
        residuals = (linear + last.output - y) * root
        value, d_residuals = float(np.vdot(residuals, residuals)), 2 * residuals
        gradient, d_B = np.zeros_like(point), np.zeros_like(model.B)
        if robust and self.units.any():
            value += self._add_excess(point, model, residuals, (gradient, d_B, d_residuals))
        if value == np.inf:
            return value, gradient
        d_output = d_residuals * root
        d_second, d_hidden = second.backward(last, d_output)
        d_first, _ = first.backward(hidden, d_hidden)
        d_B[-rows:] += d_output.reshape(rows, -1) @ x.T
        d_c = np.zeros(self.scored.shape)
        d_c[-len(y) :] = d_output.sum(axis=2)
        path = self._path.gradient(d_B), self._path.offset_gradient(d_c)
        d_weights = _flatten([d_first, d_second, *path])
        gradient[: len(d_weights)] += d_weights
        decayed = point[: len(d_first) + len(d_second)]
        decay = (_DECAY if robust else _FIRST_DECAY) * self.reference * self._decays
        gradient[: len(decayed)] += 2 * decay * decayed
        value += float(decayed**2 @ decay)
        return math.log(value), gradient / value

    def _add_excess(
        self, point: Floats, model: Proposal, residuals: Floats, sums: Sequence[Floats]
    ) -> float:
        """Return what the bound and its barrier add to the risk, and add their derivatives.

        `sums` holds the derivatives in the point, in ``B`` and in the residuals.
        """
        gradient, d_B, d_residuals = sums
        A, C, layers, traces = self._moves(model)
        logs = self._split(point)[12]
        multipliers = np.exp(logs.clip(-100, 100))[self._groups]
        moved = C.shape[1] - len(A)
        T, scale = multipliers[moved:], multipliers * np.where(self._groups, 2, 1)
        M = -C.T @ C  # only its lower triangle is read, and A lies in that
        M[moved:] -= T[:, None] * A
        M.flat[:: len(M) + 1] += scale
        factor, failed = lapack.dpotrf(M.T, overwrite_a=True)
        if failed:
            return np.inf
        barrier = _BARRIER * self.reference / len(M)
        value = barrier * (np.log(scale).sum() - 2 * np.log(factor.diagonal()).sum())
        root = lapack.dtrtri(factor, overwrite_c=True)[0]
        inverse = root @ root.T
        response = inverse @ C.T  # takes a residual to the most harmful move
        amplification, moments = C @ response, np.zeros((len(C), len(C)))
        scored = self.scored[-len(traces[1].output) :]
        for end in range(len(residuals), len(scored) - 1, -len(scored)):
            own = residuals[stretch := slice(end - len(scored), end)][scored]
            moments += own @ own.T
            d_residuals[stretch][scored] += 2 * amplification @ own
        transport = float(self.units.max()) ** 2
        value += multipliers[0] * transport + np.vdot(moments, amplification)

        Z = response @ moments @ response.T + barrier * inverse  # minus the derivative in M
        d_multipliers = barrier - Z.diagonal() * scale
        d_multipliers[moved:] += 2 * T * np.vecdot(Z[moved:], A)
        d_multipliers[0] += multipliers[0] * transport
        gradient[-len(logs) :] += np.bincount(self._groups, d_multipliers, len(logs))
        d_C = np.zeros_like(traces[1].output)
        d_C[scored] = 2 * (moments @ response.T + C @ Z)
        d_A = (2 * T[:, None] * Z[moved:]).reshape(-1, _UNITS, len(M))
        d_second, d_hidden = layers[1].backward(traces[1], d_C, d_A[-len(d_C) :])
        d_first, _ = layers[0].backward(traces[0], d_hidden, d_A[: -len(d_C)])
        gradient[: len(d_first) + len(d_second)] += np.append(d_first, d_second)
        d_gain, delta = d_C.reshape(-1, len(M)), self._basis[0].reshape(-1, len(M))
        d_B[-len(d_gain) :, -len(delta) :] += d_gain @ delta.T
        return float(value)

    def _moves(self, model: Proposal) -> tuple[Floats, Floats, list[_Mixing], list[_Trace]]:
        """Return the maps from ``ξ`` to the moves of the units' arguments and of the outputs."""
        delta, *units = self._basis
        layers = self._layers(model, len(delta))
        hidden = layers[0].forward(delta, units[0])
        last = layers[1].forward(hidden.output, units[1])
        size = delta.shape[2]
        moves, C = delta.reshape(-1, size), last.output.reshape(-1, size)
        C = C + model.B[-len(C) :, -len(moves) :] @ moves
        A = np.concatenate([hidden.arguments, last.arguments]).reshape(-1, size)
        return A, C[self.scored[-len(last.output) :].ravel()], layers, [hidden, last]

    def _layers(self, model: Proposal, tokens: int) -> list[_Mixing]:
        """Return the two layers on this many tokens. The second starts at a scored one."""
        parts = zip(model.layers, (tokens, min(self._outputs, tokens)), strict=True)
        return [_Mixing(layer, tokens, last, self.causal) for layer, last in parts]

    @cached_property
    def _outputs(self) -> int:
        """The number of tokens from the first scored one to the end."""
        return len(self.scored) - int(self.scored.any(axis=1).argmax())

    @cached_property
    def _counts(self) -> list[tuple[int, int]]:
        """The tokens, and the entries on each, of the three parts of ``ξ``."""
        tokens = min(len(self.scored), SEGMENT)
        moved = int(np.count_nonzero(self.units))
        return [(tokens, moved), (tokens, _UNITS), (min(self._outputs, tokens), _UNITS)]

    @cached_property
    def _basis(self) -> list[Floats]:
        """The moves of the inputs and of each layer's units, for each entry of ``ξ``."""
        ends = np.cumsum([tokens * entries for tokens, entries in self._counts])
        rows = np.split(np.eye(ends[-1]), ends[:-1])
        delta, *units = (r.reshape(*n, -1) for r, n in zip(rows, self._counts, strict=True))
        return [np.diag(self.units / self.units.max())[:, self.units > 0] @ delta, *units]

    @cached_property
    def _groups(self) -> Ints:
        """The multiplier of each entry of ``ξ``: 0 is ``λ``, and the tokens share the others."""
        (tokens, moved), _, (last, _) = self._counts
        first, second = 1 + np.arange(2 * _UNITS).reshape(2, -1)
        return np.concatenate(
            [np.zeros(tokens * moved, int), np.tile(first, tokens), np.tile(second, last)]
        )

    @cached_property
    def _path(self) -> "_FreePath | _BandedPath":
        kind = _FreePath if len(self.scored) <= SEGMENT else _BandedPath
        return kind(self)

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the arrays in a point: five per layer, the path's, and the multipliers."""
        (tokens, outputs), inputs = self.scored.shape, len(self.units)
        lags = 2 * (tokens - 1 if tokens <= SEGMENT else _LAGS) + 1
        shapes: list[tuple[int, ...]] = []
        for fan_in, fan_out in ((inputs, _WIDTH), (_WIDTH, outputs)):
            shapes += [(fan_out, _UNITS), (_UNITS, fan_in), (_UNITS,)]
            shapes += [(_HEADS, fan_out, fan_in), (_HEADS, lags)]
        return [*shapes, *self._path.shapes, (1 + 2 * _UNITS,)]

    @cached_property
    def _decays(self) -> Floats:
        """1 for each weight of the layers, and 0 for their position biases."""
        return _flatten([np.full(s, i % 5 != 4, float) for i, s in enumerate(self._shapes[:10])])

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *np.cumsum([np.prod(shape) for shape in self._shapes]).tolist()]

    def _split(self, point: Floats) -> list[Floats]:
        """Cut a flat point into arrays of the `_shapes`."""
        parts = zip(self._offsets, self._offsets[1:], self._shapes, strict=False)
        return [point[start:end].reshape(shape) for start, end, shape in parts]


def _descend(
    objective: Callable[[Floats], tuple[float, Floats]], point: Floats, steps: int, budget: Budget
) -> tuple[Floats, float]:
    """Take up to `steps` of L-BFGS, and return the last point and its value.

    It stops early at the deadline, and when the value has stalled.
    """
    values = []
    for reached in islice(lbfgs(objective, point), steps + 1):
        values.append(reached[1])
        stalled = len(values) > _PATIENCE and values[-_PATIENCE] - values[-1] < _LEAST_PROGRESS
        if stalled or budget.seconds_left <= 0:
            break
    return reached


class _FreePath:
    """A linear path with any matrix, block triangular if causal, in whitened coordinates."""

    def __init__(self, descent: CertifiedDescent):
        (tokens, inputs, count), outputs = descent.samples.x.shape, descent.scored.shape[1]
        seen = np.tri(tokens, k=0 if descent.causal else tokens)
        self._allowed = np.kron(seen, np.ones((outputs, inputs))) * descent.scored.reshape(-1, 1)
        x = descent.samples.x.reshape(-1, count).T * np.sqrt(descent.samples.weights)[:, None]
        self._whiten = whitening(x, np.tile(descent.units + 0.05, tokens), descent.scored.sum())
        self.shapes = [self._allowed.shape, (tokens, outputs)]

    def matrix(self, parameters: Floats) -> Floats:
        return np.asarray((parameters * self._allowed) @ self._whiten)

    def gradient(self, d_matrix: Floats) -> Floats:
        return np.asarray((d_matrix @ self._whiten.T) * self._allowed)

    def parameters(self, matrix: Floats) -> Floats:
        return np.asarray(np.linalg.solve(self._whiten.T, matrix.T).T)

    def offsets(self, c: Floats) -> Floats:
        return c

    def offset_gradient(self, d_c: Floats) -> Floats:
        return d_c


class _BandedPath:
    """A linear path that is one short filter along the sequence, which keeps the proof banded."""

    def __init__(self, descent: CertifiedDescent):
        (tokens, outputs), inputs = descent.scored.shape, len(descent.units)
        lags = np.subtract.outer(np.arange(tokens), np.arange(tokens))[:, None, :, None]
        index = ((lags + _LAGS) * outputs + np.arange(outputs)[:, None, None]) * inputs
        seen = (lags <= _LAGS) & (lags >= (0 if descent.causal else -_LAGS))
        seen = seen & descent.scored[:, :, None, None] & np.ones(inputs, bool)
        self._seen = seen.reshape(tokens * outputs, -1)
        self._index, self._scored = (index + np.arange(inputs))[seen], descent.scored
        self.shapes = [((2 * _LAGS + 1) * outputs * inputs,), (outputs,)]

    def matrix(self, parameters: Floats) -> Floats:
        matrix = np.zeros(self._seen.shape)
        matrix[self._seen] = parameters[self._index]
        return matrix

    def gradient(self, d_matrix: Floats) -> Floats:
        return np.asarray(np.bincount(self._index, d_matrix[self._seen], self.shapes[0][0]), float)

    def parameters(self, matrix: Floats) -> Floats:
        return self.gradient(matrix) / np.maximum(self.gradient(np.ones_like(matrix)), 1)

    def offsets(self, c: Floats) -> Floats:
        sums = (c.reshape(self._scored.shape) * self._scored).sum(axis=0)
        return np.asarray(sums / np.maximum(self._scored.sum(axis=0), 1))

    def offset_gradient(self, d_c: Floats) -> Floats:
        return np.asarray(d_c.sum(axis=0))


def _flatten(arrays: Sequence[Floats]) -> Floats:
    return np.concatenate([array.ravel() for array in arrays])
