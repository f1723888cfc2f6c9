"""Tasks, comparisons and their repeats."""

from dro_transformer.studies.comparing import Design, certify_all, compare, compare_with
from dro_transformer.studies.comparison import (
    Comparison,
    Result,
    describe_certificate,
    describe_floor,
    describe_problem,
    describe_solution,
    describe_worst_case,
    floor_ratio,
    stamp,
    worst_case_brackets,
)
from dro_transformer.studies.repeats import Interval, Repeats, compare_repeats, repeats_with
from dro_transformer.studies.scores import Scores, score_model, warn_of_clipping
from dro_transformer.studies.tasks import FITTED_TASKS, RADII, TASKS, Task, make_task
