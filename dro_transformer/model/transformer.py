"""The trained model and its risk."""

import io
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import Array, Floats, PathLike, instance_of, require_extra
from dro_transformer.data import Dataset, Seen, by_names, column_indices, seen_by, sequences
from dro_transformer.layers import Weights, stacked
from dro_transformer.model.file import (
    Calibration,
    Provenance,
    chosen_weights,
    read_model,
    write_model,
)
from dro_transformer.model.network import Network
from dro_transformer.model.setting import HasSetting, Names, Setting, setting_of

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False, repr=False)
class Transformer(HasSetting):
    """A Transformer with fixed weights, which alone defines its predictions and its loss.

    Get one from `Solution.model`, `Problem.model` or `load`. It has the attributes ``grid``,
    ``beta``, ``activation``, ``position_weight``, ``resolution``, ``scaling``, ``scored``,
    ``movable``, ``residual``, ``causal``, ``scored_tokens``, ``width`` and ``linear`` of its
    `Problem`.

    Attributes
    ----------
    weights : tuple of Weights
        The weights of each layer.
    provenance : Provenance
        What the model was chosen from, and with which data.
    input_names, target_names : tuple of str, or None
        The training data's names for its coordinates. Data with names is matched to them.
    calibration : Calibration or None
        What its prediction intervals are made from, if it has any.
    """

    _setting: Setting
    provenance: Provenance
    calibration: Calibration | None = None

    @cached_property
    def weights(self) -> tuple[Weights, ...]:
        return chosen_weights(self.provenance)

    def predict(self, x: ArrayLike | Dataset, *, quantized: bool = True) -> Floats:
        """Map inputs of shape (samples, tokens, dim) to outputs, both in the user's units.

        The Transformer clips inputs outside its trained range, with a warning; a linear path
        follows them. With ``quantized=False`` this is the base model, which rounds neither tokens
        nor masses.

        `x` may also be a `Dataset`, a DataFrame whose rows are the tokens of one sequence, or a
        list of such frames. Their columns are matched to `input_names`.

        A causal model takes sequences of any length. Past the trained length, each output is its
        last one on the latest window of that length.

        Returns
        -------
        ndarray, shape (samples, tokens, target_dim)

        Examples
        --------
        >>> import dro_transformer as dt
        >>> data = dt.Dataset([[[0.44]]], [[[0.1]]])
        >>> model = dt.Problem(data, dt.ActionSet(V=[[[0.5]]]), layers=1).model([0])
        >>> model.predict(data.x).round(9), model.predict(data.x, quantized=False).round(9)
        (array([[[0.2]]]), array([[[0.22]]]))
        """
        return network_of(self, quantized).predict(self._inputs(x))

    def flow(self, x: ArrayLike | Dataset, *, quantized: bool = True) -> Floats:
        """Return the tokens in the box before and after each layer.

        Returns
        -------
        ndarray, shape (layers + 1, samples, tokens, dim)

        Examples
        --------
        >>> import dro_transformer as dt
        >>> data = dt.Dataset([[[0.44]]], [[[0.1]]])
        >>> model = dt.Problem(data, dt.ActionSet(V=[[[0.5]]]), layers=1).model([0])
        >>> model.flow(data.x).round(9).ravel()
        array([0.4, 0.2])
        """
        network, inputs = network_of(self, quantized), self._inputs(x)
        tokens = self._setting.inputs.to_box(inputs, quiet=True)
        network.warn_of_clipping(inputs)
        return np.stack(list(network.flow(tokens)))

    def attention(self, x: ArrayLike | Dataset, *, quantized: bool = True) -> Floats:
        """Return the share of its attention that each token gives to each, in every layer.

        Returns
        -------
        ndarray, shape (layers, samples, heads, tokens, tokens)
            Each row, along the last axis, sums to 1.

        Examples
        --------
        >>> from dro_transformer import ActionSet, Problem
        >>> data = Dataset(*np.zeros((2, 1, 2, 1)))
        >>> model = Problem(data, ActionSet(V=[[[1.0]]]), 1, causal=True).model([0])
        >>> model.attention(data.x)[0, 0, 0].tolist()
        [[1.0, 0.0], [0.5, 0.5]]
        """
        tokens, weights = self.flow(x, quantized=quantized)[:-1], stacked(self.weights)
        Q, K, V = weights.by_head
        bias = weights.position_bias
        bias = None if bias is None else bias.reshape(*V.shape[:2], -1)
        each = weights._replace(Q=Q, K=K, V=V, position_bias=bias).map(lambda w: w[:, None])
        shares: Floats = setting_of(self, quantized).layer.attention(tokens, each)
        return np.asarray(shares / shares.sum(axis=-1, keepdims=True))

    def save(self, path: PathLike) -> None:
        """Write the model to an ``.npz`` file, which every later release can read."""
        write_model(path, self._setting, self.provenance, self.calibration)

    @classmethod
    def load(cls, path: PathLike) -> "Transformer":
        """Read a model that `save` wrote.

        Returns
        -------
        Transformer
        """
        return cls(*read_model(path))

    def to_torch(self, *, quantized: bool = True) -> "torch.nn.Module":
        """Return an ordinary float64 module with the outputs of `predict`.

        It sums in torch's order. So where a value lies within round-off of a border between two
        levels, it may round to the other one, and differently for another order of the tokens.
        Bounds are proved for `predict`. Only the base model, ``quantized=False``, has useful
        gradients.

        Returns
        -------
        torch.nn.Module
            It maps tensors of shape (..., tokens, dim), in the user's units.
        """
        require_extra("torch", "Exporting a model")
        from dro_transformer.model.export import TorchTransformer

        return TorchTransformer(network_of(self, quantized))

    def _inputs(self, x: Any) -> Floats:
        """Return `x` as checked sequences, with any named columns in the model's order."""
        if isinstance(x, Dataset):
            return by_names(x, self.input_names, None).x
        frames = [x] if hasattr(x, "columns") else x
        if isinstance(frames, list | tuple) and all(hasattr(one, "columns") for one in frames):
            x = [_named_columns(frame, self.input_names) for frame in frames]
        return sequences(x, "x")

    def __repr__(self) -> str:
        tokens, dim = self._setting.tokens, self._setting.dim
        return f"<Transformer of {len(self.weights)} layers, {tokens=}, {dim=}>"


