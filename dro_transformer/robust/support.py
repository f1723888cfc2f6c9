"""What all adversaries share: the base class of supports, costs of moves, and size limits."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from dro_transformer._support import (
    Budget,
    Floats,
    InputError,
    LimitError,
    distinct_rows,
    format_count,
)
from dro_transformer.data import Dataset
from dro_transformer.measures import GroundCost, Law, MeasureLaw
from dro_transformer.model import Network, Setting
from dro_transformer.robust.envelopes import Attack, Plan, Points

QUICK_INPUTS = 6 * 10**6  # grid sequences among which the exact worst case takes under a second
CLOSABLE_DIGITS = 11  # of the number of inputs, up to which branch and bound is used
MAX_TABLE = 2**25  # distances that are tabulated, from each sample to each place its mass may go
_MAGNITUDES = (1e-150, 1e100)  # of unrounded data, whose squares must be floats


def input_count(setting: Setting) -> int:
    """Return the number of grid inputs that a sample can move to."""
    return int(math.prod(setting.grid.levels[setting.movable].tolist()) ** setting.tokens)


def input_digits(setting: Setting) -> float:
    """Return the decimal logarithm of `input_count`."""
    return float(setting.tokens * np.log10(setting.grid.levels[setting.movable]).sum())


def require_table(samples: int, places: int, what: str, remedy: str) -> None:
    """Refuse a table of distances from `samples` to `places` that is past the limit."""
    if samples * places > MAX_TABLE:
        raise LimitError(
            f"{format_count(samples)} samples and {format_count(places)} {what} need "
            f"{format_count(samples * places)} distances, above the limit of {MAX_TABLE:,}. "
            f"{remedy}"
        )


class Support(ABC):
    """Where the mass of some samples may go. It serves all radii and all models of a setting.

    Its class says what the rest of the package may rely on. `samples` is the data in the units of
    the box, neither clipped nor rounded, and `centre` is the ball's centre.
    """

    name: ClassVar[str]
    listed: ClassVar[bool] = False  # whether it is a list, which can miss the place that matters
    of_sequences: ClassVar[bool] = True  # whether its laws are of sequences, as the search needs
    raw: ClassVar[bool] = False  # whether its centre and its targets are not rounded to the grid
    words: ClassVar[str]  # where mass may go, for a reader

    def __init__(self, setting: Setting, data: Dataset, cost: GroundCost):
        self.setting, self.data, self.cost = setting, data, cost
        self.samples = setting.to_box(data, clip=False)
        self.centre = self.samples if self.raw else self.centred(setting.to_box(data), setting)
        if self.raw or not setting.quantized:
            _require_squarable(self.centre.x, "inputs")
            _require_squarable(self.centre.y, "targets")

    @classmethod
    def centred(cls, samples: Law, setting: Setting) -> Law:
        """Return the centre of a ball around samples in the box."""
        return samples if cls.raw or not setting.quantized else samples.rounded(setting.grid)

    @property
    def quick(self) -> bool:
        """Whether an exact attack takes under a second."""
        return True

    @abstractmethod
    def attack(self, network: Network) -> Attack:
        """Begin to bound a model's worst case, or refuse a model that no adversary covers."""

    @abstractmethod
    def law(self, plan: Plan) -> Law:
        """Return where a plan puts the mass, in the box, as the search over policies takes it."""

    @abstractmethod
    def in_units(self, plan: Plan) -> Dataset | MeasureLaw:
        """Return where a plan puts the mass, in the user's units and with the data's names."""

    def rmse_bounds(
        self, network: Network, plan: Plan, upper: float, max_cost: float
    ) -> tuple[Floats, Floats]:
        """Bracket each target's worst root-mean-square error, in the units of the box.

        `upper` bounds the worst risk, and `plan` is a law in the ball. Errors are against the
        targets as given, so each moved target gets back what rounding and clipping took from it.
        """
        setting, weights = self.setting, self.centre.weights
        taken = self.samples.y - self.centre.y
        law, origins = self.centre, np.arange(len(weights))
        if self.of_sequences:
            law, origins = self.law(plan), plan.points.samples
        errors = network.outputs(law.x) - law.y - taken[origins]
        lower = np.sqrt(law.weights @ self._mean_squares(errors))
        if max_cost == 0 and setting.matched:
            return lower, lower
        loss, tokens = network.setting.loss, setting.tokens
        # The risk bounds each target's squared error, once tokens have equal weights and keep their
        # positions. Mass that changes position adds at least λ/N² to the loss.
        factor = 1 / (loss.scored_tokens.sum() * loss.masses[loss.scored_tokens].min())
        squares = np.full(setting.dim, factor * upper)
        if not setting.matched:
            widths = (setting.grid.high - setting.grid.low) ** 2
            hidden = widths * tokens**2 / max(setting.position_weight, 1e-100)
            squares = np.minimum(squares * np.maximum(hidden, 1.0), widths)
            squares = squares if setting.position_weight else widths
        bound = np.sqrt(squares) + np.sqrt(weights @ self._mean_squares(taken))
        return lower, np.where(setting.scored & loss.quadratic, np.maximum(bound, lower), np.inf)

    def _mean_squares(self, errors: Floats) -> Floats:
        """Average squared errors over the scored tokens, to the shape (samples, dim)."""
        return np.asarray((errors[:, self.setting.loss.scored_tokens] ** 2).mean(axis=1))


