"""Distances between samples and between datasets, and what a radius means."""

import math
from typing import NamedTuple

import numpy as np

from dro_transformer._support import Floats, instance_of
from dro_transformer.control import Problem
from dro_transformer.data import Dataset
from dro_transformer.measures import transport_cost
from dro_transformer.model import Setting, Transformer, setting_of
from dro_transformer.robust.ball import WassersteinBall, ground_cost
from dro_transformer.robust.costs import move_costs
from dro_transformer.robust.limits import require_table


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
) -> float:
    """Return the Wasserstein distance between two datasets, as the radius of a ball measures it.

    Both are quantized as `model` would. Two finite samples of one law are not at distance 0, so
    compare the result with the distance between two parts of unshifted data.

    Parameters
    ----------
    model : Transformer or Problem
        Gives the scaling, the grid and the position weight.
    first, second : Dataset
        The product of their sizes may be up to 2²⁵.
    label_weight, order
        As in `WassersteinBall`. With an infinite label weight the distance is infinite, unless
        both datasets have the same targets with the same weights.
    """
    setting, ball = _setting_of(model), WassersteinBall(0.0, label_weight, order)
    first, second = instance_of(first, "first", Dataset), instance_of(second, "second", Dataset)
    require_table(len(first), len(second), "other samples", "Compare subsets of the datasets.")
    here, there = (setting.to_box(data).levels(setting.grid) for data in (first, second))
    costs = move_costs(setting, ground_cost(ball), here, there)
    if ground_cost(ball).moves_targets:
        return float(transport_cost(first.weights, second.weights, costs) ** (1 / ball.order))
    # Mass stays among the samples with one target, so each target is a problem of its own.
    total, allowed = 0.0, np.isfinite(costs)
    for there_too in np.unique(allowed, axis=0):
        here_too = (allowed == there_too).all(axis=1)
        source, target = first.weights[here_too], second.weights[there_too]
        if abs(source.sum() - target.sum()) > 1e-12:
            return math.inf
        if min(source.sum(), target.sum()) > 0:
            total += transport_cost(source, target, costs[np.ix_(here_too, there_too)])
    return float(total ** (1 / ball.order))


def _setting_of(model: Transformer | Problem) -> Setting:
    if not isinstance(model, Transformer | Problem):
        raise TypeError(
            f"model must be a Transformer or a Problem, but it is a {type(model).__name__}."
        )
    return setting_of(model)
