"""A model's forward pass, its losses in the box, and its errors in the user's units."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from dro_transformer._support import Bools, Floats, Ints, read_only, warn
from dro_transformer.data import Dataset
from dro_transformer.layers import Layers, Weights, from_levels, pack, stacked, to_levels
from dro_transformer.measures import rounded_targets
from dro_transformer.model.setting import Setting

_KERNEL_NUMBERS = 2**20  # from here on the kernel, which gives the same levels, repays its loading


@dataclass(frozen=True, eq=False)
class Network:
    """Layers with fixed weights in a setting, which is quantized or the base model's."""

    setting: Setting
    weights: Sequence[Weights]

    @cached_property
    def packed(self) -> Layers:
        """The layers, ready for the kernels."""
        return pack(self.setting.layer, stacked(self.weights))

    def flow(self, tokens: Floats) -> Iterator[Floats]:
        """Yield samples in the box before and after each layer."""
        layer = self.setting.layer
        return itertools.accumulate(self.weights, layer, initial=layer.settle(tokens))

    def outputs(self, tokens: Floats) -> Floats:
        """Map samples in the box through all layers."""
        layer = self.setting.layer
        # A model with a linear path is trained without the compiler, and predicts without it too.
        compiled = layer.quantized and layer.has_kernels and self.setting.linear is None
        if compiled and tokens.size >= _KERNEL_NUMBERS:
            from dro_transformer.layers.compiled import advance

            levels = to_levels(layer.grid, tokens)
            for weights in self.weights:
                (levels,) = advance(pack(layer, stacked([weights])), levels)
            return from_levels(layer.grid, levels)
        outputs = np.empty_like(tokens)
        for batch in self.setting.batches(len(tokens)):
            *_, outputs[batch] = self.flow(tokens[batch])
        return outputs

    @cached_property
    def constant(self) -> bool:
        """Whether the pattern of zeros in the weights cuts every path from inputs to outputs."""
        setting = self.setting
        varies = np.arange(setting.dim) < setting.input_dim
        for weights in self.weights:
            Q, K, V = (part != 0 for part in weights.by_head)
            scores_vary = varies.any() and Q.any() and K.any()
            mixed = V.any(axis=0) @ (varies | scores_vary)
            fed = (weights.W != 0) @ ((weights.A != 0) @ varies)
            varies = mixed | fed | (varies & setting.residual)
        return not varies[: setting.target_dim].any()

    def predict(self, x: Floats, *, quiet: bool = False) -> Floats:
        """Map inputs to outputs in the user's units. Clipping warns, unless `quiet`.

        A causal model takes sequences of any length.
        """
        setting, (samples, length, _) = self.setting, x.shape
        if not setting.causal or length == setting.tokens:
            if not quiet:
                self.warn_of_clipping(x)
            return setting.predictions(x, self.outputs(setting.inputs.to_box(x, quiet=True)))
        windows = causal_windows(length, setting.tokens)
        outputs = np.empty((samples, length, setting.target_dim))
        outputs[:, : setting.tokens] = self.predict(x[:, windows[0]], quiet=True)[:, :length]
        later = np.arange(samples * (len(windows) - 1))
        for batch in setting.batches(len(later)):
            sample, window = np.divmod(later[batch], len(windows) - 1)
            steps = windows[window + 1]
            answers = self.predict(x[sample[:, None], steps], quiet=True)
            outputs[sample, steps[:, -1]] = answers[:, -1]
        if not quiet:
            self.warn_of_clipping(x)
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
    return np.minimum(starts[:, None] + np.arange(tokens), length - 1)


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
