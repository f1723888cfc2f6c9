"""The Wasserstein ball, what its radius means, and the distance between datasets in its units."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    Ids,
    InputError,
    distinct_rows,
    instance_of,
    one_of,
    real_number,
    warn,
)
from dro_transformer.control import Problem
from dro_transformer.data import (
    NOTHING,
    Dataset,
    Seen,
    by_names,
    input_columns,
    name_key,
    names_or_numbers,
    seen_by,
)
from dro_transformer.measures import GroundCost, Law, transport_cost
from dro_transformer.model import Setting, Transformer, setting_of
from dro_transformer.robust.exact.tables import Measures, Scenarios
from dro_transformer.robust.sequences import Continuous, Sequences
from dro_transformer.robust.support import Support, move_costs, require_table, unclipped

SUPPORTS: dict[str, type[Support]] = {kind.name: kind for kind in (Sequences, Continuous, Measures)}

# One size for all inputs, one for each, or pairs of a name and a size.
Shift = float | tuple[float, ...] | tuple[tuple[str, float], ...]

_LABEL_WEIGHTS = (1e-12, 1e12)  # beyond these, costs and their slopes leave the range of floats
_UNBOUNDED = 1e100  # a radius whose ball holds every law, and whose square is still finite
_LARGEST_MOVE = 1e20  # in the box, for a model with a linear path


@dataclass(frozen=True)
class WassersteinBall:
    """Every law within a Wasserstein distance of the data.

    Two samples are ``W_λ(x, x') + κ W_λ(y, y')`` apart, in the units of the box.

    Parameters
    ----------
    radius : float
        From 0, which leaves the data alone, to infinity. See `radius_in_units`.
    label_weight : float
        ``κ``, the cost of moving a target, relative to an input. At infinity targets stay fixed.
    order : {1, 2}
        Order 1 bounds the mean distance that mass moves, and order 2 its root mean square.
    support : {"sequences", "continuous", "measures"} or Dataset
        Where mass may go. Under ``"continuous"`` it goes from the raw data, unclipped, to any
        inputs and targets in the box, and the loss is against unrounded targets: choose this for a
        statement about moves of real samples. At order 2 with fixed targets, inputs may leave the
        box too. The others start from the data rounded to the grid, and go to any pair of grid
        sequences; to any pair of quantized measures, which only tiny problems allow; or to the
        samples of a list of scenarios and of the data. With a linear path, what the box limits is
        not a moving target, but the residual that the path leaves of it at the sample.
    shift : optional
        Set by `from_shift`. The radius is then a multiple of the shift.

    Examples
    --------
    >>> WassersteinBall(0.03, label_weight=float("inf"))
    WassersteinBall(radius=0.03, label_weight=inf, order=1, support='sequences')
    """

    radius: float
    label_weight: float = 1.0
    order: int = 1
    support: Literal["sequences", "continuous", "measures"] | Dataset = "sequences"
    shift: Shift | None = None

    def __post_init__(self) -> None:
        radius = real_number(self.radius, "radius", infinite=True)
        weight = real_number(self.label_weight, "label_weight", positive=True, infinite=True)
        least, most = _LABEL_WEIGHTS
        if not (least <= weight <= most or weight == math.inf):
            raise InputError(
                f"label_weight={weight!r} is not allowed. Give a number from {least:g} to "
                f"{most:g}, or infinity to keep the targets fixed."
            )
        named = isinstance(self.support, str) and self.support in SUPPORTS
        if not (named or isinstance(self.support, Dataset)):
            shown = repr(self.support) if isinstance(self.support, str) else type(self.support)
            raise InputError(
                f"support={shown} is unknown. Give {', '.join(map(repr, SUPPORTS))}, or a "
                "Dataset of scenarios."
            )
        object.__setattr__(self, "radius", radius)
        object.__setattr__(self, "label_weight", weight)
        object.__setattr__(self, "order", int(one_of(self.order, "order", (1, 2))))
        if self.shift is not None:
            object.__setattr__(self, "shift", _checked_shift(self.shift))
            if (weight, self.order, self.support) != (math.inf, 2, "continuous"):
                raise InputError(
                    "The ball of a shift has order 2, fixed targets and the support 'continuous'. "
                    "Make it with WassersteinBall.from_shift, and change only its radius."
                )

    @classmethod
    def from_shift(cls, shift: ArrayLike | Mapping[str, float]) -> "WassersteinBall":
        """Return the ball of a shift whose size is given in the inputs' own units.

        It is the smallest ball of order 2 that holds every input that has a size off by that size
        at once: with ``k`` of them, ``(1/k) Σ_j mean(δ_j²) / size_j² ≤ 1``. So it covers an offset,
        a gain error or noise of that root mean square. It lies around the raw data, keeps the
        targets fixed, and is not cut off at the box. Its radius is 1, and multiplies the sizes.

        Parameters
        ----------
        shift : float, sequence of float, or dict
            One size for all inputs, one for each, or sizes by name. Inputs that are not named, or
            have the size 0, stay as they are. The size of a column that is ``known`` in advance
            is for its past and for its values ahead, which count as two inputs.

        Returns
        -------
        WassersteinBall

        Examples
        --------
        >>> WassersteinBall.from_shift({"valve": 0.5, "flow": 2})
        WassersteinBall.from_shift({'flow': 2.0, 'valve': 0.5})
        """
        return cls(1.0, math.inf, 2, "continuous", _checked_shift(shift))

    def __repr__(self) -> str:
        if self.shift is not None and self.radius == 1:
            return f"WassersteinBall.from_shift({_as_given(self.shift)!r})"
        shift = "" if self.shift is None else f", shift={_as_given(self.shift)!r}"
        return (
            f"WassersteinBall(radius={self.radius!r}, label_weight={self.label_weight!r}, "
            f"order={self.order}, support={self.support!r}{shift})"
        )

    @property
    def _seen(self) -> Seen:
        """The scenarios, if they steer training."""
        return (
            seen_by(self.support) if self.radius and isinstance(self.support, Dataset) else NOTHING
        )


def _checked_shift(given: Any) -> Shift:
    """Validate the sizes of a shift, and return them in a hashable form."""
    if (
        isinstance(given, tuple)
        and given
        and all(isinstance(one, tuple) and len(one) == 2 for one in given)
    ):
        given = dict(given)  # the form that a ball holds
    checked: Shift
    if hasattr(given, "items"):
        if not all(isinstance(name, str) for name, _ in given.items()):
            raise InputError(
                f"shift={dict(given)!r} has keys that are not names. Give sizes by the inputs' "
                "names, or a list with one size for each input."
            )
        named = {name: real_number(size, f"shift[{name!r}]") for name, size in given.items()}
        checked, sizes = tuple(sorted(named.items())), list(named.values())
    elif np.iterable(given) and not isinstance(given, str):
        sizes = [real_number(size, f"shift[{place}]") for place, size in enumerate(given)]
        checked = tuple(sizes)
    else:
        sizes = [checked := real_number(given, "shift")]
    if not any(sizes):
        raise InputError(f"shift={given!r} moves no input. Give at least one size above 0.")
    return checked


def _as_given(shift: Any) -> float | list[float] | dict[str, float]:
    """Return a ball's shift as `from_shift` takes it, which is also how JSON holds it."""
    if isinstance(shift, float):
        return shift
    return dict(shift) if isinstance(shift[0], tuple) else list(shift)


