"""Actions proposed from data: whole fitted models, and layers near those of a given model."""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import eigh

from dro_transformer._support import Floats
from dro_transformer.measures import Law
from dro_transformer.refinement.least_squares import PROBES, Batch, Fit
from dro_transformer.refinement.space import WeightSpace

_STARTS = 6  # of one race
_STAGES = ((8, 3), (12, 1), (30, 1))  # steps for each run, and how many runs then go on
_POLISH_STEPS = 8
_CONTENDER = 1.1
_RACE_TOKENS, _POLISH_TOKENS, _MOST_TOKENS = 256, 1024, 4096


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

    def race(self, depth: int) -> list[Floats]:
        """Fit the last `depth` layers from several starts, and return variants of the winner.

        The layers before them are the identity, which adds no rounding error.
        """
        batch = self._batch(self._samples, _RACE_TOKENS)
        fits = [Fit(self._start(depth, turn)) for turn in range(_STARTS)]
        for steps, kept in _STAGES:
            fits = sorted((self._descend(batch, f, steps) for f in fits), key=lambda f: f.loss)[
                :kept
            ]
        fit = self._descend(self._large, fits[0], _POLISH_STEPS)
        if depth not in self._best or fit.loss < self._best[depth].loss:
            fit = self._best[depth] = self._descend(self._large, fit, 3 * _POLISH_STEPS)
        # A clearly worse fit could win only by lucky roundings, which new data would not repeat.
        contends = fit.loss <= _CONTENDER * min(best.loss for best in self._best.values())
        return self._variants(self._large, fit.rows) if contends else []

    def continued(self, rows: Floats, samples: Law) -> list[Floats]:
        """Return points on the way from a model to its fit on other samples."""
        batch = self._batch(samples, self._polish_tokens(samples))
        own = self._fitted(rows)
        fitted = self._descend(batch, Fit(own), _POLISH_STEPS).rows
        between = [self._padded(own + share * (fitted - own)) for share in (0.5, 0.25, 0.1)]
        return self._variants(batch, fitted) + between

    def fitted(self, rows: Floats | None, steps: int) -> Floats:
        """Return a model after further steps of fitting, or one fitted layer if there is none."""
        start = self._start(1, 0) if rows is None else self._fitted(rows)
        return self._padded(self._descend(self._large, Fit(start), steps).rows)

    def nearby(self, rows: Floats, policies: int) -> dict[int, Floats]:
        """Return random neighbours of one or two layers, enough to make about so many policies.

        Steps are shaped by the curvature, so that each moves the outputs by a chosen small amount.
        """
        space, rng, size = self._space, self._rng, self._space.size
        own = self._fitted(rows)
        curvature = self._batch(self._samples, _RACE_TOKENS).curvature(own)
        layers = rng.permutation(len(own))[:2]
        count = round(policies ** (1 / len(layers)))
        step = float(np.linalg.norm(space.setting.grid.step[space.setting.scored]))
        neighbours = {}
        for layer in layers.tolist():
            block = slice(layer * size, (layer + 1) * size)
            values, axes = eigh(curvature[block, block])
            reach = step * np.exp(rng.uniform(math.log(0.003), math.log(0.5), (count, 1)))
            spread = reach / np.sqrt(size * (abs(values) + 1e-3 * space.area))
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

    def _descend(self, batch: Batch, fit: Fit, steps: int) -> Fit:
        return batch.descend(fit, steps, self._check)

    def _variants(self, batch: Batch, rows: Floats) -> list[Floats]:
        solved = np.concatenate([rows[:-1], batch.solve_last_layer(rows)[None]])
        return [self._padded(rows), self._padded(solved)]

    def _padded(self, rows: Floats) -> Floats:
        return np.vstack([*[self._space.identity] * (self._space.layers - len(rows)), rows])

    def _fitted(self, rows: Floats) -> Floats:
        """Invert `_padded`."""
        while len(rows) > 1 and np.array_equal(rows[0], self._space.identity):
            rows = rows[1:]
        return rows

    def _polish_tokens(self, samples: Law) -> int:
        return min(max(_POLISH_TOKENS, len(samples.x) * self._space.setting.tokens), _MOST_TOKENS)

    def _batch(self, samples: Law, tokens: int) -> Batch:
        """Draw about so many tokens, but enough samples to pin down every weight."""
        space, setting = self._space, self._space.setting
        probes = min(int(setting.loss.scored_tokens.sum() * setting.scored.sum()), PROBES)
        least = max(4 * space.layers * space.size // probes, 16) * math.sqrt(tokens / _RACE_TOKENS)
        size = max(tokens / setting.tokens, min(least, len(samples.x)))  # copies would pin no more
        return Batch.draw(space, samples, int(size), self._rng)
