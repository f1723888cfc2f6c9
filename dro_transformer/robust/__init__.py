"""The Wasserstein ball, its adversaries and the minimax loop."""

from dro_transformer.robust.ball import (
    SUPPORTS,
    WassersteinBall,
    ball_record,
    budget_of,
    checked_balls,
    ground_cost,
    kind_of,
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
)
from dro_transformer.robust.distance import RadiusUnits, dataset_distance, radius_in_units
from dro_transformer.robust.envelopes import Attack
from dro_transformer.robust.game import Attacks, finish, minimax, solution_for
from dro_transformer.robust.stability import empirical_minimizers, stable_radius
from dro_transformer.robust.support import Support
