"""The Wasserstein ball, a model's worst case over it, and the policy that minimizes that.

`exact` holds the adversaries that enumerate or branch, `relaxed` those that only bracket, and
`floor` the lower bound on every model's worst case.
"""

from dro_transformer.robust.affine import whitening
from dro_transformer.robust.ball import (
    SUPPORTS,
    RadiusUnits,
    WassersteinBall,
    ball_record,
    budget_of,
    checked_balls,
    dataset_distance,
    ground_cost,
    input_units,
    is_quadratic,
    kind_of,
    radius_in_units,
    shape_of,
    shift_sizes,
    stays_open,
    support_around,
)
from dro_transformer.robust.bracket import (
    AttackInterrupted,
    WorstCase,
    dual_upper_bounds,
    worst_case,
    worst_case_path,
    worst_cases,
)
from dro_transformer.robust.envelopes import Attack
from dro_transformer.robust.game import Attacks, finish, minimax, solution_for
from dro_transformer.robust.linear import (
    MAX_READINGS,
    best_linear,
    is_linear,
    linear_model,
    robust_linear,
    with_linear_path,
)
from dro_transformer.robust.relaxed.quadratic import diagonally_dominant
from dro_transformer.robust.relaxed.raw import Multipliers, RawAdversary, dual_bounds, largest_moves
from dro_transformer.robust.stability import empirical_minimizers, stable_radius
from dro_transformer.robust.support import Support
