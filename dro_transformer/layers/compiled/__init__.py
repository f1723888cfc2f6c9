"""The compiled forms of the layer: levels, intervals and bound propagation. This loads numba."""

from dro_transformer.layers.compiled.duals import (
    MOST_PLACES,
    SHIFTS,
    Moves,
    WeightedValues,
    bound_weighted_mean,
    initial_multipliers,
)
from dro_transformer.layers.compiled.intervals import (
    TABLE,
    LastLayer,
    Scratch,
    enclose,
    new_scratch,
    tabulate,
)
from dro_transformer.layers.compiled.kernels import (
    COLUMNS,
    Workspace,
    advance,
    enclose_columns,
    move_columns,
    new_table,
    new_workspace,
)
from dro_transformer.layers.compiled.propagation import (
    PROPAGATION,
    AffineForms,
    Effort,
    pack_model,
    propagate_bounds,
)
from dro_transformer.layers.packing import ExactLayers, FastLayers, Layers, pack
