"""Lower bounds by local search, and with them a bracket for a model that has a linear path.

The search is gradient ascent on the base model, then moves of single tokens. Every move that is
reported has been evaluated by the model itself, so the search may be rough.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Budget, Floats, Ints, at_most
from dro_transformer.layers import clip_to, linearize
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Network
from dro_transformer.robust.envelopes import Attack, Envelopes, Points, join
from dro_transformer.robust.support import best_response, linear_change, linear_gain, unmoved_points

_INSIDE = 1e-6  # of a step: how far inside a cell an input is put, so that it rounds to that cell


@dataclass(frozen=True, eq=False)
class PerturbationSet:
    """A model, and samples that may move: to grid points, or else anywhere in the box.

    Tokens are matched by position.
    """

    network: Network
    centre: Law
    cost: GroundCost
    on_grid: bool

    @cached_property
    def own(self) -> Points:
        """The samples where they are."""
        return unmoved_points(self.network, self.centre)

    @cached_property
    def masses(self) -> Floats:
        """The weight of each token in the distance between inputs."""
        return self.network.setting.metric.masses

    @cached_property
    def shares(self) -> Floats:
        """The weight of each token in the loss, and in the distance between targets."""
        return self.network.setting.loss.masses

    def squared(self, moves: Floats) -> Floats:
        """Return the squared length of moves of the input."""
        return np.asarray(np.vecdot(moves, moves) @ self.masses)

    @property
    def unbounded(self) -> bool:
        """Whether inputs may leave the box, which only a linear path would notice."""
        linear = self.network.setting.linear is not None
        return linear and not self.on_grid and self.cost == GroundCost(math.inf, 2)

    def without_linear_path(self) -> "PerturbationSet":
        """Return the same set for the Transformer alone, whose targets are the residuals."""
        setting = replace(self.network.setting, linear=None)
        return replace(self, network=Network(setting, self.network.weights))

    def limits(self, own: Floats) -> tuple[Floats, Floats]:
        """Return the ends of each entry's range: if bounded, the box widened to hold `own`."""
        grid = self.network.setting.grid
        if self.unbounded:
            return np.full_like(own, -np.inf), np.full_like(own, np.inf)
        return np.minimum(grid.low, own), np.maximum(grid.high, own)

    def outputs(self, inputs: Floats, own: Floats) -> Floats:
        """Return the outputs at inputs that moved from `own`, with any linear path's change."""
        return self.network.outputs(inputs) + linear_change(self.network.setting, inputs - own)

    def place(self, wanted: Floats, own: Floats) -> Floats:
        """Return the allowed inputs nearest to `own` that the model sees as it sees `wanted`."""
        setting = self.network.setting
        seen = setting.layer.settle(wanted)
        if setting.linear is not None and not self.on_grid:
            seen = np.clip(wanted, *self.limits(own))
        elif not self.on_grid:
            half = (0.5 - _INSIDE) * setting.grid.step * setting.quantized
            stays = seen == setting.layer.settle(own)
            seen = np.where(stays, own, np.clip(own, seen - half, seen + half))
        return np.where(setting.movable, seen, own)

    def best_targets(self, outputs: Floats, y: Floats, multiplier: Floats | None) -> Floats:
        """Return the allowed targets of greatest ``loss - multiplier · squared move``, or `y`."""
        if multiplier is None:
            return y
        setting, grid = self.network.setting, self.network.setting.grid
        targets = best_response(outputs, y, multiplier, grid.low, grid.high)
        if self.on_grid:
            targets = np.where(targets == y, y, grid.quantize(targets))
        return np.where(setting.scored & (self.shares[:, None] > 0), targets, y)


_RATES = np.geomspace(3.0, 0.3, 8)  # of the gradient steps, in lengths of the move
_TRIES = 24
_TARGET_MULTIPLIERS = 8
_JOB_WORK, _PYTHON_WORK = 4e6, 1e5  # of a full job, and of any job however small
_MOST_STARTS = 16  # in a round, for each sample
_PROBE_ROUNDS = 3


class Starts(NamedTuple):
    """Which samples to move, the length of each move, and a first guess at it."""

    samples: Ints
    lengths: Floats
    moves: Floats


