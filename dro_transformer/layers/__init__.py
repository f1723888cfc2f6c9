"""The grid, actions and their families, and the layer."""

from dro_transformer.layers.actions import ActionSet
from dro_transformer.layers.families import (
    Family,
    Joined,
    Lattice,
    Listed,
    Product,
    describe,
    restore,
)
from dro_transformer.layers.grid import MAX_LEVELS, MAX_MAGNITUDE, TIE_NUDGE, Grid
from dro_transformer.layers.layer import ACTIVATIONS, Weights, activate, apply_layer, weight_shapes
from dro_transformer.layers.packing import FastLayers, Layers, pack
from dro_transformer.layers.structured import linear_layers
