"""How well a model, or one of the baselines that a sceptic asks for, does on datasets."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import Floats, warn
from dro_transformer.data import Dataset
from dro_transformer.model import Predictor, Setting, Transformer, network_of, setting_of


@dataclass(frozen=True, kw_only=True)
class Scores:
    """A predictor's errors, by the name of the dataset.

    Attributes
    ----------
    risk : dict of str to float
        The quantized risk, in the units of the box, against targets rounded to the grid.
    rmse : dict of str to tuple of float
        The root mean squared error of each scored coordinate, in the user's units, against targets
        that are neither clipped nor rounded.
    """

    risk: dict[str, float]
    rmse: dict[str, tuple[float, ...]]

    def to_dict(self) -> dict[str, Any]:
        """Return the errors under keys such as ``test_risk``. The usual sets are None if absent."""
        names = dict.fromkeys(["train", "test", "shifted", *self.risk])
        risks = {f"{name}_risk": self.risk.get(name) for name in names}
        return risks | {f"{name}_rmse": self.rmse.get(name) for name in names}


def score(predict: Predictor, setting: Setting, datasets: Mapping[str, Dataset]) -> Scores:
    """Score every predictor alike: its outputs go to the grid, as a Transformer's do."""
    risk, rmse = {}, {}
    for name, data in datasets.items():
        outputs = predict(data.x)
        rounded = (
            setting.grid.quantize(setting.targets.to_box(v, quiet=True)) for v in (outputs, data.y)
        )
        risk[name] = float(data.weights @ setting.loss(next(rounded), next(rounded)))
        errors = (outputs - data.y)[..., setting.scored[: setting.target_dim]]
        # hypot cannot overflow, whatever the user's units.
        shares = np.sqrt(np.outer(data.weights, setting.base.loss.masses))[..., None]
        rmse[name] = tuple(np.hypot.reduce(abs(errors) * shares, axis=(0, 1)).tolist())
    return Scores(risk=risk, rmse=rmse)


def score_model(model: Transformer, datasets: Mapping[str, Dataset]) -> Scores:
    return score(partial(network_of(model).predict, quiet=True), setting_of(model), datasets)


def warn_of_clipping(setting: Setting, datasets: Mapping[str, Dataset]) -> None:
    """Say once for each dataset what `score` clips in silence."""
    for name, data in datasets.items():
        found = setting.inputs.describe_outside(data.x), setting.targets.describe_outside(data.y)
        if any(found):
            where = "the data" if name == "data" else f"the {name} data"
            warn(f"In {where}, {'; '.join(filter(None, found))}. Risks clip them.")


def fit_mean(data: Dataset) -> Predictor:
    """Predict the mean target at each position, whatever the input."""
    mean = np.tensordot(data.weights, data.y, axes=1)
    return lambda x: np.broadcast_to(mean, (len(x), *mean.shape))


def fit_least_squares(data: Dataset, causal: bool = False) -> Predictor:
    """Fit an affine map to the targets from all inputs or, if `causal`, from those up to each."""
    if causal:
        ends = range(1, data.x.shape[1] + 1)
        fits = [
            fit_least_squares(Dataset(data.x[:, :n], data.y[:, :n], data.weights)) for n in ends
        ]
        return lambda x: np.stack([fits[n - 1](x[:, :n])[:, -1] for n in ends], axis=1)
    x, y = data.x.reshape(len(data), -1), data.y.reshape(len(data), -1)
    centre, mean, roots = data.weights @ x, data.weights @ y, np.sqrt(data.weights)[:, None]
    ranges = np.ptp(x, axis=0)
    spread = np.where(ranges > 0, ranges, np.inf)  # a constant input gets no coefficient
    slopes = np.linalg.lstsq(roots * (x - centre) / spread, roots * (y - mean))[0]

    def predict(inputs: Floats) -> Floats:
        flat = (inputs.reshape(len(inputs), -1) - centre) / spread @ slopes + mean
        return np.asarray(flat.reshape(len(inputs), *data.y.shape[1:]))

    return predict
