"""Squared errors as a user measures them: in their own units, against the targets as given."""

import numpy as np

from dro_transformer._support import Bools, Floats
from dro_transformer.data import Dataset
from dro_transformer.model.network import Network
from dro_transformer.model.setting import Setting


def scored_entries(setting: Setting) -> Bools:
    """Return which entries of a target count, with shape (tokens, target_dim)."""
    return np.outer(setting.loss.scored_tokens, setting.scored[: setting.target_dim])


def squared_errors(outputs: Floats, targets: Floats, scored: Bools) -> Floats:
    """Return each sample's mean squared error over its scored entries. It may overflow to inf."""
    with np.errstate(over="ignore"):
        return np.asarray(((outputs - targets)[..., scored] ** 2).mean(axis=-1))


def losses_and_errors(network: Network, data: Dataset) -> tuple[Floats, Floats]:
    """Return each sample's loss in the box and its squared error, from one silent forward pass."""
    setting = network.setting
    law = setting.to_box(data, quiet=True)
    outputs = network.outputs(law.x)
    errors = squared_errors(setting.targets.from_box(outputs), data.y, scored_entries(setting))
    return setting.loss(outputs, setting.layer.settle(law.y)), errors


def error_of_mean(data: Dataset, scored: Bools) -> float:
    """Return the least mean squared error of a prediction that ignores the input."""
    mean = np.tensordot(data.weights, data.y, axes=1)
    return float(data.weights @ squared_errors(mean, data.y, scored))
