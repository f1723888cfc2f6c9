"""The trained model and its risk."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Floats, PathLike, Seen, instance_of, require_extra
from dro_transformer.data import Dataset, sequences
from dro_transformer.layers import Weights
from dro_transformer.model.file import read_model, write_model
from dro_transformer.model.provenance import Provenance
from dro_transformer.model.setting import HasSetting, Setting

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, repr=False)
class Transformer(HasSetting):
    """A Transformer with fixed weights, which alone defines its predictions and its loss.

    Get one from `Solution.model`, `Problem.model` or `load`. It has the attributes ``grid``,
    ``beta``, ``activation``, ``position_weight``, ``resolution``, ``scaling``, ``scored`` and
    ``movable`` of its `Problem`.

    Attributes
    ----------
    provenance : Provenance
        What the model was chosen from, and with which data.
    input_names, target_names : tuple of str, or None
        The training data's names for its coordinates.
    """

    _setting: Setting
    provenance: Provenance
    input_names: tuple[str, ...] | None
    target_names: tuple[str, ...] | None

    @cached_property
    def weights(self) -> tuple[Weights, ...]:
        """The weights of each layer."""
        chosen = zip(self.provenance.action_sets, self.provenance.policy, strict=True)
        return tuple(actions[index] for actions, index in chosen)

    def predict(self, x: ArrayLike, *, quantized: bool = True) -> Floats:
        """Map inputs of shape (samples, tokens, dim) to outputs, both in the user's units.

        Inputs outside the trained range are clipped, with a warning. With ``quantized=False`` this
        is the base model, which rounds neither tokens nor masses.
        """
        tokens = self._setting.inputs.to_box(sequences(x, "x"))
        return self._setting.targets.from_box(self._outputs(tokens, quantized))

    def flow(self, x: ArrayLike, *, quantized: bool = True) -> Floats:
        """Return the tokens in the box before and after each layer.

        The result has shape (layers + 1, samples, tokens, dim).
        """
        tokens = self._setting.inputs.to_box(sequences(x, "x"))
        states = [self.grid.quantize(tokens) if quantized else tokens]
        for weights in self.weights:
            states.append(self._setting.layer(states[-1], weights, quantized))
        return np.stack(states)

    def save(self, path: PathLike) -> None:
        """Write the model to an ``.npz`` file, which every later release can read."""
        write_model(path, self._setting, self.provenance, self.input_names, self.target_names)

    @classmethod
    def load(cls, path: PathLike) -> "Transformer":
        """Read a model that `save` wrote."""
        return cls(*read_model(path))

    def to_torch(self, *, quantized: bool = True) -> "torch.nn.Module":
        """Return an ordinary float64 module with the outputs of `predict`.

        Only the base model, ``quantized=False``, has useful gradients.
        """
        require_extra("torch", "Exporting a model")
        from dro_transformer.model.export import TorchTransformer

        return TorchTransformer(self._setting, self.weights, quantized)

    def __repr__(self) -> str:
        tokens, dim = self._setting.tokens, self._setting.dim
        return f"<Transformer of {len(self.weights)} layers, {tokens=}, {dim=}>"

    def _with_provenance(self, **changes: Any) -> "Transformer":
        return replace(self, provenance=replace(self.provenance, **changes))

    def _having_seen(self, seen: Seen) -> "Transformer":
        return self._with_provenance(_seen=self.provenance._seen | seen)

    def _outputs(self, tokens: Floats, quantized: bool = True) -> Floats:
        return self._setting.outputs(tokens, self.weights, quantized)

    def _losses(self, data: Dataset, quantized: bool = True, *, quiet: bool = False) -> Floats:
        """Return each sample's loss. Clipping warns, unless `quiet`."""
        setting = self._setting
        x, y = (
            setting.inputs.to_box(data.x, quiet=quiet),
            setting.targets.to_box(data.y, quiet=quiet),
        )
        targets = self.grid.quantize(y) if quantized else y
        return setting.loss(self._outputs(x, quantized), targets, quantized)


def risk(model: Transformer, data: Dataset, *, quantized: bool = True) -> float:
    """Return the weighted mean of the loss ``W_λ(output, target)²``, in the units of the box.

    Values outside the model's range are clipped, with a warning. With ``quantized=False`` this is
    the risk of the base model, on data that is not quantized either.
    """
    model, data = instance_of(model, "model", Transformer), instance_of(data, "data", Dataset)
    return float(data.weights @ model._losses(data, quantized))
