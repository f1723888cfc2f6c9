"""Distances between samples and between datasets, and what a radius means."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from dro_transformer._support import (
    Floats,
    Ids,
    InputError,
    distinct_rows,
    instance_of,
    one_of,
    warn,
)
from dro_transformer.control import Problem
from dro_transformer.data import Dataset, by_names
from dro_transformer.measures import Law, transport_cost
from dro_transformer.model import Setting, Transformer, setting_of
from dro_transformer.robust.ball import WassersteinBall, ground_cost, kind_of
from dro_transformer.robust.support import move_costs, require_table, unclipped
from dro_transformer.tables import names_or_numbers

_SUPPORTS: tuple[Any, ...] = ("sequences", "continuous")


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
    ball = WassersteinBall(0.0, label_weight, order, one_of(support, "support", _SUPPORTS))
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