def _require_squarable(values: Floats, name: str) -> None:
    """Refuse unrounded data whose squares would read 0 or overflow, and make a bound false."""
    least, most = _MAGNITUDES
    if (size := abs(values).max()) and not least <= size <= most:
        raise InputError(
            f"The {name} are of size {size:.3g}, which is too extreme for their squares to be "
            f"computed. Give them in units in which they lie between {least:g} and {most:g}."
        )


def unclipped(setting: Setting, data: Dataset) -> Law:
    """Return samples in the units of the box, unclipped, and with no linear path subtracted."""
    x, y = setting.inputs.to_box(data.x, clip=False), setting.targets.to_box(data.y, clip=False)
    return Law(x, y, data.weights)


def unmoved_points(network: Network, centre: Law) -> Points:
    """Return the samples where they are, as moves of cost 0."""
    count, losses = len(centre.x), network.setting.loss(network.outputs(centre.x), centre.y)
    return Points(np.arange(count), np.zeros(count), losses, np.stack([centre.x, centre.y], axis=1))


def linear_change(setting: Setting, moves: Floats) -> Floats | float:
    """Return what moves of the inputs add to the linear path's outputs, in the units of the box."""
    if setting.linear is None:
        return 0.0
    return (moves.reshape(len(moves), -1) @ setting.linear_in_box.T).reshape(moves.shape)


def linear_gain(setting: Setting) -> float:
    """Return ``‖B‖``: the most that the linear path adds to the root of the loss per unit move."""
    if setting.linear is None:
        return 0.0
    rows = np.outer(np.sqrt(setting.loss.masses), setting.scored).reshape(-1, 1)
    columns = np.outer(1 / np.sqrt(setting.metric.masses), setting.movable).ravel()
    return float(np.linalg.norm(rows * setting.linear_in_box * columns, 2)) * (1 + 1e-12)


def move_costs(setting: Setting, cost: GroundCost, first: Law, second: Law) -> Floats:
    """Tabulate ``d^p`` between the atoms of two laws. It is infinite where no ball allows it."""
    from scipy.spatial.distance import cdist

    def distances(here: Floats, there: Floats, masses: Floats) -> Floats:
        if not setting.matched:
            return np.sqrt([setting.metric.squared(one, there) for one in here])
        rows = ((side * np.sqrt(masses)[:, None]).reshape(len(side), -1) for side in (here, there))
        return np.asarray(cdist(*rows))

    inputs = distances(first.x, second.x, setting.metric.masses)
    targets = distances(first.y * setting.scored, second.y * setting.scored, setting.loss.masses)
    costs = cost.of_distances(inputs, targets)
    if not setting.movable[: setting.input_dim].all():
        fixed = np.concatenate([first.x, second.x])[..., ~setting.movable]
        kinds = distinct_rows(fixed)[1]
        costs[kinds[: len(costs), None] != kinds[len(costs) :]] = np.inf
    return costs


def largest_losses(setting: Setting, y: Floats, cost: GroundCost) -> Floats:
    """Bound each sample's squared loss, for any output in the box and any move of its target."""
    low, high = setting.grid.low, setting.grid.high
    errors = np.maximum(np.maximum(y - low, high - y), (high - low) * cost.moves_targets)
    return np.asarray(errors**2 @ setting.scored @ setting.loss.masses)


def best_response(
    outputs: Floats, y: Floats, multiplier: Floats, low: Floats, high: Floats
) -> Floats:
    """Return the targets ``t`` that maximize ``(output - t)² - multiplier (t - y)²``, entrywise.

    Each stays between `low` and `high`, or its own value if that lies further out. Above a
    multiplier of 1 it moves straight away from the output, and otherwise it goes to an end.
    """
    low, high = np.minimum(low, y), np.maximum(high, y)
    away = np.clip(y + (y - outputs) / np.maximum(multiplier - 1, 1e-30), low, high)
    upward = high + low - 2 * outputs > multiplier * (high + low - 2 * y)
    return np.where(multiplier > 1, away, np.where(upward, high, low))


def solve_program(program: Any, budget: Budget, **options: Any) -> bool:
    """Solve a cvxpy linear program with HiGHS, and tell whether it reports an optimum.

    ``program.solve`` would raise or warn on the other statuses, such as HiGHS's ``kUnknown``.
    """
    from cvxpy import SolverError

    data, chain, inverse = program.get_problem_data("HIGHS")
    options["time_limit"] = max(budget.seconds_left, 0.0)
    with suppress(SolverError):
        answer = chain.solve_via_data(program, data, solver_opts={"highs_options": options})
        if (solution := chain.invert(answer, inverse)).status == "optimal":
            program.unpack(solution)
            return True
    return False
