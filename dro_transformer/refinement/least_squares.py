"""Proposals for the empirical risk: least-squares fits from many starts, and their neighbours.

The loss is a sum of squares in few weights, so Levenberg-Marquardt steps converge in tens of
iterations.

Rounding has no derivative. It is modelled as fixed uniform noise of one grid step, which makes a
fit spread its hidden tokens over the grid, where rounding hurts least. Inputs off the grid get such
noise too, so that a fit does not learn the roundings of these particular samples.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh, lapack

from dro_transformer._support import Bools, Floats
from dro_transformer.layers import Trace, backward, forward
from dro_transformer.measures import Law
from dro_transformer.refinement.space import WeightSpace

PROBES = 12  # most directions per sample in which the outputs are differentiated
_PRIOR_VARIANCE = 1.0  # of a weight, in its units


class Fit(NamedTuple):
    """Rows of shape (layers, size), their loss on a batch, and the damping of the next step."""

    rows: Floats
    loss: float = math.inf
    damping: float = 1e-2


class _Pass(NamedTuple):
    """A forward pass over a batch, with what its derivatives need."""

    traces: list[Trace]
    inside: list[Bools]  # for each layer, where clipping lets a change through
    residuals: Floats
    loss: float


@dataclass(frozen=True, eq=False)
class Batch:
    """A smooth stand-in for the risk, on arrays with the samples last. Make one with `draw`."""

    space: WeightSpace
    x: Floats
    y: Floats
    scale: Floats  # the root of each squared error's weight in the risk
    noise: Floats  # for the output of each layer but the last
    probes: Floats
    observations: float  # how many independent errors the batch holds

    @classmethod
    def draw(cls, space: WeightSpace, samples: Law, size: int, rng: np.random.Generator) -> "Batch":
        """Take about `size` samples. Few samples are repeated, each time with other noise."""
        setting = space.setting
        chosen, weights = np.flatnonzero(samples.weights), samples.weights
        if len(chosen) > size:
            drawn = rng.choice(len(weights), size, replace=False, p=weights)
            chosen, weights = drawn, np.maximum(weights, 1 / size)
        shares = weights[chosen] / weights[chosen].sum()
        copies = size // len(chosen)
        chosen = np.tile(chosen, copies)
        x, y = (
            np.ascontiguousarray(side[chosen].transpose(1, 2, 0)) for side in (samples.x, samples.y)
        )
        importance = np.outer(setting.loss.masses, setting.scored)[..., None] * np.tile(
            shares, copies
        )
        grid = setting.grid
        noise = rng.uniform(-0.5, 0.5, (space.layers, *x.shape)) * grid.step[:, None]
        off_grid = abs(x - grid.quantize(x.mT).mT) > 1e-6 * grid.step[:, None]
        x = x + off_grid * noise[0]
        x[:, setting.input_dim :] = grid.quantize(samples.x[0])[:, setting.input_dim :, None]

        # With more outputs than probes, each probe is a sum of several with random signs. That
        # leaves the curvature right on average, at a cost that does not grow with the outputs.
        token, coordinate = np.nonzero(importance[..., 0])
        outputs = len(token)
        probes = np.zeros((min(outputs, PROBES), *x.shape))
        signs = rng.choice([-1.0, 1.0], (outputs, len(chosen)))
        probes[np.arange(outputs) % PROBES, token, coordinate] = signs
        scale = np.sqrt(importance / copies)
        return cls(space, x, y, scale, noise[1:], probes, outputs / float(shares @ shares))

    @np.errstate(over="ignore", invalid="ignore")  # a step that overflows is refused
    def descend(self, fit: Fit, steps: int, check: Callable[[], None]) -> Fit:
        """Take up to `steps` Levenberg-Marquardt steps, and fewer once they gain little."""
        units = np.tile(self.space.units, len(fit.rows))
        rows, damping, now = fit.rows, fit.damping, self._run(fit.rows)
        for _ in range(steps):
            check()
            # A Gaussian prior on the weights, with the present loss as the variance of the noise.
            decay = now.loss / (self.observations * _PRIOR_VARIANCE)
            place = rows.ravel() / units
            gradient, curvature = self._derivatives(rows, now)
            gradient += decay * place
            before = now.loss + decay * place @ place
            for _ in range(8):
                system = curvature + (decay + damping * self.space.area) * np.eye(len(place))
                _, step, failed = lapack.dposv(system, gradient, overwrite_a=True)
                if not failed:
                    moved = place - step
                    trial = (moved * units).reshape(rows.shape)
                    then = self._run(trial)
                    if (after := then.loss + decay * moved @ moved) < before:
                        break
                damping *= 4
            else:
                return Fit(rows, now.loss)
            rows, now, damping = trial, then, max(damping / 3, 1e-9)
            if before - after < 1e-4 * before:
                break
        return Fit(rows, now.loss, damping)

    def curvature(self, rows: Floats) -> Floats:
        """Return the Gauss-Newton matrix of the loss in the weights, measured in `units`."""
        return self._derivatives(rows, self._run(rows))[1]

    def solve_last_layer(self, rows: Floats) -> Floats:
        """Return the last row with the ``W`` and ``V`` of least squares, given the rounded flow."""
        space, tokens = self.space, self.x.transpose(2, 0, 1)
        for row in rows[:-1]:
            tokens = space.setting.layer(tokens, space.weights(row))
        trace = forward(space.setting.layer, space.split(rows[-1]), tokens.transpose(1, 2, 0))
        targets, _ = self._targets(trace.output)
        targets = targets - space.setting.residual * trace.tokens
        scale = self.scale.max(axis=1, keepdims=True)
        features, wanted = (
            (side * scale).swapaxes(0, 1).reshape(side.shape[1], -1).T
            for side in (np.concatenate([trace.units, *trace.mean], axis=1), targets)
        )
        solution = np.linalg.lstsq(features, wanted, rcond=1e-3)[0].T
        last: Floats = rows[-1].copy()
        W, *_, V = space.split(last)
        W[:] = solution[:, : space.hidden]
        V[:] = np.reshape(np.hsplit(solution[:, space.hidden :], space.heads), V.shape)
        return last

    def _targets(self, outputs: Floats) -> tuple[Floats, float]:
        """Return the targets in the order that matches them to the outputs, and its cost."""
        setting = self.space.setting
        if setting.matched:
            return self.y, 0.0
        order, travel = setting.loss.matching(outputs.transpose(2, 0, 1), self.y.transpose(2, 0, 1))
        cost = float(np.sum(travel.T * self.scale.max(axis=1) ** 2))
        return np.take_along_axis(self.y, order.T[:, None], axis=0), cost

    def _run(self, rows: Floats) -> _Pass:
        """Run the layers on the batch, with noise in place of rounding, and take the residuals."""
        layer, grid = self.space.setting.layer, self.space.setting.grid
        low, high = grid.low[:, None], grid.high[:, None]
        traces, inside = [forward(layer, self.space.split(rows[0]), self.x)], []
        for row, noise in zip(rows[1:], self.noise, strict=False):
            moved = traces[-1].output + noise
            tokens = np.minimum(np.maximum(moved, low), high)
            inside.append(tokens == moved)
            traces.append(forward(layer, self.space.split(row), tokens))
        # An output past the box is left unclipped, so that it is drawn back, unless its target
        # lies on that very edge.
        outputs = traces[-1].output
        targets, travel = self._targets(outputs)
        edge = grid.step[:, None] * 1e-6
        met = (outputs > high) & (targets > high - edge) | (outputs < low) & (targets < low + edge)
        inside.append(~met)
        residuals = (outputs - targets) * (self.scale * inside[-1])
        return _Pass(traces, inside, residuals, float(np.vdot(residuals, residuals)) + travel)

    def _derivatives(self, rows: Floats, now: _Pass) -> tuple[Floats, Floats]:
        """Return half the gradient of the loss and its Gauss-Newton matrix, in `units`."""
        if 1e-6 < self.space.area < 1e6:  # they only steer the steps, and float32 is twice as fast
            with np.errstate(over="ignore", invalid="ignore"):
                gradient, curvature = self._derivatives_in(np.float32, rows, now)
            if np.isfinite(curvature).all():
                return gradient, curvature
        return self._derivatives_in(np.float64, rows, now)

    def _derivatives_in(self, dtype: Any, rows: Floats, now: _Pass) -> tuple[Floats, Floats]:
        """Compute `_derivatives` in one precision, by a backward pass for each probe."""
        seeds = (np.concatenate([now.residuals[None], self.probes]) * self.scale).astype(dtype)
        parts, layer = [], self.space.setting.layer
        for depth in reversed(range(len(rows))):
            seeds *= now.inside[depth]
            weights = self.space.split(rows[depth].astype(dtype))
            trace = Trace(*(array.astype(dtype) for array in now.traces[depth]))
            part, seeds = backward(layer, weights, trace, seeds, to_tokens=depth > 0)
            parts.append(part * self.space.units.astype(dtype)[:, None, None])
        jacobian = np.concatenate(parts[::-1])
        probed = jacobian[:, 1:].reshape(len(jacobian), -1)
        return jacobian[:, 0].sum(axis=1, dtype=float), (probed @ probed.T).astype(float)


_STARTS = 6  # of one round of successive halving
_STAGES = ((8, 3), (12, 1), (30, 1))  # steps for each run, and how many runs then go on
_POLISH_STEPS = 8
_NEAR_BEST = 1.1
_HALVING_TOKENS, _POLISH_TOKENS, _MOST_TOKENS = 256, 1024, 4096


class Proposer:
    """Proposes rows of a `WeightSpace`. `check` is called often, and may raise to end the work."""

    def __init__(
        self,
        space: WeightSpace,
        samples: Law,
        rng: np.random.Generator,
        check: Callable[[], None],
    ):
        self._space, self._samples, self._rng, self._check = space, samples, rng, check
        self._large = self._batch(samples, self._polish_tokens(samples))
        self._best: dict[int, Fit] = {}  # by the number of fitted layers

    def fit_from_starts(self, depth: int) -> list[Floats]:
        """Fit the last `depth` layers by successive halving, and return variants of the best fit.

        The layers before them are the identity, which adds no rounding error.
        """
        batch = self._batch(self._samples, _HALVING_TOKENS)
        fits = [Fit(self._start(depth, turn)) for turn in range(_STARTS)]
        for steps, kept in _STAGES:
            fits = sorted(
                (batch.descend(f, steps, self._check) for f in fits), key=lambda f: f.loss
            )[:kept]
        fit = self._large.descend(fits[0], _POLISH_STEPS, self._check)
        if depth not in self._best or fit.loss < self._best[depth].loss:
            fit = self._best[depth] = self._large.descend(fit, 3 * _POLISH_STEPS, self._check)
        # A clearly worse fit could win only by lucky roundings, which new data would not repeat.
        near_best = fit.loss <= _NEAR_BEST * min(best.loss for best in self._best.values())
        return self._variants(self._large, fit.rows) if near_best else []

    def refitted(self, rows: Floats, samples: Law) -> list[Floats]:
        """Fit a model further on other samples, and return the fit and points on the way to it."""
        batch = self._batch(samples, self._polish_tokens(samples))
        own = self._unpadded(rows)
        fitted = batch.descend(Fit(own), _POLISH_STEPS, self._check).rows
        between = [self._padded(own + share * (fitted - own)) for share in (0.5, 0.25, 0.1)]
        return self._variants(batch, fitted) + between

    def fitted(self, rows: Floats | None, steps: int) -> Floats:
        """Return a model after further steps of fitting, or one fitted layer if there is none."""
        start = self._start(1, 0) if rows is None else self._unpadded(rows)
        return self._padded(self._large.descend(Fit(start), steps, self._check).rows)

    def neighbours_of(self, rows: Floats, policies: int) -> dict[int, Floats]:
        """Return random neighbours of one or two layers, enough to make about so many policies.

        Steps are shaped by the curvature, so that each moves the outputs by a chosen small amount.
        """
        space, rng, size = self._space, self._rng, self._space.size
        own = self._unpadded(rows)
        curvature = self._batch(self._samples, _HALVING_TOKENS).curvature(own)
        layers = rng.permutation(len(own))[:2]
        count = round(policies ** (1 / len(layers)))
        step = float(np.linalg.norm(space.setting.grid.step[space.setting.scored]))
        neighbours = {}
        for layer in layers.tolist():
            block = slice(layer * size, (layer + 1) * size)
            values, axes = eigh(curvature[block, block])
            lengths = step * np.exp(rng.uniform(math.log(0.003), math.log(0.5), (count, 1)))
            spread = lengths / np.sqrt(size * (abs(values) + 1e-3 * space.area))
            moves = (rng.standard_normal((count, size)) * spread) @ axes.T
            neighbours[len(rows) - len(own) + layer] = own[layer] + moves * space.units
        return neighbours

    def _start(self, depth: int, turn: int) -> Floats:
        """Return a fresh start or, at every other turn, the best fit with a part drawn again."""
        space, rng = self._space, self._rng
        fresh = space.draw(rng, depth)
        if turn % 2 and depth in self._best:
            redrawn, layer = np.zeros(fresh.shape), rng.integers(depth)
            W, A, b, Q, V = space.split(redrawn[layer])
            units = rng.choice(space.hidden, rng.integers(1, 3), replace=False)
            W[:, units] = A[units] = b[units] = 1
            Q[:], V[:] = rng.random(2) < (0.4, 0.2)
            return np.where(redrawn, fresh, self._best[depth].rows)
        if depth > 2 or turn == 2:  # a deep stack of random layers would lose its input
            fresh[:-1] = 0.5 * (fresh[:-1] + space.near_identity)
        return fresh

    def _variants(self, batch: Batch, rows: Floats) -> list[Floats]:
        """Return a fit as it is, and with its last layer solved on the rounded flow."""
        solved = np.concatenate([rows[:-1], batch.solve_last_layer(rows)[None]])
        return [self._padded(rows), self._padded(solved)]

    def _padded(self, rows: Floats) -> Floats:
        """Put identity layers before the rows, up to the model's depth."""
        return np.vstack([*[self._space.identity] * (self._space.layers - len(rows)), rows])

    def _unpadded(self, rows: Floats) -> Floats:
        """Drop the leading identity layers, keeping at least one row."""
        while len(rows) > 1 and np.array_equal(rows[0], self._space.identity):
            rows = rows[1:]
        return rows

    def _polish_tokens(self, samples: Law) -> int:
        """Return how many tokens the batch for the last steps of a fit should hold."""
        return min(max(_POLISH_TOKENS, len(samples.x) * self._space.setting.tokens), _MOST_TOKENS)

    def _batch(self, samples: Law, tokens: int) -> Batch:
        """Draw a batch of about so many tokens, with enough samples to determine every weight."""
        space, setting = self._space, self._space.setting
        probes = min(int(setting.loss.scored_tokens.sum() * setting.scored.sum()), PROBES)
        least = max(4 * space.layers * space.size // probes, 16) * math.sqrt(
            tokens / _HALVING_TOKENS
        )
        size = max(tokens / setting.tokens, min(least, len(samples.x)))  # copies would pin no more
        return Batch.draw(space, samples, int(size), self._rng)