Guide = Callable[[int, np.random.Generator], Starts]  # draws so many promising starts


def start_work(perturbations: PerturbationSet) -> float:
    """Return the work of climbing from one start."""
    setting, layers = perturbations.network.setting, len(perturbations.network.weights)
    passes = 3 * len(_RATES) + _TRIES
    return passes * setting.tokens * (layers * (setting.tokens / 3 + 2 * setting.dim) + 3)


@np.errstate(over="ignore", invalid="ignore", under="ignore")
def climb(perturbations: PerturbationSet, starts: Starts, multiplier: float, seed: int) -> Points:
    """Maximize ``loss - multiplier · cost`` locally from each start. Return the best moves."""
    rng, samples = np.random.default_rng(seed), starts.samples
    x, y = perturbations.centre.x[samples], perturbations.centre.y[samples]
    target_multipliers = None
    if perturbations.cost.moves_targets:
        target_multipliers = np.exp(rng.uniform(-1, 3, (len(x), 1, 1)))
    inputs = perturbations.place(x + _ascend(perturbations, starts, target_multipliers), x)
    found = evaluated_moves(perturbations, samples, inputs, rng)
    value = _lagrangian(perturbations, x, y, inputs, target_multipliers, multiplier)
    for _ in range(_TRIES):
        trial = perturbations.place(_mutated(perturbations, inputs, x, rng), x)
        tried = _lagrangian(perturbations, x, y, trial, target_multipliers, multiplier)
        inputs[tried > value], value = trial[tried > value], np.maximum(value, tried)
    own = perturbations.own.take(np.unique(samples))
    return Envelopes.of(
        join([own, found, evaluated_moves(perturbations, samples, inputs, rng)])
    ).vertices


def _ascend(
    perturbations: PerturbationSet, starts: Starts, target_multipliers: Floats | None
) -> Floats:
    """Return moves of the given lengths, improved by projected gradient steps on the loss."""
    network, setting = perturbations.network, perturbations.network.setting
    x, y = perturbations.centre.x[starts.samples], perturbations.centre.y[starts.samples]
    least, most = ((end - x) * setting.movable for end in perturbations.limits(x))

    def projected(moves: Floats) -> Floats:
        for _ in range(4):  # what the box cuts off is given to the other entries
            inside = np.clip(moves, least, most)
            shrink = starts.lengths / np.sqrt(perturbations.squared(inside) + 1e-300)
            moves = moves * np.minimum(shrink, 1.5)[:, None, None]
        return np.clip(moves, least, most)

    moves = projected(starts.moves)
    for rate in _RATES:
        outputs, pullback = linearize(
            setting.layer, network.weights, clip_to(setting.grid, x + moves)
        )
        outputs = outputs + linear_change(setting, moves)
        targets = perturbations.best_targets(outputs, y, target_multipliers)
        seeds = (outputs - targets) * perturbations.shares[:, None] * setting.scored
        slopes = np.nan_to_num(pullback(seeds))
        if setting.linear is not None:
            slopes += (seeds.reshape(len(x), -1) @ setting.linear_in_box).reshape(x.shape)
        slopes /= perturbations.masses[:, None]
        steps = (
            rate
            * starts.lengths
            / np.sqrt(perturbations.squared(slopes * setting.movable) + 1e-300)
        )
        moves = projected(moves + np.nan_to_num(steps[:, None, None] * slopes))
    return moves


def _mutated(
    perturbations: PerturbationSet, inputs: Floats, x: Floats, rng: np.random.Generator
) -> Floats:
    """Return random changes of moved inputs: of a few entries, a shift of all, or a stretch."""
    setting, (count, tokens, dim) = perturbations.network.setting, x.shape
    lengths = np.sqrt(perturbations.squared(inputs - x))[:, None, None]
    sizes = np.maximum(
        setting.grid.step * setting.quantized, lengths * rng.random((count, 1, 1)) ** 3
    )
    kinds, dither = rng.random((count, 1, 1)), rng.uniform(-0.5, 0.5, x.shape) * setting.grid.step
    chosen = rng.random(x.shape) < 2 / (tokens * dim)
    single = inputs + chosen * sizes * rng.choice([-1.0, 1.0], x.shape)
    whole = inputs + (inputs - x) * rng.normal(0, 0.12, kinds.shape) + dither * setting.quantized
    whole += (kinds > 0.85) * lengths * rng.normal(0, 0.1, (count, 1, dim))
    return np.where(kinds < 0.65, single, whole)


