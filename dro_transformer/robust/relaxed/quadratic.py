"""The quadratic bound: the S-procedure of LipSDP inside the dual of the 2-Wasserstein worst case.

Stack the move ``δ`` of the input and the moves ``Δ`` of all activations as ``ξ = (δ, Δ)``. The
activations' arguments move by ``a = A ξ`` and the residual by ``C ξ``, for every sample. An
activation with slopes in [0, 1] has ``Δ (a - Δ) ≥ 0``. A ReLU or a clip has more: with its slope
``s`` at the sample, ``Δ (a - Δ) ≥ θ (Δ - s a)`` for each ``θ`` up to the distance to its kinks.
So for ``λ > 0`` and a diagonal ``T ≥ 0``, with ``E ξ = Δ``,

    M = diag(λ I, 2 T) - CᵀC - Eᵀ T A - Aᵀ T E           g = Cᵀ r - (E - s A)ᵀ T θ
    |r + C ξ|² - λ |δ|²  ≤  |r|² + gᵀ M⁻¹ g              if M is positive definite

and the worst case is at most ``λ ρ²`` plus the mean of the right side. All samples share one
factorization of ``M``, which is banded if the model sees only nearby tokens.

Arrays here have one column for each sample.
"""

from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from dro_transformer._support import Budget, Floats, Ints, lbfgs

_STEPS = 30  # of L-BFGS on the multipliers, in each stage
_FLOPS = 6e10  # for those steps together, which only long sequences reach
_INNER_STEPS, _LAST_STEPS = 4, 30  # on θ: for each trial of the multipliers, and for the proof
_TUNING_NUMBERS = 2**16  # samples times variables, on which the multipliers are tuned
_BATCH_NUMBERS = 2**18
_BARRIERS = (0.1, 0.03, 0.005)  # one for each stage. A faint one from the start stalls L-BFGS.
_PROBES = 8


class Quadratic(NamedTuple):
    """The sparse maps ``A`` and ``C``, and for each entry of ``ξ`` its token and its kind.

    The entries of ``δ`` come first and have kind 0. An activation has one kind on all tokens.
    """

    A: Any
    C: Any
    tokens: Ints
    kinds: Ints

    @property
    def inputs(self) -> int:
        """The length of ``δ``."""
        return int(self.A.shape[1] - self.A.shape[0])


class Centres(NamedTuple):
    """The samples' residuals, and for each activation its slope and the range of its ``θ``."""

    residuals: Floats
    slopes: Floats
    least: Floats
    most: Floats

    def take(self, columns: Ints | slice) -> "Centres":
        return Centres(*(np.ascontiguousarray(part[:, columns]) for part in self))


class Duals(NamedTuple):
    """Each sample's bound ``|r|² + gᵀ M⁻¹ g``, with its ``θ`` and the maximizer ``ξ = M⁻¹ g``."""

    values: Floats
    theta: Floats
    moves: Floats


def diagonally_dominant(A: Any, C: Any, kinds: Ints) -> Floats:
    """Return a multiplier for each kind at which ``M`` is positive definite; ``λ`` is the first.

    Since ``2 Δ (Δ - a) ≥ Δ² - a²``, it is enough that ``diag(λ I, T) - CᵀC - AᵀT A`` is diagonally
    dominant. A unit's multiplier depends only on those of later units, so the iteration ends.
    """
    A, C, ones = abs(A), abs(C), np.ones(len(kinds))
    multipliers, through_units, direct = np.zeros(kinds.max() + 1), A @ ones, C.T @ (C @ ones)
    while True:
        needed = direct + A.T @ (multipliers[kinds[len(kinds) - A.shape[0] :]] * through_units)
        raised = np.full_like(multipliers, 1e-12)
        np.maximum.at(raised, kinds, 1.1 * needed)
        if np.array_equal(raised, multipliers) or not np.isfinite(raised).all():
            return raised
        multipliers = raised


@dataclass(frozen=True, eq=False)
class Factor:
    """The block bidiagonal Cholesky factor of ``M``, with the variables in the order of tokens."""

    multipliers: Floats  # λ for each entry of δ, then the diagonal of T
    order: Ints
    diagonal: list[Floats]
    below: list[Floats]

    def solve(self, right: Floats) -> Floats:
        """Return ``M⁻¹ right``."""
        parts = np.split(right[self.order], np.cumsum([len(own) for own in self.diagonal[:-1]]))
        for k, block in enumerate(self.diagonal):
            known = parts[k] - self.below[k - 1] @ parts[k - 1] if k else parts[k]
            parts[k] = solve_triangular(block, known, lower=True, check_finite=False)
        for k, block in reversed(list(enumerate(self.diagonal))):
            known = parts[k] - self.below[k].T @ parts[k + 1] if k < len(self.below) else parts[k]
            parts[k] = solve_triangular(block, known, lower=True, trans="T", check_finite=False)
        solution = np.empty_like(right)
        solution[self.order] = np.concatenate(parts)
        return solution


