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
    ExactLayers,
    FastLayers,
    Layers,
    Workspace,
    advance,
    enclose_columns,
    move_columns,
    new_table,
    new_workspace,
    pack,
)
from dro_transformer.layers.compiled.propagation import (
    PROPAGATION,
    AffineForms,
    Effort,
    pack_model,
    propagate_bounds,
)
