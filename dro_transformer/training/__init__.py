"""The ways to train a model, prediction intervals, and the scikit-learn estimator."""

from dro_transformer.training.certified import train_certified
from dro_transformer.training.gradient import train_by_gradient
from dro_transformer.training.intervals import calibrate, calibrated, predict_interval
from dro_transformer.training.refining import refine, trains_on_bound
from dro_transformer.training.solving import (
    RadiusChoice,
    best_ball,
    choose_radius,
    held_out_risks,
    mark_chosen,
    radius_path,
    solve,
    solve_with,
    training_ball,
)
from dro_transformer.training.trainer import (
    SHIFT_MARGIN,
    Trainer,
    default_problem,
    following_drift,
    needs_mask,
    with_radius_zero,
)
