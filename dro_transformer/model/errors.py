"""Squared errors as a user measures them: in their own units, against the targets as given."""

from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import Bools, Floats, read_only
from dro_transformer.data import Dataset
from dro_transformer.model.network import Network
from dro_transformer.model.setting import Setting

# The last pass of a quantized and of a base model over each dataset: certificates repeat them.
_latest: WeakKeyDictionary[Dataset, dict[bool, tuple[Network, Floats, Floats]]] = (
    WeakKeyDictionary()
)


def scored_entries(setting: Setting) -> Bools:
    """Return which entries of a target count, with shape (tokens, target_dim)."""
    return np.outer(setting.loss.scored_tokens, setting.scored[: setting.target_dim])


def squared_errors(outputs: Floats, targets: Floats, scored: Bools) -> Floats:
    """Return each sample's mean squared error over its scored entries. It may overflow to inf."""
    with np.errstate(over="ignore"):
        return np.asarray(((outputs - targets)[..., scored] ** 2).mean(axis=-1))


def losses_and_errors(network: Network, data: Dataset) -> tuple[Floats, Floats]:
    """Return each sample's loss in the box and its squared error, from one silent forward pass."""
    setting, latest = network.setting, _latest.setdefault(data, {})
    known = latest.get(setting.quantized)
    if known is None or known[0].setting is not setting or known[0].weights is not network.weights:
        law = setting.to_box(data, quiet=True)
        outputs = network.outputs(law.x)
        errors = squared_errors(setting.targets.from_box(outputs), data.y, scored_entries(setting))
        losses = setting.loss(outputs, setting.layer.settle(law.y))
        known = latest[setting.quantized] = network, read_only(losses), read_only(errors)
    return known[1:]


def error_of_mean(data: Dataset, scored: Bools) -> float:
    """Return the least mean squared error of a prediction that ignores the input."""
    mean = np.tensordot(data.weights, data.y, axes=1)
    return float(data.weights @ squared_errors(mean, data.y, scored))
