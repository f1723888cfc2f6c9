"""Models that are not ours: functions, torch modules and scikit-learn estimators."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dro_transformer._support import Floats, InputError, finite_array
from dro_transformer.data import Dataset, column_indices
from dro_transformer.layers import Grid, with_dim
from dro_transformer.model.network import Network
from dro_transformer.model.setting import Names, Setting, token_dim

Predictor = Callable[[Floats], Floats]  # from inputs to outputs, both in the user's units


def as_predictor(subject: object, input_names: Names = None) -> Predictor:
    """Return a model as a function between arrays of shape (samples, tokens, dim).

    An estimator that was fitted on a table gets one row for each sample: see `as_table`. A torch
    module runs in evaluation mode, and is left as it was. Flat outputs are cut into tokens, and one
    value for each sample is given to all of its tokens.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(subject, torch.nn.Module):
        call = partial(_run_module, subject)
    elif hasattr(subject, "predict"):
        call = partial(_run_estimator, subject, input_names)
    elif callable(subject):
        call = partial(subject)
    else:
        raise TypeError(
            "The model must be a Transformer, a function, a torch module or an estimator, but it "
            f"is a {type(subject).__name__}."
        )

    def predict(x: Floats) -> Floats:
        outputs, (samples, tokens, _) = finite_array(call(x.copy()), "The model's output"), x.shape
        if outputs.shape in ((samples,), (samples, 1)):
            return np.repeat(outputs.reshape(samples, 1, 1), tokens, axis=1)
        flat = outputs.ndim == 2 and len(outputs) == samples and outputs.shape[1] % tokens == 0
        if not flat and (outputs.ndim != 3 or outputs.shape[:2] != x.shape[:2]):
            raise InputError(
                f"The model's output has shape {outputs.shape} for inputs of shape {x.shape}. Let "
                f"it have the shape ({samples}, {tokens}, dim), or one row for each sample."
            )
        return outputs.reshape(samples, tokens, -1)

    return predict


def _run_module(module: Any, x: Floats) -> Any:
    """Apply a torch module in evaluation mode, in the dtype and on the device of its weights."""
    import torch

    held = itertools.chain(module.parameters(), module.buffers())
    like = next((t for t in held if t.is_floating_point()), torch.zeros((), dtype=torch.float64))
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            # Some devices have no float64, so outputs move to the host before they are widened.
            return module.eval()(torch.from_numpy(x).to(like)).cpu().double().numpy()
    finally:
        for part, training in modes.items():
            part.training = training


def _run_estimator(estimator: Any, input_names: Names, x: Floats) -> Any:
    """Call `predict`, on a table if the estimator was fitted on one."""
    named = hasattr(estimator, "feature_names_in_")
    from_table = named or getattr(estimator, "n_features_in_", None) == x[0].size
    return estimator.predict(as_table(estimator, x, input_names) if from_table else x)


def as_table(estimator: Any, x: Floats, input_names: Names) -> Any:
    """Return sequences as one row each, in a DataFrame if the estimator knows its columns' names.

    With one token a sample, those are matched to `input_names`. With more, they are taken to be in
    the order of a flattened sequence.
    """
    rows, wanted = x.reshape(len(x), -1), getattr(estimator, "feature_names_in_", None)
    if wanted is None:
        return rows
    import pandas as pd

    own = input_names if x.shape[1] == 1 else None
    rows = rows[:, column_indices(own, list(wanted), rows.shape[1], "inputs")]
    if rows.shape[1] != len(wanted):
        raise InputError(
            f"The model was fitted on {len(wanted)} columns, but a sample has {rows.shape[1]} "
            "inputs. Give data that the model was made for."
        )
    return pd.DataFrame(rows, columns=wanted)


@dataclass(frozen=True, eq=False)
class ForeignNetwork(Network):
    """A predictor in a box that only holds its data: nothing is scaled, rounded or clipped."""

    function: Predictor

    @classmethod
    def around(cls, subject: object, datasets: Sequence[Dataset]) -> "ForeignNetwork":
        """Wrap a model in a box that holds all the `datasets`. The first gives sizes and names."""
        (_, tokens, input_dim), target_dim = datasets[0].x.shape, datasets[0].y.shape[2]
        reach = max(float(abs(side).max()) for data in datasets for side in (data.x, data.y)) or 1.0
        grid = with_dim(Grid(-reach, reach, 3), dim := token_dim(input_dim, target_dim, False))
        setting = Setting(
            tokens=tokens,
            input_dim=input_dim,
            target_dim=target_dim,
            position=False,
            grid=grid,
            beta=0.0,
            activation="relu",
            position_weight=5 * tokens**2 * dim * reach**2,  # which matches tokens by position
            resolution=tokens,
            scaling=None,
            scored=np.arange(dim) < target_dim,
            movable=np.arange(dim) < input_dim,
            scored_tokens=np.arange(tokens) == tokens - 1 if datasets[0].one_target else None,
            input_names=datasets[0].input_names,
            target_names=datasets[0].target_names,
        )
        return cls(setting.base, (), as_predictor(subject, datasets[0].input_names))

    def outputs(self, tokens: Floats) -> Floats:
        setting = self.setting
        outputs = self.function(tokens[..., : setting.input_dim])
        if outputs.shape[2] != setting.target_dim:
            raise InputError(
                f"The model's outputs have {outputs.shape[2]} coordinates, but the targets have "
                f"{setting.target_dim}. Give data that the model was made for."
            )
        return np.pad(outputs, ((0, 0), (0, 0), (0, setting.dim - setting.target_dim)))
