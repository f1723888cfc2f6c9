"""``c_max``: how large a loss can be. It depends on the weights and the box, never on samples."""

import numpy as np

from dro_transformer._support import Floats
from dro_transformer.layers import image
from dro_transformer.model import Transformer, setting_of


def output_box(model: Transformer, quantized: bool) -> tuple[Floats, Floats]:
    """Return the corners of a box that holds every output token, whatever the input."""
    setting = setting_of(model, quantized)
    layer, grid = setting.layer, setting.grid
    filler, free = setting.inputs.filler, np.arange(setting.dim) < setting.input_dim
    low = layer.settle(np.where(free, grid.low, filler.min(axis=0)))
    high = layer.settle(np.where(free, grid.high, filler.max(axis=0)))
    for weights in model.weights:
        low, high = image(layer, weights, low, high)
    return low, high


def largest_model_loss(model: Transformer, quantized: bool) -> float:
    """Bound one model's loss on sequences, in the units of the box."""
    return setting_of(model, quantized).loss.largest(*output_box(model, quantized))
