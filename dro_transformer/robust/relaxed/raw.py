"""The worst case around raw data, bracketed by the quadratic bound and a gradient attack.

The bound covers models whose heads mix tokens by a fixed matrix, and is exact for linear ones. The
attack covers any model. Both are about the function that `predict` computes, on the user's numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import (
    Bools,
    Budget,
    Floats,
    InputError,
    LimitError,
    at_most,
    one_blas_thread,
)
from dro_transformer.data import Dataset
from dro_transformer.layers import clip_to, image, linearize
from dro_transformer.model import Transformer, network_of, scored_entries
from dro_transformer.robust.affine import affine_worst_case
from dro_transformer.robust.ball import (
    WassersteinBall,
    input_units,
    is_quadratic,
    require_finite_moves,
)
from dro_transformer.robust.relaxed.increments import Increments, obstacle
from dro_transformer.robust.relaxed.quadratic import Centres, QuadraticBound

MAX_NUMBERS = 2**26  # samples times variables, which the proof keeps
_BATCH_NUMBERS = 2**22  # of those, at a time, where only the samples' values are kept
_ATTACK_STEPS = 24
_ATTACK_PATIENCE, _ATTACK_PROGRESS = 4, 1e-3  # steps, and the share of the risk that they must add
_FAR = 1e30  # a distance in the box from which on the bound is not computed
_ROUND_OFF = 1e-10  # relative, for the forward pass and the sums


@dataclass(frozen=True, eq=False, kw_only=True)
class Multipliers:
    """A proof of an upper bound on a worst case, which one factorization checks.

    With ``E`` the last rows of the identity, one for each unit, and for each sample::

        M = diag(lam I, 2 T) - CᵀC - Eᵀ T A - Aᵀ T E          must be positive definite
        g = Cᵀ r - (E - s A)ᵀ T θ
        upper = (sqrt(lam * transport + mean(|r|² + gᵀ M⁻¹ g)) + rounding)²

    Attributes
    ----------
    A, C : sparse arrays, shapes (units, variables) and (scored entries, variables)
        They take the moves of the inputs and of the activations to the moves of the activations'
        arguments and of the outputs.
    lam : float
        ``λ``, the multiplier of the transport budget.
    T : ndarray, shape (units,)
        The multiplier of each activation on each token.
    transport : float
        The ball's bound on the mean of ``|δ|²``.
    residuals, slopes, theta : ndarray, shapes (samples, scored entries) and (samples, units)
        ``r``, ``s`` and ``θ``.
    rounding : float
        The most that the grid and round-off can add to the root of a loss.
    """

    A: Any = field(repr=False)
    C: Any = field(repr=False)
    lam: float
    T: Floats = field(repr=False)
    transport: float
    residuals: Floats = field(repr=False)
    slopes: Floats = field(repr=False)
    theta: Floats = field(repr=False)
    rounding: float


class Proof(NamedTuple):
    """An upper bound, its multipliers, and the moves ``δ`` at which the relaxation attains it."""

    upper: float
    multipliers: Multipliers | None
    moves: Floats | None


class Bracket(NamedTuple):
    """The risk after the harmful `moves`, and a proved bound with its multipliers."""

    lower: float
    upper: float
    multipliers: Multipliers | None
    moves: Floats


class RawAdversary:
    """Bounds one model's worst case in a ``"continuous"`` ball, for all targets or for one.

    A move ``δ`` has the shape of the inputs. It changes them by ``δ * unit`` in the user's units,
    and the ball is ``Σ_k w_k |δ_k|² ≤ transport``.
    """

    def __init__(
        self,
        model: Transformer,
        data: Dataset,
        ball: WassersteinBall,
        budget: Budget,
        quantized: bool = True,
    ):
        network = network_of(model, quantized)
        self.network, self.data, self.ball, self.budget = network, data, ball, budget
        setting = self.setting = network.setting
        setting.loss.require_quadratic("The quadratic bound")
        if not setting.keeps_positions:
            raise InputError(
                "A shift needs tokens of equal mass that are matched by position. Leave out the "
                "model's position_weight and resolution, or give a ball with a radius."
            )
        steps = input_units(ball, model) / setting.inputs.scale
        self._box_unit = 1.0 if ball.shift is None else float(steps.max())
        self.box_radius = ball.radius * self._box_unit  # of the least ball in the box that holds it
        self._steps = steps / (steps.max() or 1.0)
        self.unit = self._steps * setting.inputs.scale
        self.transport = setting.tokens * min(self._root_mean_square(), _FAR) ** 2
        self._scored = scored_entries(setting)
        self.covered = obstacle(network) is None
        self._tuned: Floats | None = None

    def _root_mean_square(self) -> float:
        """Bound the root mean square of the distances in the box that the ball's laws move."""
        setting, ball = self.setting, self.ball
        if ball.order == 2 or not ball.radius:
            return self.box_radius
        # At order 1 all moves end in the box, so none is longer than this.
        law, grid = setting.to_box(self.data, quiet=True, clip=False), setting.grid
        inputs, targets = (
            float(np.linalg.norm(np.maximum(side - grid.low, grid.high - side), axis=-1).max())
            for side in (law.x, law.y)
        )
        if ball.label_weight < math.inf:
            if setting.linear is not None:
                return math.inf
            inputs += ball.label_weight * targets
        return math.sqrt(min(ball.radius, inputs) * inputs)

    @cached_property
    def increments(self) -> Increments:
        label_step = 1 / (self.ball.label_weight * math.sqrt(self.setting.tokens))
        return Increments(self.network, self._steps, label_step)

    @cached_property
    def _centres(self) -> Centres:
        if (numbers := len(self.data) * len(self.increments.maps.kinds)) > MAX_NUMBERS:
            raise LimitError(
                f"The samples times the model's inputs and units on all tokens are {numbers:,}, "
                f"above the limit of {MAX_NUMBERS:,} for the quadratic bound. Give fewer samples."
            )
        return self.increments.centres(self.data.x, self.data.y)

    def _entries(self, target: int | None) -> Bools:
        """Mark the scored entries, of one target if it is given, with shape (tokens, targets)."""
        own = True if target is None else np.arange(self.setting.target_dim) == target
        return np.asarray(self._scored & own)

    def rounding(self, target: int | None = None) -> float:
        """The most that the grid, and round-off in sums of large readings, add to a loss's root."""
        setting, sizes = self.setting, abs(self.data.y).max(axis=0)
        if setting.linear is not None:
            (B, c), x = setting.linear, abs(self.data.x).max(axis=0).ravel()
            sizes = sizes + ((np.count_nonzero(B, axis=1) + 2) * (abs(B) @ x + abs(c))).reshape(
                sizes.shape
            )
        round_off = 4 * np.finfo(float).eps * sizes.max(axis=0) / setting.targets.scale
        errors = self.increments.rounding + round_off
        return float(np.linalg.norm(errors[self._entries(target).any(axis=0)]))

    def prove(self, target: int | None = None) -> Proof:
        """Return the quadratic bound, in the units of the box. It is infinite if not `covered`."""
        weights = self.data.weights
        if not self.transport:
            return Proof(float(weights @ self.losses(self.data.x, target)), None, None)
        if not self.covered or (
            self.transport >= _FAR**2 and self.increments.maps.C.count_nonzero()
        ):
            return Proof(math.inf, None, None)
        rows = np.flatnonzero(self._entries(target)[self._scored])
        maps = self.increments.maps._replace(C=self.increments.maps.C[rows])
        centres = self._centres._replace(residuals=self._centres.residuals[rows])
        if maps.A.shape[0]:
            bound, start = QuadraticBound(maps), None if target is None else self._tuned
            if (factor := bound.tune(centres, weights, self.transport, self.budget, start)) is None:
                return Proof(math.inf, None, None)
            if target is None:
                self._tuned = factor.multipliers  # they hold for any one target too
            values, theta, moves = bound.duals(factor, centres, self.budget)
            lam, T, moves = factor.multipliers[0], factor.multipliers[maps.inputs :], moves.T
            value = (lam * self.transport + weights @ values) * (1 + _ROUND_OFF)
        else:
            root = math.sqrt(self.transport)
            value, lam, moves = affine_worst_case(
                root * maps.C.toarray(), centres.residuals.T, weights
            )
            lam, T, theta, moves = lam / self.transport, np.empty(0), centres.slopes, root * moves
        multipliers = Multipliers(
            A=maps.A,
            C=maps.C,
            lam=float(lam),
            T=T,
            transport=self.transport,
            residuals=centres.residuals.T,
            slopes=centres.slopes.T,
            theta=theta.T,
            rounding=self.rounding(target),
        )
        delta, moved = np.zeros_like(self.data.x), self.increments.moved
        delta[:, moved] = moves[:, : moved.sum()]
        return Proof((math.sqrt(value) + multipliers.rounding) ** 2, multipliers, delta)

    def bracket(self, target: int | None = None) -> Bracket:
        """Prove a bound, and attack from where it is attained. Only order 2 gets an attack."""
        upper, multipliers, start = self.prove(target)
        moves = self.attack(start, target) if is_quadratic(self.ball) else 0 * self.data.x
        return Bracket(
            at_most(self.risk(moves, target), upper, 1e-8 * upper + 1e-20),
            upper,
            multipliers,
            moves,
        )

    def curve(self, bracket: Bracket, count: int) -> Floats:
        """Return `count` radii from 0 to the ball's, and a lower and an upper bound at each.

        The lower bounds come from shorter moves. The upper ones come from the same multipliers,
        of which ``√λ`` is also a Lipschitz constant.
        """
        shares, proof = np.linspace(0, 1, count), bracket.multipliers
        lower = np.maximum.accumulate([self.risk(share * bracket.moves) for share in shares])
        upper = np.full(count, bracket.upper)
        if proof is not None and self.ball.order == 2:
            clean = math.sqrt(self.data.weights @ (proof.residuals**2).sum(axis=1))
            spent, root = proof.lam * proof.transport, math.sqrt(bracket.upper) - proof.rounding
            dual = np.sqrt(np.maximum(root**2 - spent * (1 - shares**2), 0))
            upper = (np.minimum(dual, clean + math.sqrt(spent) * shares) + proof.rounding) ** 2
        radii = shares * min(self.ball.radius, _FAR)
        return np.stack([radii, np.minimum(lower, upper), upper])

    def risk(self, moves: Floats, target: int | None = None) -> float:
        """Return the risk in the box after moves, through `predict`."""
        return float(self.data.weights @ self.losses(self.data.x + moves * self.unit, target))

    def losses(self, x: Floats, target: int | None = None) -> Floats:
        """Return each sample's loss in the box at the inputs `x`, through `predict`."""
        errors = (self.network.predict(x, quiet=True) - self.data.y) / self.setting.targets.scale
        squares = (errors[:, self._entries(target)] ** 2).sum(axis=1)
        return np.asarray(squares / self._scored.any(axis=1).sum())

    def attack(self, start: Floats | None, target: int | None = None) -> Floats:
        """Return harmful moves in the ball, by projected gradient ascent from `start` if given."""
        weights, moving = self.data.weights, self._steps > 0

        def spending(moves: Floats) -> Floats:
            """Scale moves so that they spend the whole budget."""
            moves = moves * (weights > 0)[:, None, None]
            moves /= abs(moves).max() or 1.0
            spent = weights @ (moves**2).sum(axis=(1, 2))
            return moves * math.sqrt(self.transport / spent) if spent else 0 * moves

        exact = start is not None and self.network.constant  # the bound's own moves attain it
        if start is None or not start[weights > 0].any():
            start = moving * np.random.default_rng(0).normal(size=self.data.x.shape)
        best = moves = spending(start)
        if exact or not self.transport:
            return best
        values = [-math.inf] * _ATTACK_PATIENCE  # the highest after each step
        for step in range(_ATTACK_STEPS):
            losses, gradient = self._gradient(moves, self._entries(target))
            if (value := float(weights @ losses)) > values[-1]:
                best = moves
            values.append(max(value, values[-1]))
            stalled = values[-1] <= (1 + _ATTACK_PROGRESS) * values[-1 - _ATTACK_PATIENCE]
            if stalled or self.budget.seconds_left <= 0:
                break
            moves = spending(moves + spending(gradient) * 4 / (1 + step))
        return best

    def _gradient(self, moves: Floats, entries: Bools) -> tuple[Floats, Floats]:
        """Return the base model's sum of squared errors for each sample, and half its gradient."""
        setting, x = self.setting.base, self.data.x + moves * self.unit
        losses, gradient = np.empty(len(x)), np.empty_like(x)
        size = max(2**18 // (setting.tokens * (setting.dim if self.covered else setting.tokens)), 1)
        for batch in (slice(start, start + size) for start in range(0, len(x), size)):
            raw = setting.inputs.to_box(x[batch], quiet=True, clip=False)
            tokens = clip_to(setting.grid, raw)
            outputs, pullback = linearize(setting.layer, self.network.weights, tokens)
            errors = setting.predictions(x[batch], outputs) - self.data.y[batch]
            seeds = np.zeros_like(outputs)
            seeds[..., : setting.target_dim] = errors * entries / setting.targets.scale
            back = pullback(seeds) * (raw == tokens)
            if setting.linear is not None:
                back += (seeds.reshape(len(seeds), -1) @ setting.linear_in_box).reshape(back.shape)
            losses[batch] = (seeds**2).sum(axis=(1, 2))
            gradient[batch] = back[..., : setting.input_dim] * self._steps
        return losses, gradient

    def distances(self, moves: Floats) -> Floats:
        """Return how far each sample moved, in the units of the ball's radius."""
        lengths = np.sqrt((moves**2).sum(axis=(1, 2)) / self.setting.tokens)
        return np.asarray(lengths / self._box_unit)


class DualBounds(NamedTuple):
    """``λ ρ²`` and each sample's ``φ_λ``, as mean squared errors in the user's units.

    For any law, `transport` plus the mean of ``φ_λ`` under it bounds the worst case around it.
    `ceiling` takes a bound on a sample's mean squared error to a bound on its value.
    """

    transport: float
    values: Floats
    ceiling: Callable[[float], float]


@one_blas_thread()
def dual_bounds(
    model: Transformer, ball: WassersteinBall, guide: Dataset | None, data: Dataset, budget: Budget
) -> DualBounds:
    """Bound ``φ_λ`` on `data`, at multipliers that do not depend on it.

    The multipliers are tuned on `guide`. Without one they are tuned on random inputs in the model's
    range, with errors of the size that training recorded.
    """
    network = network_of(model)
    if not is_quadratic(ball):
        raise InputError(f"The quadratic bound needs order 2, raw data and fixed targets: {ball}.")
    require_finite_moves(model, ball)
    if guide is None:
        guide = _synthetic_samples(model)
    adversary = RawAdversary(model, guide, ball, budget)
    if not adversary.unit.any():
        raise InputError("No input is movable, so the ball holds no shift. Make some movable.")
    increments, scored = adversary.increments, scored_entries(network.setting)
    # Weight the rows so that their squares sum to the mean squared error in the user's units.
    scale = np.broadcast_to(network.setting.targets.scale, scored.shape) / math.sqrt(scored.sum())
    rows = (scale[scored] / scale.max() / increments.row_weight)[:, None]
    unit, rounding = float(scale.max()) ** 2, np.linalg.norm((scale * increments.rounding)[scored])

    def centres(samples: Dataset, part: slice = slice(None)) -> Centres:
        found = increments.centres(samples.x[part], samples.y[part])
        return found._replace(residuals=rows * found.residuals)

    bound = QuadraticBound(increments.maps._replace(C=increments.maps.C.multiply(rows).tocsr()))
    tuning = centres(guide)
    factor = bound.tune(tuning, guide.weights, max(adversary.transport, 1e-12), budget)
    if factor is None:
        raise InputError("The model is too steep for the quadratic bound in floating point.")
    size = max(_BATCH_NUMBERS // len(factor.multipliers), 1)
    batches = (centres(data, slice(start, start + size)) for start in range(0, len(data), size))
    values = np.concatenate([bound.duals(factor, one, Budget()).values for one in batches])
    values *= unit * (1 + _ROUND_OFF)
    transport = unit * factor.multipliers[0] * adversary.transport
    gain = bound.amplification(factor)
    # (√v + ε)² ≤ (1 + t) v + (1 + 1/t) ε² for any t > 0, which keeps the bound a mean.
    typical = math.sqrt(transport + unit * guide.weights @ (tuning.residuals**2).sum(0))
    t = max(rounding / (typical or 1.0), _ROUND_OFF)
    return DualBounds(
        float((1 + t) * transport + (1 + 1 / t) * rounding**2),
        (1 + t) * values,
        lambda error: float((1 + t) * (1 + 1e-6) * gain * (math.sqrt(error) + rounding) ** 2),
    )


def _synthetic_samples(model: Transformer) -> Dataset:
    """Draw inputs in a model's range, and targets that it misses by its recorded training error."""
    network, training, rng = network_of(model), model.provenance.training, np.random.default_rng(0)
    inputs, targets = network.setting.inputs, network.setting.targets
    shape = (64, network.setting.tokens, inputs.width)
    x = inputs.low + (inputs.high - inputs.low) * rng.beta(3, 3, shape)
    y = network.predict(x, quiet=True)
    error = math.sqrt(training.train_risk / targets.width) if training else 0.1
    return Dataset(x, y + error * targets.scale * rng.normal(size=y.shape))


def largest_moves(model: Transformer, ball: WassersteinBall) -> Floats:
    """Bound how far each prediction can move if every reading is off by at most its size.

    A reading's size is that of the ball's shift, times its radius. For a ball in the box it is the
    radius. The result has shape (tokens, target_dim), in the targets' units. If the quadratic bound
    does not cover the model, the layers' part is the whole width of their range.
    """
    require_finite_moves(model, ball)
    network, units = network_of(model), input_units(ball, model)
    setting, sizes = network.setting, min(ball.radius, _FAR) * units
    if ball.shift is not None:
        sizes /= math.sqrt(np.count_nonzero(units))
    low, high = setting.grid.low, setting.grid.high
    for weights in network.weights:
        low, high = image(setting.layer, weights, low, high)
    moves = np.tile((high - low)[: setting.target_dim] * setting.targets.scale, (setting.tokens, 1))
    if setting.linear is not None:
        moves += (abs(setting.linear[0]) @ np.tile(sizes, setting.tokens)).reshape(moves.shape)
    if obstacle(network) is None:
        propagated = Increments(network, sizes / setting.inputs.scale).largest_moves()
        moves = np.minimum(moves, propagated * setting.targets.scale)
    return np.asarray(moves * (1 + _ROUND_OFF) * sizes.any())