class QuadraticBound:
    """The bound for one model: its factorizations, and the searches for ``(λ, T)`` and ``θ``."""

    def __init__(self, maps: Quadratic):
        from scipy import sparse

        self.maps, self._At, self._Ct = maps, maps.A.T.tocsr(), maps.C.T.tocsr()
        size = len(maps.kinds)
        self._order = order = np.argsort(maps.tokens, kind="stable")
        square = sparse.vstack([sparse.csr_array((maps.inputs, size)), maps.A], format="csr")
        gram, square = ((part[order][:, order]) for part in (self._Ct @ maps.C, square))
        rows, columns = (abs(gram) + abs(square)).nonzero()
        count = size // max(int(abs(rows - columns).max(initial=0)), 64)
        ends = np.linspace(0, size, count + 1 if count > 2 else 2).astype(int)
        self._blocks = blocks = [slice(*pair) for pair in pairwise(ends)]
        # For each block on the diagonal and below it: CᵀC, A and Aᵀ there.
        self._parts = {
            (i, j): [
                part[blocks[i], blocks[j]].toarray() for part in (gram, square, square.T.tocsr())
            ]
            for i in range(len(blocks))
            for j in range(max(i - 1, 0), i + 1)
        }
        self._width = int(np.diff(ends).max())

    def factor(self, multipliers: Floats) -> Factor | None:
        """Factor ``M`` less a margin for round-off, or return None if that is not definite.

        The computed factor is exact for a matrix within the margin, so success proves ``M ≻ 0``,
        and its solutions overstate ``gᵀ M⁻¹ g``.
        """
        margin = 32 * self._width**2 * np.finfo(float).eps + 1e-12
        scale = multipliers * np.where(self.maps.kinds, 2, 1) * (1 - margin)
        T, scale = multipliers[self._order], scale[self._order]

        def block(i: int, j: int) -> Floats:
            gram, A, At = self._parts[i, j]
            return np.asarray(-gram - T[self._blocks[i], None] * A - At * T[self._blocks[j]])

        diagonal: list[Floats] = []
        below: list[Floats] = []
        for k, own in enumerate(self._blocks):
            schur = block(k, k) + np.diag(scale[own])
            if k:
                left = solve_triangular(
                    diagonal[-1], block(k, k - 1).T, lower=True, check_finite=False
                )
                below.append(left.T)
                schur -= left.T @ left
            factor, failed = lapack.dpotrf(schur, lower=True)
            if failed or not np.isfinite(factor.diagonal()).all():
                return None
            diagonal.append(factor)
        return Factor(multipliers, self._order, diagonal, below)

    def duals(self, factor: Factor, centres: Centres, budget: Budget) -> Duals:
        """Bound every sample, in batches. After the deadline ``θ`` stays 0, which is looser."""
        size, parts = max(_BATCH_NUMBERS // len(factor.order), 16), []
        for start in range(0, centres.residuals.shape[1], size):
            own = centres.take(slice(start, start + size))
            steps = _LAST_STEPS if budget.seconds_left > 0 else 0
            theta = self.descend(factor, own, np.zeros_like(own.slopes), steps).theta
            parts.append(self.descend(factor, own, theta.clip(own.least, own.most), 0))
        return Duals(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))

    def tune(
        self,
        centres: Centres,
        weights: Floats,
        transport: float,
        budget: Budget,
        start: Floats | None = None,
    ) -> Factor | None:
        """Return the factor at multipliers that make the bound small for the budget ``ρ²``.

        Many samples are thinned out, and then the tokens share each activation's multiplier.
        Return None if the model is so steep that no multipliers can be found in floating point.
        """
        maps, size, count = self.maps, len(self._order), len(weights)
        if count > (most := max(_TUNING_NUMBERS // size, 24)):
            chosen = np.searchsorted(np.cumsum(weights), (np.arange(most) + 0.5) / most)
            centres, weights = centres.take(chosen.clip(max=count - 1)), np.full(most, 1 / most)
        multipliers = start
        if multipliers is None:
            multipliers = diagonally_dominant(maps.A, maps.C, maps.kinds)[maps.kinds]
        if not np.isfinite(multipliers).all() or self.factor(multipliers) is None:
            return None
        flops = size * self._width * (2 * self._width + 8 * (_INNER_STEPS + 2) * len(weights))
        steps = int(np.clip(_FLOPS / flops, 5, _STEPS))
        free = np.maximum(np.arange(size) - maps.inputs + 1, 0)
        last_groups = free if len(weights) >= min(count, 128) else maps.kinds
        best = _Trial(np.inf, multipliers, np.zeros_like(centres.slopes))
        for stage, barrier in enumerate(_BARRIERS):
            # The first stage keeps θ = 0, which is quick, and brings the multipliers to scale.
            inner_steps = _INNER_STEPS if stage else 0
            groups = last_groups if stage > 1 else maps.kinds
            objective = _Objective(
                self, centres, weights, transport, groups, inner_steps, barrier, best
            )
            for _ in islice(lbfgs(objective, np.zeros(groups.max() + 1)), steps):
                if budget.seconds_left <= 0:
                    break
            best = objective.best
        return self.factor(best.multipliers)

    def amplification(self, factor: Factor) -> float:
        """Return the least ``γ`` with which every sample's bound is at most ``γ |r|²``."""
        gain = self.maps.C @ factor.solve(self._Ct.toarray())
        return 1 + float(np.linalg.eigvalsh(gain)[-1])

    def descend(self, factor: Factor, centres: Centres, theta: Floats, steps: int) -> Duals:
        """Lower each sample's bound over ``θ``, by projected gradients with exact line searches."""
        inputs, A, slopes = self.maps.inputs, self.maps.A, centres.slopes
        T = factor.multipliers[inputs:, None]

        def linear_term(scaled: Floats) -> Floats:
            term = self._At @ (slopes * scaled)
            term[inputs:] -= scaled
            return np.asarray(term)

        g = self._Ct @ centres.residuals + linear_term(T * theta)
        moves, length = factor.solve(g), np.ones(theta.shape[1])
        for _ in range(steps):
            off_slope = moves[inputs:] - slopes * (A @ moves)
            step = (theta + length * off_slope).clip(centres.least, centres.most) - theta
            change = linear_term(scaled := T * step)
            response = factor.solve(change)
            curvature = np.maximum(_dots(change, response), 1e-300)
            share = (-_dots(change, moves)).clip(0, curvature) / curvature
            theta, g, moves = theta + share * step, g + share * change, moves + share * response
            length = (_dots(scaled, step) / curvature).clip(1e-3, 1e3)  # Barzilai and Borwein's
        return Duals(_dots(centres.residuals, centres.residuals) + _dots(g, moves), theta, moves)


class _Trial(NamedTuple):
    """Multipliers, the ``θ`` found for them, and the value of `_Objective` there."""

    value: float
    multipliers: Floats
    theta: Floats


@dataclass(eq=False)
class _Objective:
    """The bound's logarithm, as a function of the logarithm of a factor on each of the `groups`.

    Each call goes on from the ``θ`` of the `best` trial so far. A barrier, ``pᵀ M⁻¹ p`` for
    a few random ``p``, keeps L-BFGS from stalling at the singular ``M`` near the best multipliers.
    """

    bound: QuadraticBound
    centres: Centres
    weights: Floats
    transport: float
    groups: Ints
    inner_steps: int
    barrier: float
    best: _Trial

    def __post_init__(self) -> None:
        self._start = self.best.multipliers
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(self.groups), _PROBES))
        self._probes = signs * np.sqrt(self.barrier / signs.size)

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        multipliers = self._start * np.exp(point[self.groups])
        if (factor := self.bound.factor(multipliers)) is None:
            return np.inf, point
        maps, centres, weights = self.bound.maps, self.centres, self.weights
        inputs = maps.inputs
        values, theta, moves = self.bound.descend(
            factor, centres, self.best.theta, self.inner_steps
        )
        bound = multipliers[0] * self.transport + weights @ values
        probes = self._probes * np.sqrt(multipliers)[:, None]
        probed = factor.solve(probes)
        value = float(np.log(bound) + np.vdot(probes, probed))
        if value < self.best.value:
            self.best = _Trial(value, multipliers, theta)

        def slack(moves: Floats) -> Floats:
            """The derivative of ``-ξᵀ M ξ`` in each multiplier."""
            units = moves[inputs:]
            return np.vstack([-(moves[:inputs] ** 2), 2 * units * (maps.A @ moves - units)])

        gradient = slack(moves) @ weights
        off_slope = moves[inputs:] - centres.slopes * (maps.A @ moves)
        gradient[inputs:] -= 2 * (theta * off_slope) @ weights
        gradient[0] += self.transport
        gradient = multipliers * (gradient / bound + slack(probed).sum(axis=1))
        gradient += (probes * probed).sum(axis=1)
        return value, np.asarray(np.bincount(self.groups, gradient), float)


def _dots(left: Floats, right: Floats) -> Floats:
    """Return the inner product of each pair of columns."""
    return np.asarray(np.einsum("ik,ik->k", left, right))
