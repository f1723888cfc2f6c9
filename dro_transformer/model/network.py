"""A model as the mathematics sees it, without its history."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.data import Dataset
from dro_transformer.layers import Layers, Weights, pack, stacked
from dro_transformer.model.setting import Setting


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