def shift_sizes(ball: WassersteinBall, subject: Dataset | Transformer | Problem) -> Floats:
    """Return the size of a shift ball for each input, in its own units, with shape (input_dim,).

    It is 0 for the inputs that stay, and is not multiplied by the radius. A single size is for all
    the inputs that a model or a problem has as `movable`.
    """
    own = (subject.data if isinstance(subject, Problem) else subject).input_names
    if isinstance(subject, Dataset):
        movable = np.ones(subject.x.shape[2], bool)
    else:
        movable = subject.movable[: setting_of(subject).input_dim]
    names, given = list(names_or_numbers(own, "x", len(movable))), _as_given(ball.shift)
    listed, (columns, sources) = ", ".join(map(repr, names)), input_columns(names)
    if isinstance(given, dict):
        spelling = {name_key(name): name for name in names}
        named = [name if name in names else spelling.get(name_key(name), name) for name in given]
        if unknown := [name for name in named if name not in names]:
            raise InputError(f"The shift names {unknown[0]!r}, but the inputs are {listed}.")
        if len(set(named)) < len(named):
            raise InputError(f"The shift names an input twice. Give each of {listed} one size.")
        by_name = dict(zip(named, given.values(), strict=True))
        own_or_column = zip(names, sources, strict=True)
        given = [by_name.get(name, by_name.get(columns[c], 0.0)) for name, c in own_or_column]
    elif isinstance(given, list) and len(given) == len(columns):
        given = [given[column] for column in sources]
    elif isinstance(given, list) and len(given) != len(names):
        raise InputError(
            f"The shift has {len(given)} sizes, but there are {len(names)} inputs: {listed}. Give "
            "one size for each, one for all, or sizes by name."
        )
    sizes = np.array(given) if isinstance(given, list) else given * (movable | ~movable.any())
    if len(held := np.flatnonzero(sizes * ~movable)):
        raise InputError(
            f"The shift moves {names[held[0]]!r}, which is not movable. Leave that input out of "
            "the shift, or make it movable."
        )
    return np.asarray(sizes, np.float64)