def _lagrangian(
    perturbations: PerturbationSet,
    x: Floats,
    y: Floats,
    inputs: Floats,
    target_multipliers: Floats | None,
    multiplier: float,
) -> Floats:
    """Return ``loss - multiplier · cost`` of moves to `inputs`, with the targets' response."""
    outputs, loss = perturbations.outputs(inputs, x), perturbations.network.setting.loss
    targets = perturbations.best_targets(outputs, y, target_multipliers)
    moved = np.zeros(len(x)) if target_multipliers is None else loss(targets, y)
    return loss(outputs, targets) - multiplier * perturbations.cost(
        perturbations.squared(inputs - x), moved
    )


def evaluated_moves(
    perturbations: PerturbationSet, samples: Ints, inputs: Floats, rng: np.random.Generator
) -> Points:
    """Return the moves of samples to `inputs`: with their own targets, and some moved ones."""
    x, y = perturbations.centre.x[samples], perturbations.centre.y[samples]
    outputs, loss = perturbations.outputs(inputs, x), perturbations.network.setting.loss
    choices, squares = [y], perturbations.squared(inputs - x)
    if perturbations.cost.moves_targets:
        near = 1 + np.exp(rng.uniform(-3, 4, (_TARGET_MULTIPLIERS // 2, len(x), 1, 1)))
        choices += [
            perturbations.best_targets(outputs, y, multiplier)
            for multiplier in (*near, *rng.random(near.shape))
        ]
    return join(
        [
            Points(
                samples,
                perturbations.cost(squares, loss(targets, y)),
                loss(outputs, targets),
                np.stack([inputs, targets], axis=1),
            )
            for targets in choices
        ]
    )


class AscentAttack(Attack):
    """The lower side of a bracket: rounds of `climb` from many starts. A subclass adds the upper.

    Jobs see the state as the round found it, so the number of workers changes nothing.
    """

    def __init__(self, perturbations: PerturbationSet):
        super().__init__(Envelopes(perturbations.own), perturbations.centre.weights)
        self.perturbations, self._rounds, self._climbing = perturbations, 0, 0.0

    def probe(self, max_cost: float, budget: Budget, work: float) -> None:
        before = self._climbing
        for _ in range(_PROBE_ROUNDS):
            jobs = self._climbs(self.plan(max_cost).multiplier, work / _PROBE_ROUNDS)
            self._gather(budget.map(jobs, cluster=True))
        budget.spend(self._climbing - before)

    def _gather(self, points: list[Points]) -> None:
        """End a round, and add its moves to the envelopes."""
        self._envelopes = Envelopes.of(join([self.envelopes.vertices, *points]))
        self._rounds += 1

    def _climbs(
        self, multiplier: float, work: float | None = None, guide: Guide | None = None
    ) -> list[Callable[[], Any]]:
        """Return jobs that spend about `work` on `climb`: by default, one job."""
        each, rng = start_work(self.perturbations), np.random.default_rng(self._rounds)
        work = min(work or _JOB_WORK, each * _MOST_STARTS * (len(self.weights) + 2))
        jobs: list[Callable[[], Any]] = []
        for _ in range(count := math.ceil(work / max(_JOB_WORK, each))):
            starts = self._starts(multiplier, math.ceil(work / count / each), rng, guide)
            seed = int(rng.integers(2**62))
            jobs.append(partial(climb, self.perturbations, starts, multiplier, seed))
            self._climbing += max(each * len(starts.samples), _PYTHON_WORK)
        return jobs

    def _starts(
        self, multiplier: float, count: int, rng: np.random.Generator, guide: Guide | None
    ) -> Starts:
        """Draw starts: at random, from `guide`, and near the known moves that are almost best."""
        perturbations, setting = self.perturbations, self.perturbations.network.setting
        x, kinds = perturbations.centre.x, rng.random(count)
        samples = rng.choice(len(x), count, p=self.weights / self.weights.sum())
        widest = float(np.linalg.norm((setting.grid.high - setting.grid.low) * setting.movable))
        lengths = 0.7 * widest * 40 ** -(rng.random(count) ** 2)
        moves = rng.standard_normal((count, *x.shape[1:])) * rng.random((count, 1, 1))
        moves += rng.standard_normal((count, 1, setting.dim))
        moves *= lengths[:, None, None]
        if guide is not None and self._rounds >= 2:
            guided = np.flatnonzero(kinds < 0.35)
            samples[guided], lengths[guided], moves[guided] = guide(len(guided), rng)
        known = self.envelopes.vertices
        if len(moved := np.flatnonzero(known.costs)):
            rise = (known.losses - self.envelopes.dual(multiplier)[known.samples])[moved]
            ranked = moved[np.argsort(-rise / known.costs[moved], kind="stable")]
            again = np.flatnonzero(kinds > 0.6)
            places = known.take(ranked[(len(ranked) * rng.random(len(again)) ** 4).astype(int)])
            # A move that harms one sample often harms another.
            samples[again] = np.where(rng.random(len(again)) < 0.7, places.samples, samples[again])
            moves[again] = places.atoms[:, 0] - x[places.samples]
            stretch = np.exp(rng.normal(0, 0.2, len(again)))
            lengths[again] = np.sqrt(perturbations.squared(moves[again])) * stretch
        return Starts(samples, lengths, moves)


_TRIANGLE_ROUNDS = 9  # of local search
_INNER_SHARE = 0.05  # of the gap, below which the Transformer's own is not narrowed


class TriangleAttack(AscentAttack):
    """A bracket for a model with a linear path, from the attack `inner` on its Transformer alone.

    A move of length ``t`` changes the path's output by at most ``‖B‖ t``. By the triangle
    inequality it adds at most that to the root of the Transformer's own loss, against the
    residuals. The lower bound is local search on the whole model.
    """

    def __init__(self, perturbations: PerturbationSet, inner: Attack):
        super().__init__(perturbations)
        setting, x = perturbations.network.setting, perturbations.centre.x
        self._inner, self._gain = inner, linear_gain(setting)
        farthest = np.maximum(x - setting.grid.low, setting.grid.high - x) * setting.movable
        longest = float(perturbations.squared(farthest).max())  # move in the box, squared
        # A move's squared length is at most this much times its cost.
        self._per_cost = longest ** (1 - perturbations.cost.order / 2)
        self._longest = math.inf if perturbations.unbounded else longest

    def upper(self, max_cost: float) -> float:
        found = self.plan(max_cost).value
        if max_cost == 0:
            return found
        moved = min(self._per_cost * max_cost, self._longest)
        bound = (math.sqrt(self._inner.upper(max_cost)) + self._gain * math.sqrt(moved)) ** 2
        tolerance = self.perturbations.network.setting.tolerance + 1e-11 * bound
        return found if bound - at_most(found, bound, 1e3 * tolerance) <= tolerance else bound

    def can_tighten(self, max_cost: float, gap: float) -> bool:
        own = self.gap(max_cost)
        inner = self._inner.can_tighten(max_cost, _INNER_SHARE * own)
        return own > gap and (inner or self._rounds < _TRIANGLE_ROUNDS)

    def tighten(self, max_costs: Sequence[float], budget: Budget, work: float = math.inf) -> None:
        limit = budget.work + work
        while budget.work < limit and not budget.stop_reason():
            if not (left := [one for one in max_costs if self.can_tighten(one, budget.gap)]):
                return
            max_cost = left[self._rounds % len(left)]
            self._inner.tighten(left, budget.replace(gap=0.0, progress=None), 1e7)
            samples, _, _, atoms = self._inner.envelopes.vertices
            rng = np.random.default_rng(self._rounds)
            before = self._climbing
            jobs = (
                self._climbs(self.plan(max_cost).multiplier)
                if self._rounds < _TRIANGLE_ROUNDS
                else []
            )
            known = evaluated_moves(self.perturbations, samples, atoms[:, 0], rng)
            self._gather([known, *budget.map(jobs, cluster=True)])
            budget.spend(self._climbing - before)
            self.report(max_costs[-1], budget)
