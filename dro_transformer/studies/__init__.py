"""The built-in tasks, the baselines, and comparisons of models with their repeats over seeds."""

from dro_transformer.studies.comparing import Design, certify_on, compare, compare_with, unit_shift
from dro_transformer.studies.comparison import (
    Comparison,
    Result,
    Scores,
    certificate_record,
    floor_ratio,
    floor_record,
    problem_record,
    rmse_record,
    score,
    solution_record,
    stamp,
    warn_of_clipping,
    worst_case_record,
    worst_rmse,
)
from dro_transformer.studies.repeats import Interval, Repeats, compare_repeats, repeats_with
from dro_transformer.studies.tasks import FITTED_TASKS, RADII, TASKS, Task, make_task
