"""A model as the mathematics sees it, without its history."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.data import Dataset
from dro_transformer.layers import Layers, Weights, from_levels, pack, stacked, to_levels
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
        if layer.quantized and layer.has_kernels and tokens.size >= _KERNEL_NUMBERS:
            from dro_transformer.layers.compiled import advance

            levels = to_levels(layer.grid, tokens)
            for weights in self.weights:
                (levels,) = advance(pack(layer, stacked([weights])), levels)
            return from_levels(layer.grid, levels)
        outputs = np.empty_like(tokens)
        for batch in self.setting.batches(len(tokens)):
            *_, outputs[batch] = self.flow(tokens[batch])
        return outputs

    def predict(self, x: Floats, *, quiet: bool = False) -> Floats:
        """Map inputs to outputs in the user's units. Clipping warns, unless `quiet`."""
        setting = self.setting
        return setting.targets.from_box(self.outputs(setting.inputs.to_box(x, quiet=quiet)))

    def losses(self, data: Dataset, *, quiet: bool = False) -> Floats:
        """Return each sample's loss. The quantized model's is against rounded targets."""
        setting = self.setting
        law = setting.to_box(data, quiet=quiet)
        return setting.loss(self.outputs(law.x), setting.layer.settle(law.y))
