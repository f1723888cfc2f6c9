"""The error of each quantizer on some data, beside its bound."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dro_transformer._support import Floats, instance_of, whole_number
from dro_transformer.certificates.constants.geometry import Geometry
from dro_transformer.certificates.constants.lipschitz import constants_of, own_actions
from dro_transformer.data import Dataset
from dro_transformer.layers import MAX_LEVELS, Lattice, Weights
from dro_transformer.measures import transport_cost
from dro_transformer.model import Network, Setting, Transformer, network_of, setting_of


@dataclass(frozen=True)
class QuantizationError:
    """The largest error that was `measured` on the data, and the `bound` that holds on all data."""

    measured: float
    bound: float


def quantization_errors(
    model: Transformer, data: Dataset, *, action_levels: int = 21
) -> dict[str, QuantizationError]:
    """Measure what each quantizer does to a model on some data.

    Parameters
    ----------
    model : Transformer
    data : Dataset
        Of the shape (samples, tokens, dim) that the model takes.
    action_levels : int
        The action quantizer rounds each entry of the model's weights to this many evenly spaced
        values, between plus and minus the largest entry of its layer.

    Returns
    -------
    dict of str to QuantizationError
        ``"state"``: how far the grid moves a token of the inputs, the targets or any layer
        (``ε_s``). ``"measure"``: how far rounding the masses moves a sequence (``ε_m``).
        ``"loss"``: how far both move the loss (``η``). ``"action"``: how far the lattice moves a
        layer's weights (``ε_a``). ``"action_loss"``: how far that moves the base loss (``η_a``).

    Examples
    --------
    >>> from dro_transformer import make_task
    >>> task = make_task("attention", actions=3)
    >>> error = quantization_errors(task.problem.model([0, 1]), task.test)["state"]
    >>> error.measured <= error.bound, round(error.bound, 4)
    (True, 0.0707)
    """
    model, data = instance_of(model, "model", Transformer), instance_of(data, "data", Dataset)
    action_levels = whole_number(action_levels, "action_levels", least=2, most=MAX_LEVELS)
    setting = setting_of(model)
    constants = constants_of(Geometry(setting), own_actions(model))
    x, y = setting.inputs.to_box(data.x), setting.targets.to_box(data.y)
    base = network_of(model, quantized=False).losses(data, quiet=True)
    loss_error = float(abs(network_of(model).losses(data, quiet=True) - base).max())
    measure_error = _mass_error(setting, np.concatenate([x, y])) if constants.measure_error else 0.0
    state_error = max(_state_error(model, x[part], y[part]) for part in setting.batches(len(data)))
    return {
        "state": QuantizationError(state_error, constants.state_error),
        "measure": QuantizationError(measure_error, constants.measure_error),
        "loss": QuantizationError(loss_error, constants.quantization_error),
        **_action_errors(model, data, base, action_levels),
    }


def _state_error(model: Transformer, x: Floats, y: Floats) -> float:
    grid, unrounded = model.grid, [y, x]
    layer = replace(setting_of(model).layer, quantized=False)
    for weights in model.weights:
        unrounded.append(layer(grid.quantize(unrounded[-1]), weights))
    return max(float(np.linalg.norm(t - grid.quantize(t), axis=-1).max()) for t in unrounded)


def _mass_error(setting: Setting, sequences: Floats) -> float:
    equal, rounded = setting.base.metric.masses, setting.metric.masses
    costs = (((s[:, None] - s) ** 2).sum(axis=-1) + setting.metric.travel for s in sequences)
    return math.sqrt(max(transport_cost(equal, rounded, cost) for cost in costs))


def _action_errors(
    model: Transformer, data: Dataset, base_losses: Floats, levels: int
) -> dict[str, QuantizationError]:
    lattices, rounded, distances = [], [], []
    for family, weights in zip(own_actions(model), model.weights, strict=True):
        scale = max(float(abs(weight).max()) for weight in weights)
        step = 2 * scale / (levels - 1) or 1.0
        nearest = Weights(*(np.round((weight + scale) / step) * step - scale for weight in weights))
        lattices.append(Lattice(family.widths, levels, scale, family.heads))
        rounded.append(nearest)
        distances.append(math.hypot(*map(np.linalg.norm, map(np.subtract, nearest, weights))))
    moved = Network(setting_of(model).base, rounded)
    loss_error = abs(moved.losses(data, quiet=True) - base_losses).max()
    loss_bound = constants_of(Geometry(setting_of(model)), lattices).action_error
    assert loss_bound is not None
    return {
        "action": QuantizationError(max(distances), max(one.covering_radius for one in lattices)),
        "action_loss": QuantizationError(float(loss_error), loss_bound),
    }
