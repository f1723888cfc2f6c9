"""The grid, actions and their families, and the layer."""

from dro_transformer.layers.actions import MAX_ACTIONS, ActionSet, action_set, family_of, weights_at
from dro_transformer.layers.activations import ACTIVATIONS
from dro_transformer.layers.factors import (
    Factors,
    distinct_count,
    distinct_scores,
    factors_of,
    hidden_units,
    neighbours,
)
from dro_transformer.layers.families import Family, Lattice, Listed, describe, restore, stacked
from dro_transformer.layers.grid import (
    MAX_LEVELS,
    MAX_MAGNITUDE,
    TIE_NUDGE,
    Grid,
    clip_to,
    from_levels,
    in_steps,
    to_levels,
    with_dim,
)
from dro_transformer.layers.intervals import image
from dro_transformer.layers.jacobian import Trace, backward, forward, summed_backward
from dro_transformer.layers.layer import Layer
from dro_transformer.layers.lipschitz import layer_constant, weight_constant
from dro_transformer.layers.packing import FastLayers, Layers, pack
from dro_transformer.layers.pullback import linearize
from dro_transformer.layers.rounding import round_off
from dro_transformer.layers.structured import linear_layers
from dro_transformer.layers.units import (
    HiddenUnits,
    digit_rows,
    multiset_count,
    multisets,
    place_values,
)
from dro_transformer.layers.weights import Weights, weight_shapes
