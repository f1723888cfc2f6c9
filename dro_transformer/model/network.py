"""Forward passes, of our models and of others', with their losses and squared errors."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import (
    Bools,
    Floats,
    InputError,
    Ints,
    OutOfTime,
    compiling_for,
    finite_array,
    read_only,
    warn,
)
from dro_transformer.data import Dataset, column_indices
from dro_transformer.layers import Grid, Weights, from_levels, stacked, to_levels, with_dim
from dro_transformer.measures import rounded_targets
from dro_transformer.model.setting import Names, Setting, token_dim

if TYPE_CHECKING:
    from dro_transformer.layers.compiled import Layers

_CACHED_NUMBERS = 2**18  # in the largest array of one batch
_KERNEL_NUMBERS = 2**20  # from here on the kernel, which gives the same levels, repays its loading


@dataclass(frozen=True, eq=False)
class Network:
    """Layers with fixed weights in a setting, which is quantized or the base model's."""

    setting: Setting
    weights: Sequence[Weights]

    @cached_property
    def packed(self) -> "Layers":
        """The layers, ready for the kernels."""
        from dro_transformer.layers.compiled import pack

        return pack(self.setting.layer, stacked(self.weights))

    def flow(self, tokens: Floats) -> Iterator[Floats]:
        """Yield samples in the box before and after each layer."""
        layer = self.setting.layer
        return itertools.accumulate(self.weights, layer, initial=layer.settle(tokens))

    def outputs(self, tokens: Floats) -> Floats:
        """Map samples in the box through all layers."""
        setting, layer = self.setting, self.setting.layer
        attends = not all(weights.fixed_mixing for weights in self.weights)
        # Fixed mixing is a product of matrices, which NumPy does as fast as the kernel.
        if attends and layer.quantized and layer.has_kernels and tokens.size >= _KERNEL_NUMBERS:
            from dro_transformer.layers.compiled import advance, pack

            # NumPy does the work while the kernel is still being compiled.
            with suppress(OutOfTime), compiling_for(0.0):
                levels = to_levels(layer.grid, tokens)
                for weights in self.weights:
                    (levels,) = advance(pack(layer, stacked([weights])), levels)
                return from_levels(layer.grid, levels)
        per_head = max(setting.dim, 4 * setting.tokens * attends)  # scores take several arrays
        per_token = max(max(w.heads * per_head, len(w.b)) for w in self.weights)
        outputs, size = np.empty_like(tokens), _CACHED_NUMBERS // (setting.tokens * per_token) or 1
        for start in range(0, len(tokens), size):
            *_, outputs[start : start + size] = self.flow(tokens[start : start + size])
        return outputs

    @cached_property
    def constant(self) -> bool:
        """Whether the pattern of zeros in the weights cuts every path from inputs to outputs."""
        setting = self.setting
        varies = np.arange(setting.dim) < setting.input_dim
        for weights in self.weights:
            scores_vary = varies.any() and not weights.fixed_mixing
            mixed = weights.by_head[2].any(axis=0) @ (varies | scores_vary)
            fed = (weights.W != 0) @ ((weights.A != 0) @ varies)
            varies = mixed | fed | (varies & setting.residual)
        return not varies[: setting.target_dim].any()

    def predict(self, x: Floats, *, quiet: bool = False) -> Floats:
        """Map inputs to outputs in the user's units. Clipping warns, unless `quiet`.

        A causal model takes sequences of any length.
        """
        setting, length = self.setting, x.shape[1]
        if setting.layer.reads_only_past and length != setting.tokens:
            outputs = self._predict_by_windows(x)
        else:
            outputs = setting.predictions(x, self.outputs(setting.inputs.to_box(x, quiet=True)))
        if not quiet:
            self.warn_of_clipping(x)
        return outputs

    def _predict_by_windows(self, x: Floats) -> Floats:
        """Run a causal model on sequences of another length than its own: see `causal_windows`."""
        setting, (samples, length, _) = self.setting, x.shape
        windows = causal_windows(length, setting.tokens)
        outputs = np.empty((samples, length, setting.target_dim))
        outputs[:, : setting.tokens] = self.predict(x[:, windows[0]], quiet=True)[:, :length]
        later = np.arange(samples * (len(windows) - 1))
        for batch in setting.batches(len(later)):
            sample, window = np.divmod(later[batch], len(windows) - 1)
            steps = windows[window + 1]
            answers = self.predict(x[sample[:, None], steps], quiet=True)
            outputs[sample, steps[:, -1]] = answers[:, -1]
        return outputs

    def warn_of_clipping(self, x: Floats) -> None:
        """Warn if inputs lie outside the model's range, and that changes its outputs."""
        if self.constant or not (outside := self.setting.inputs.describe_range(x)):
            return
        if self.setting.linear is None:
            warn(f"{outside}, and were clipped.")
        else:
            warn(f"{outside}. Only the Transformer's correction saturates there.")

    def losses(self, data: Dataset, *, quiet: bool = False) -> Floats:
        """Return each sample's loss in the box. Clipping warns, unless `quiet`."""
        law = self.setting.to_box(data, quiet=quiet)
        if self.setting.linear is not None and not quiet:
            self.warn_of_clipping(data.x)
        return _losses(self.setting, self.outputs(law.x), law.y)


def causal_windows(length: int, tokens: int) -> Ints:
    """Return the steps, of shape (windows, tokens), on which a causal model runs for a sequence.

    The first window gives the first `tokens` outputs, and each later one gives its last. A short
    sequence is padded with its last step, which no earlier output sees.
    """
    starts = np.arange(max(length - tokens, 0) + 1)
    return np.asarray(np.minimum(starts[:, None] + np.arange(tokens), length - 1))


def _losses(setting: Setting, outputs: Floats, targets: Floats) -> Floats:
    """Return the loss of each output: against rounded targets, unless it is the base model's."""
    return setting.loss(
        outputs, rounded_targets(setting.grid, targets) if setting.quantized else targets
    )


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
        setting.require_squarable_errors()
        law = setting.to_box(data, quiet=True)
        outputs = network.outputs(law.x)
        errors = squared_errors(
            setting.predictions(data.x, outputs), data.y, scored_entries(setting)
        )
        losses = _losses(setting, outputs, law.y)
        known = latest[setting.quantized] = network, read_only(losses), read_only(errors)
    return known[1:]


def error_of_mean(data: Dataset, scored: Bools) -> float:
    """Return the least mean squared error of a prediction that ignores the input."""
    mean = np.tensordot(data.weights, data.y, axes=1)
    return float(data.weights @ squared_errors(mean, data.y, scored))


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
        edge = max(float(abs(side).max()) for data in datasets for side in (data.x, data.y)) or 1.0
        grid = with_dim(Grid(-edge, edge, 3), dim := token_dim(input_dim, target_dim, False))
        setting = Setting(
            tokens=tokens,
            input_dim=input_dim,
            target_dim=target_dim,
            position=False,
            grid=grid,
            beta=0.0,
            activation="relu",
            position_weight=5 * tokens**2 * dim * edge**2,  # which matches tokens by position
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
