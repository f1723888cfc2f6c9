"""Solving, comparing, task presets, refinement and the estimator."""

from dro_transformer.training.defaults import default_problem
from dro_transformer.training.gradient import train_by_gradient
from dro_transformer.training.path import radius_path
from dro_transformer.training.radius_choice import (
    RadiusChoice,
    best_ball,
    choose_radius,
    held_out_risks,
    mark_chosen,
)
from dro_transformer.training.refining import refine
from dro_transformer.training.solving import solve, solve_with
from dro_transformer.training.trainer import Trainer, with_radius_zero
