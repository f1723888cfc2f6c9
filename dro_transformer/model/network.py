"""A model's forward pass, its losses in the box, and its errors in the user's units."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import Bools, Floats, Ints, OutOfTime, compiling_for, read_only, warn
from dro_transformer.data import Dataset
from dro_transformer.layers import Weights, from_levels, stacked, to_levels
from dro_transformer.measures import rounded_targets
from dro_transformer.model.setting import Setting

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