def is_quadratic(ball: WassersteinBall) -> bool:
    """Whether a ball has order 2, fixed targets and raw data, as those of shifts do."""
    return (ball.order, ball.label_weight, ball.support) == (2, math.inf, "continuous")


def input_units(ball: WassersteinBall, subject: Transformer | Problem) -> Floats:
    """Return the offset of each input alone, in its own units, that is a distance of 1."""
    if ball.shift is not None:
        sizes = shift_sizes(ball, subject)
        return sizes * math.sqrt(np.count_nonzero(sizes))
    setting = setting_of(subject)
    return np.asarray(setting.inputs.scale * setting.movable[: setting.input_dim])


def require_finite_moves(model: Transformer, ball: WassersteinBall) -> None:
    """Refuse a ball so large that a linear path, which no box cuts off, would overflow bounds."""
    farthest = float((input_units(ball, model) / setting_of(model).inputs.scale).max())
    if model.linear is not None and ball.radius * farthest > _LARGEST_MOVE:
        raise InputError(
            f"A linear path is unbounded, and so is its error in {ball!r}. Give a radius or a "
            f"shift of at most {_LARGEST_MOVE:g} in the units of the box."
        )


def budget_of(ball: WassersteinBall) -> float:
    """Return the transport budget ``ρ^p``: the most that moves may cost on average."""
    return float(min(ball.radius, _UNBOUNDED) ** ball.order)


def ground_cost(ball: WassersteinBall) -> GroundCost:
    return GroundCost(ball.label_weight, ball.order)


def shape_of(ball: WassersteinBall) -> WassersteinBall:
    """Return the ball at radius 0. One attack serves all balls that agree in this."""
    return replace(ball, radius=0.0)


def ball_record(ball: WassersteinBall) -> dict[str, Any]:
    """Return the ball as `Training` holds it."""
    record = {"radius": ball.radius, **ground_cost(ball)._asdict(), "support": kind_of(ball).name}
    return record if ball.shift is None else record | {"shift": _as_given(ball.shift)}


def kind_of(ball: WassersteinBall) -> type[Support]:
    """Return the class of the ball's support."""
    return Scenarios if isinstance(ball.support, Dataset) else SUPPORTS[ball.support]


def stays_open(setting: Setting, ball: WassersteinBall) -> bool:
    """Tell whether a model's worst case will only be bracketed, however long the attack runs."""
    relaxed = Sequences.is_relaxed(setting) or (kind_of(ball).raw and setting.linear is not None)
    return ball.radius > 0 and issubclass(kind_of(ball), Sequences) and relaxed


def support_around(data: Dataset, setting: Setting, ball: WassersteinBall) -> Support:
    """Return where the ball lets the data's mass go, or refuse a ball that cannot be honoured."""
    if ball.shift is not None:
        raise InputError(
            f"{ball!r} is not cut off at the box, so the search over policies does not cover it. "
            "Train with refine or robust_linear, or give a WassersteinBall with a radius."
        )
    if isinstance(ball.support, Dataset):
        return Scenarios(setting, data, ground_cost(ball), ball.support)
    return SUPPORTS[ball.support](setting, data, ground_cost(ball))


def checked_balls(balls: object) -> list[WassersteinBall]:
    """Return a nonempty collection of balls as a list."""
    try:
        given = list(balls)  # type: ignore[call-overload]
    except TypeError:
        given = [None]
    if not all(isinstance(ball, WassersteinBall) for ball in given):
        raise TypeError("balls must be a list of WassersteinBall, one for each radius.")
    if not given:
        raise InputError("balls is empty. Give at least one WassersteinBall.")
    return list(given)


_DISTANCE_SUPPORTS: tuple[Any, ...] = ("sequences", "continuous")


class RadiusUnits(NamedTuple):
    """What a radius of 1 pays for, in the user's units. See `radius_in_units`.

    Attributes
    ----------
    inputs : ndarray, shape (input_dim,)
        The shift of each input coordinate; 0 if it is not movable.
    targets : ndarray, shape (target_dim,)
        The shift of each target coordinate at label weight 1; 0 if it is not scored. Divide it by
        the label weight.
    """

    inputs: Floats
    targets: Floats