def _named_columns(frame: Any, names: Names) -> Array:
    """Return the values of a DataFrame's columns that have these `names`, in that order."""
    own = list(map(str, frame.columns))
    return np.asarray(frame)[:, column_indices(own, names, len(own), "inputs")]


def model_to_bytes(model: Transformer) -> bytes:
    """Return the content of a model's file."""
    write_model(stream := io.BytesIO(), setting_of(model), model.provenance, model.calibration)
    return stream.getvalue()


def model_from_bytes(content: bytes) -> Transformer:
    return Transformer(*read_model(io.BytesIO(content)))


def network_of(model: Transformer, quantized: bool = True) -> Network:
    """Return the forward pass of a model, or of its base model."""
    return Network(setting_of(model, quantized), model.weights)


def with_provenance(model: Transformer, **changes: Any) -> Transformer:
    return replace(model, provenance=replace(model.provenance, **changes))


def having_seen(model: Transformer, seen: Seen) -> Transformer:
    """Record that more data steered the choice of a model, so that it is no hold-out."""
    return with_provenance(model, _seen=seen_by(model.provenance) | seen)


def risk(model: Transformer, data: Dataset, *, quantized: bool = True) -> float:
    """Return the weighted mean of the loss ``W_λ(output, target)²``, in the units of the box.

    Inputs and targets are rounded to the grid, and clipped with a warning if they lie outside the
    model's range. With ``quantized=False`` this is the risk of the base model, on unrounded data.
    With a linear path the targets are the residuals that it leaves, which are never clipped.
    Named columns are matched to the model's.

    Returns
    -------
    float

    Examples
    --------
    >>> import dro_transformer as dt
    >>> data = dt.Dataset([[[0.44]]], [[[0.1]]])
    >>> model = dt.Problem(data, dt.ActionSet(V=[[[0.5]]]), layers=1).model([0])
    >>> round(dt.risk(model, data), 9)
    0.01
    """
    model, data = instance_of(model, "model", Transformer), instance_of(data, "data", Dataset)
    data = by_names(data, model.input_names, model.target_names)
    return float(data.weights @ network_of(model, quantized).losses(data))
