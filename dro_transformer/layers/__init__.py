"""The grid, the weights and finite sets of them, and the layer in each of its forms.

`layer.py` defines what a layer computes. `jacobian.py` has its derivatives, `bounds.py` its range
and Lipschitz constants, and `compiled/` its kernels. `factors.py` drops repeated actions.
"""

from dro_transformer.layers.actions import (
    MAX_ACTIONS,
    ActionSet,
    action_set,
    family_of,
    linear_layers,
    weights_at,
)
from dro_transformer.layers.bounds import image, layer_constant, weight_constant
from dro_transformer.layers.factors import (
    Factors,
    HiddenUnits,
    digit_rows,
    distinct_count,
    distinct_scores,
    factors_of,
    hidden_units,
    merging_margin,
    multiset_count,
    multisets,
    near_border,
    neighbours,
    place_values,
)
from dro_transformer.layers.families import (
    Family,
    Lattice,
    Listed,
    describe,
    restore,
    stacked,
    written_out,
)
from dro_transformer.layers.grid import (
    MAX_LEVELS,
    MAX_MAGNITUDE,
    TIE_NUDGE,
    Grid,
    clip_to,
    from_levels,
    in_steps,
    level_range,
    to_levels,
    torch_level,
    with_dim,
)
from dro_transformer.layers.jacobian import Trace, backward, forward, linearize, summed_backward
from dro_transformer.layers.layer import (
    ACTIVATIONS,
    KERNELS,
    TORCH,
    Form,
    Layer,
    Weights,
    round_off,
    weight_shapes,
)