def radius_in_units(model: Transformer | Problem) -> RadiusUnits:
    """Say what one unit of radius is in the user's own units.

    A radius ``ρ`` pays for shifting one coordinate ``c`` of every token of every sample by
    ``ρ * inputs[c]``. At order 1 it pays equally for shifting a tenth of the samples ten times as
    far.

    Returns
    -------
    RadiusUnits

    Examples
    --------
    >>> from dro_transformer import make_task
    >>> radius_in_units(make_task("sunspots").problem).inputs
    array([100.])
    """
    setting = _setting_of(model)
    return RadiusUnits(
        setting.inputs.scale * setting.movable[: setting.input_dim],
        setting.targets.scale * setting.scored[: setting.target_dim],
    )


def dataset_distance(
    model: Transformer | Problem,
    first: Dataset,
    second: Dataset,
    *,
    label_weight: float = 1.0,
    order: int = 1,
    support: Literal["sequences", "continuous"] = "sequences",
) -> float:
    """Return the Wasserstein distance between two datasets, as the radius of a ball measures it.

    Two finite samples of one law are not at distance 0, so compare the result with the distance
    between two parts of unshifted data.

    Parameters
    ----------
    model : Transformer or Problem
        Gives the scaling, the grid and the position weight.
    first, second : Dataset
        The product of their sizes may be up to 2²⁵.
    label_weight, order
        As in `WassersteinBall`. With an infinite label weight the distance is infinite, unless
        both datasets have the same targets with the same weights.
    support : {"sequences", "continuous"}
        The ball to measure for. Under ``"sequences"`` both datasets are rounded to the grid first.

    Returns
    -------
    float
        The least radius whose ball around `first` holds `second`. If they differ in a coordinate
        that is not movable, no ball does: the distance is infinite, and a warning says why.

    Examples
    --------
    >>> from dro_transformer import ActionSet
    >>> first, second = Dataset([[[0.0]]], [[[0.0]]]), Dataset([[[0.32]]], [[[0.0]]])
    >>> problem = Problem(first, ActionSet.structured(1))
    >>> round(dataset_distance(problem, first, second), 9)
    0.3
    >>> dataset_distance(problem, first, second, support="continuous")
    0.32
    """
    setting = _setting_of(model)
    ball = WassersteinBall(0.0, label_weight, order, one_of(support, "support", _DISTANCE_SUPPORTS))
    first, second = instance_of(first, "first", Dataset), instance_of(second, "second", Dataset)
    require_table(len(first), len(second), "other samples", "Compare subsets of the datasets.")
    first, second = (
        by_names(one, model.input_names, model.target_names) for one in (first, second)
    )
    if kind_of(ball).raw:
        here, there = unclipped(setting, first), unclipped(setting, second)
    elif setting.linear is None:
        here, there = (setting.to_box(data).rounded(setting.grid) for data in (first, second))
    else:
        raise InputError("A linear path reads unrounded inputs. Give support='continuous'.")
    # Mass stays among the samples that agree in what cannot move, so each kind is a problem apart.
    fixed = np.concatenate([here.x, there.x]) * ~setting.movable + 0.0
    if (kinds := _balanced_kinds(fixed, here, there)) is None:
        names = names_or_numbers(first.input_names, "x", setting.input_dim)
        held = ", ".join(np.array(names)[~setting.movable[: setting.input_dim]])
        warn(
            f"The datasets differ in inputs that are not movable ({held}), so no ball around one "
            "holds the other, and their distance is infinite. Make those inputs movable."
        )
    elif not ground_cost(ball).moves_targets:
        counted = np.outer(setting.loss.masses > 0, setting.scored)
        targets = np.concatenate([here.y, there.y]) * counted + 0.0
        kinds = _balanced_kinds(np.stack([fixed, targets], axis=1), here, there)
    if kinds is None:
        return math.inf
    total, costs = 0.0, move_costs(setting, ground_cost(ball), here, there)
    for kind in np.unique(kinds[0][here.weights > 0]):
        rows, columns = kinds[0] == kind, kinds[1] == kind
        part = costs[np.ix_(rows, columns)]
        total += transport_cost(here.weights[rows], there.weights[columns], part)
    return float(total ** (1 / ball.order))


def _balanced_kinds(keys: Floats, first: Law, second: Law) -> list[Ids] | None:
    """Number the distinct keys of two laws' atoms, unless the laws differ in the mass of one."""
    distinct, kinds = distinct_rows(keys)
    parts = np.split(kinds, [len(first.weights)])
    here = np.bincount(parts[0], first.weights, len(distinct))
    there = np.bincount(parts[1], second.weights, len(distinct))
    return parts if np.allclose(here, there, rtol=1e-10, atol=0) else None


def _setting_of(model: Transformer | Problem) -> Setting:
    if not isinstance(model, Transformer | Problem):
        raise TypeError(
            f"model must be a Transformer or a Problem, but it is a {type(model).__name__}."
        )
    return setting_of(model)
