"""Proposals for the worst-case risk on a grid: Adam on a smoothed dual, against particles.

For a fixed dual multiplier ``γ``, each sample spreads its mass over a population of grid inputs,
the particles, by a softmax of loss less ``γ`` times transport cost. The particles that attract most
mass survive and are mutated, so they follow the changing model. Gradients pass straight through the
rounding. Nothing here is a proof.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.control import Problem, samples_of
from dro_transformer.layers import Trace, forward, summed_backward, to_levels
from dro_transformer.measures import Law
from dro_transformer.model import Setting
from dro_transformer.refinement.selection import RobustSelection
from dro_transformer.refinement.space import WeightSpace
from dro_transformer.robust import WassersteinBall, ground_cost, kind_of
from dro_transformer.robust.floor import Floor

MOST_SAMPLES = 256  # at a time
SURVIVORS = 128
_REMEMBERED = 2048
_TARGETS = 4  # for each sample, if they may move: its own, two that did well, and a new one


class Particles:
    """A smoothed adversary: a population of grid inputs, which starts from the floor's law.

    Arrays are float32, with the particles on the last axis.

    Attributes
    ----------
    transport_budget : float
        ``ρ^p``, within the range in which it matters.
    multiplier : float
        ``γ``, which `respond` moves until the budget is just spent, unless told to keep it.
    """

    def __init__(
        self,
        setting: Setting,
        ball: WassersteinBall,
        centre: Law,
        law: Law,
        rng: np.random.Generator,
    ):
        self._setting, self._centre, self._rng = setting, centre, rng
        self._cost, self._on_grid = ground_cost(ball), not kind_of(ball).raw
        relative_radius = float(np.clip(ball.radius / setting.diameter, 1e-6, 1))
        self.transport_budget = setting.diameter**ball.order * relative_radius**ball.order
        self._scored = np.nonzero(np.outer(setting.loss.masses, setting.scored))
        self._roots = np.sqrt(setting.loss.masses[self._scored[0]], dtype=np.float32)
        self._hash = rng.random(centre.x[0].size)
        self._floor_inputs = self._levels(law.x[rng.permutation(len(law.x))[:_REMEMBERED]])
        self._memory = self._some(self._floor_inputs, _REMEMBERED)
        self._survivors = self._some(self._floor_inputs, SURVIVORS)
        self.multiplier = 1.0
        self.draw_samples()

    def draw_samples(self) -> None:
        """Draw the minibatch of training samples that `respond` works on."""
        centre, rows = self._centre, np.flatnonzero(self._centre.weights)
        weights = centre.weights[rows]
        if len(rows) > MOST_SAMPLES:
            rows, weights = self._rng.choice(rows, MOST_SAMPLES, p=weights), np.ones(MOST_SAMPLES)
        self._x = centre.x[rows].astype(np.float32)
        self._sample_inputs = self._levels(centre.x[rows])
        self._weights = (weights / weights.sum()).astype(np.float32)
        own = centre.y[rows][:, self._scored[0], self._scored[1]].astype(np.float32)
        self._targets = np.tile(own, (_TARGETS if self._cost.moves_targets else 1, 1, 1))

    def remember(self, inputs: Floats) -> None:
        """Add inputs that an exact attack found to the population."""
        levels = self._levels(inputs[self._rng.permutation(len(inputs))[:MOST_SAMPLES]])
        self._memory[self._rng.integers(_REMEMBERED, size=len(levels))] = levels
        self._survivors = np.concatenate([self._survivors, levels])

    def propose(self) -> Floats:
        """Return the next generation of particles as tokens, of shape (tokens, dim, particles).

        It holds the samples' own inputs, the survivors and their mutations, points between two
        samples, and some remembered inputs.
        """
        rng, grid, movable = self._rng, self._setting.grid, self._setting.movable
        parents = self._some(self._survivors, SURVIVORS)
        chance = 2 ** rng.integers(3, size=(SURVIVORS, 1, 1)) / max(parents[0, :, movable].size, 1)
        strides = np.ceil(grid.levels / 32 * rng.random((SURVIVORS, 1, 1))).astype(np.int64)
        draws = rng.uniform(-1, 1, parents.shape)
        jumps = np.where(draws > 0, strides, -strides) * (abs(draws) < chance)
        first, second = (self._some(self._sample_inputs, SURVIVORS // 3) for _ in range(2))
        second[::3] = rng.random(second[::3].shape) * grid.levels
        between = np.rint((second - first) * rng.random((len(first), 1, 1)) ** 0.7).astype(np.int64)
        levels = np.concatenate(
            [
                self._sample_inputs,
                self._survivors,
                np.clip(parents + jumps * movable, 0, grid.levels - 1),
                first + between * movable,
                self._some(self._memory, SURVIVORS // 2),
                self._some(self._floor_inputs, SURVIVORS // 8),
            ]
        )
        self._inputs = levels[np.unique(levels.reshape(len(levels), -1) @ self._hash, True)[1]]
        self._tokens: Array = np.array(
            (grid.low + self._inputs * grid.step).transpose(1, 2, 0), np.float32, order="C"
        )
        return self._tokens

    def respond(self, outputs: Floats, temperature: float, keep_multiplier: bool) -> Floats:
        """Return the gradient of the smoothed dual in the particles' outputs, up to a factor.

        This also selects the survivors, and moves the multiplier unless told to keep it.
        """
        scaled, targets = outputs[self._scored] * self._roots[:, None], self._targets * self._roots
        distances = self._distances()
        costs = distances
        if self._cost.moves_targets:
            target_distances = np.linalg.norm(targets - targets[0], axis=2)[..., None]
            costs = distances + self._cost.label_weight * target_distances
        costs = np.broadcast_to(
            costs**2 if self._cost.order == 2 else costs, (len(targets), *distances.shape)
        )
        scores = (
            (scaled**2).sum(axis=0) - 2 * targets @ scaled + (targets**2).sum(axis=2)[..., None]
        )
        scores -= self.multiplier * costs
        scores -= scores.max(axis=(0, 2), keepdims=True)
        shares = np.exp(np.maximum(scores / temperature, -40))
        shares /= shares.sum(axis=(0, 2), keepdims=True)
        if not keep_multiplier:
            self._adjust_multiplier(shares, costs, temperature)
        self._select(scores, distances, outputs)
        shares *= self._weights[:, None]
        gradient = np.zeros_like(outputs)
        pulls = shares.sum(axis=(0, 1)) * scaled - (targets.mT @ shares).sum(axis=0)
        gradient[self._scored] = pulls * self._roots[:, None]
        return gradient

    def _distances(self) -> Floats:
        """Return the distance from each sample to each particle or, for raw data, to its cell."""
        setting, step = self._setting, self._setting.grid.step
        squares = np.zeros((len(self._x), self._tokens.shape[2]), np.float32)
        varying = setting.movable | np.ptp(self._x, axis=0).any(axis=0)
        for token, coordinate in np.argwhere(np.outer(setting.metric.masses, varying)):
            gaps = self._x[:, token, coordinate, None] - self._tokens[token, coordinate]
            if not setting.movable[coordinate]:
                squares += (abs(gaps) > 0.501 * float(step[coordinate])) * np.float32(
                    1e4 * setting.diameter**2
                )
                continue
            if not self._on_grid:
                gaps = np.maximum(abs(gaps) - float(step[coordinate] / 2), 0)
            squares += np.square(gaps, out=gaps)
        return np.sqrt(squares / setting.tokens)

    def _adjust_multiplier(self, shares: Floats, costs: Floats, temperature: float) -> None:
        """Move ``γ`` toward spending just the transport budget, by a Newton step in logarithms."""
        paid = shares * costs
        each = paid.sum(axis=(0, 2))
        spent = self._weights @ each + 1e-30
        spread = self._weights @ (np.einsum("tki,tki->k", paid, costs) - each**2)
        step = np.log(spent / self.transport_budget) * spent * temperature
        step /= abs(spread) * self.multiplier + 1e-30
        self.multiplier *= float(np.exp(np.clip(np.nan_to_num(step), -0.1, 0.1)))

    def _select(self, scores: Floats, distances: Floats, outputs: Floats) -> None:
        """Keep the particles that score best, and replace each sample's weakest moved target."""
        rng = self._rng
        # The samples' own inputs come back anyway.
        attraction = np.where(distances.min(axis=0) > 0, scores.max(axis=(0, 1)), -np.inf)
        self._survivors = self._inputs[np.argsort(-attraction)[:SURVIVORS]]
        self._memory[rng.integers(_REMEMBERED, size=8)] = self._some(
            self._survivors[: SURVIVORS // 2], 8
        )
        if self._cost.moves_targets:
            samples, best = np.arange(len(self._x)), scores.max(axis=0).argmax(axis=1)
            worst = 1 + scores[1:].max(axis=2).argmin(axis=0)
            self._targets[worst, samples] = self._moved_targets(outputs[self._scored].T[best])

    def _moved_targets(self, outputs: Floats) -> Floats:
        """Return each target's best response to these outputs, for a random cost of moving it."""
        grid, own, coordinates = self._setting.grid, self._targets[0], self._scored[1]
        low, high, step = grid.low[coordinates], grid.high[coordinates], grid.step[coordinates]
        multiplier = self._rng.uniform(0, 2, (len(own), 1))
        upward = low + high - 2 * outputs > multiplier * (low + high - 2 * own)
        pushed = np.clip(own + (own - outputs) * 200 ** (multiplier - 1) / 50, low, high)
        moved = np.where(multiplier < 1, np.where(upward, high, low), pushed)
        return np.asarray(low + np.rint((moved - low) / step) * step if self._on_grid else moved)

    def _levels(self, tokens: Floats) -> Ints:
        """Return the grid indices of tokens."""
        return to_levels(self._setting.grid, tokens).astype(np.int64)

    def _some(self, levels: Ints, count: int) -> Ints:
        """Draw `count` of the rows of `levels`, with replacement."""
        return levels[self._rng.integers(len(levels), size=count)]


_STEPS_PER_DRAW = 50
_WARM_STEPS = 20
_DITHER = 0.1  # of a grid step. It keeps outputs off the boundaries between levels.


class Stage(NamedTuple):
    """A run of Adam. The rate and the temperature go from their first value to their second."""

    steps: int
    rates: tuple[float, float]
    temperatures: tuple[float, float]  # in units of γ ρ^p, at the floor's γ
    rounded: bool = True


class Descent:
    """Adam on rows of a `WeightSpace`. `check` is called often, and may raise to end the work."""

    def __init__(
        self,
        space: WeightSpace,
        particles: Particles,
        scale: float,
        rng: np.random.Generator,
        check: Callable[[], None],
    ):
        self._space, self._particles, self._scale = space, particles, scale
        self._rng, self._check = rng, check
        setting = space.setting
        self._step_sizes = np.tile(space.units, (space.layers, 1))
        W, _, _, Q, V = space.split(self._step_sizes)
        W *= math.sqrt(2 * setting.dim / space.hidden)
        Q *= 2
        # With a residual path and spare coordinates, inner layers write only to those. The data
        # then passes through them without being rounded again.
        spare = np.arange(setting.dim) >= setting.input_dim
        spare[-1] &= not setting.position
        if setting.residual and spare.any():
            W[:-1, ~spare], V[:-1, ..., ~spare, :] = 0, 0

    def start(self) -> Floats:
        """Return random rows, whose hidden units bend inside the box."""
        space = self._space
        rows = space.draw(self._rng, space.layers)
        if not space.setting.residual:  # a deep stack of random layers would lose its input
            rows[:-1] = 0.5 * (rows[:-1] + space.near_identity)
        rows *= self._step_sizes / space.units
        _, A, b, _, _ = space.split(rows)
        A *= 2
        b *= 2
        return rows

    @np.errstate(all="ignore")  # rows that overflow are never selected
    def run(self, rows: Floats, stage: Stage, multiplier: float | None = None) -> Floats:
        """Return the rows after a stage of Adam, at a fixed `multiplier` or an adaptive one."""
        particles, (hot, cold), (fast, slow) = self._particles, stage.temperatures, stage.rates
        particles.multiplier = multiplier or particles.multiplier
        rows, mean, square = rows.astype(np.float32), np.zeros(rows.shape), np.zeros(rows.shape)
        for step in range(1, stage.steps + 1):
            self._check()
            if step % _STEPS_PER_DRAW == 0:
                particles.draw_samples()
            done = step / stage.steps
            temperature = self._scale * hot * (cold / hot) ** done
            gradient = self._gradient(rows, stage.rounded, temperature, multiplier is not None)
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            rate = slow + (fast - slow) * (1 + math.cos(math.pi * done)) / 2
            rate *= min(step / _WARM_STEPS, 1) * math.sqrt(1 - 0.99**step)
            rows -= rate * self._step_sizes * np.nan_to_num(mean / np.sqrt(square))
        return rows.astype(np.float64)

    def _gradient(
        self, rows: Floats, rounded: bool, temperature: float, keep_multiplier: bool
    ) -> Floats:
        """Return the gradient of the smoothed dual in the rows, on a new set of particles."""
        space, grid, layer = self._space, self._space.setting.grid, self._space.setting.layer
        low, high, step = (
            side.astype(np.float32)[:, None] for side in (grid.low, grid.high, grid.step)
        )
        tokens = self._particles.propose()
        passes: list[tuple[Sequence[Floats], Trace, Floats]] = []
        for weights in zip(*space.split(rows), strict=True):
            trace = forward(layer, weights, tokens)
            moved, last = trace.output, len(passes) == len(rows) - 1
            if rounded and last:
                moved += _DITHER * step * (self._rng.random(moved.shape, np.float32) - 0.5)
            tokens = np.minimum(np.maximum(moved, low), high)
            passes.append((weights, trace, moved - tokens))
            if rounded or not last:
                tokens = low + np.rint((tokens - low) / step) * step
        seeds = self._particles.respond(tokens, temperature, keep_multiplier)
        seeds /= np.linalg.norm(seeds) + 1e-30
        gradient = np.empty_like(rows)
        for (used, trace, excess), row in zip(reversed(passes), gradient[::-1], strict=True):
            # What was clipped may be drawn back into the box, but not pushed further out.
            row[:], seeds = summed_backward(layer, used, trace, seeds * (excess * seeds >= 0))
        return gradient


_STEPS = 100  # of a short stage, at effort 1
_SHORT_TOKENS = 8  # longer sequences get fewer steps, since each takes longer
_MULTIPLIER_FACTORS = np.linspace(1.05, 1.33, 8).tolist()


def descend_to_floor(
    problem: Problem,
    space: WeightSpace,
    floor: Floor,
    selection: RobustSelection,
    effort: float,
    rng: np.random.Generator,
) -> Iterator[float]:
    """Offer the result of one descent after another to `selection`, and yield the share done.

    The first has outputs that are not rounded. Rounding raises the best multiplier above the
    floor's, and makes the worst case jagged in it. So the next descents each hold one of several
    higher multipliers, and the last two go on from the best model so far.
    """
    setting, ball = space.setting, floor.ball
    centre = kind_of(ball).centred(samples_of(problem), setting)
    particles = Particles(setting, ball, centre, setting.to_box(floor.law), rng)
    scale = max(floor.price * particles.transport_budget, 0.05 * floor.value, setting.tolerance)
    at_floor = best = particles.multiplier = scale / particles.transport_budget
    descent = Descent(space, particles, scale, rng, selection.check_clock)
    steps = math.ceil(effort * _STEPS * min(_SHORT_TOKENS / setting.tokens, 1) ** 2)

    def wins(rows: Floats) -> bool:
        before = selection.value
        selection.search_given([space.action_set(row[None]) for row in rows])
        particles.remember(selection.hard_samples(rng).x)
        return selection.value < before

    smooth = Stage(4 * steps, (0.015, 0.005), (0.9, 0.25), rounded=False)
    rows = descent.run(descent.start(), smooth)
    for turn, factor in enumerate(_MULTIPLIER_FACTORS):
        yield turn / (len(_MULTIPLIER_FACTORS) + 1)
        rows = descent.run(rows, Stage(steps, (0.006, 0.0003), (0.23, 0.09)), factor * at_floor)
        best = particles.multiplier if wins(rows) else best
    for multiplier, rate in ((best, 0.004), (None, 0.001)):
        yield len(_MULTIPLIER_FACTORS) / (len(_MULTIPLIER_FACTORS) + 1)
        rows = descent.run(
            selection.rows, Stage(2 * steps, (rate, 0.0001), (0.15, 0.06)), multiplier
        )
        wins(rows)
