import math

import numpy as np
import oracles
import pytest

import dro_transformer as dt


@pytest.mark.parametrize("seed", range(20))
def test_no_measured_error_exceeds_its_bound(seed):
    problem = oracles.random_problem(seed)
    rng, shape = np.random.default_rng(seed), (2, 30, *problem.data.x.shape[1:])
    data = dt.Dataset(*rng.uniform(problem.grid.low, problem.grid.high, shape))
    errors = dt.quantization_errors(problem.model([0] * problem.layers), data, action_levels=40)
    assert all(0 <= error.measured <= error.bound for error in errors.values())
    assert errors["state"].measured > 0.6 * errors["state"].bound


def test_errors_worked_out_by_hand():
    # The layer sends x to 0.8 x. The masses 1/2, 1/2 become 1/3, 2/3, so 1/6 crosses over.
    actions = dt.ActionSet(W=[[[1.0]]], A=[[[0.8]]])
    data = dt.Dataset([[[0.0], [0.9]]], [[[0.0], [0.0]]])
    problem = dt.Problem(data, actions, 1, grid=dt.Grid(0, 1, 3), resolution=3, position_weight=1)
    errors = dt.quantization_errors(problem.model([0]), data, action_levels=3)
    assert {name: error.measured for name, error in errors.items()} == pytest.approx(
        {
            "state": 0.2,
            "measure": math.sqrt((0.81 + 0.25) / 6),
            "loss": 2 / 3 - 0.72**2 / 2,
            "action": 0.2,
            "action_loss": (0.81 - 0.72**2) / 2,
        }
    )
    assert errors["measure"].bound == pytest.approx(math.sqrt(1.25 / 6))
    assert errors["action"].bound == pytest.approx(math.sqrt(6) / 2)


def test_a_model_of_zeros_has_no_action_error():
    data = dt.Dataset([[[0.3]]], [[[0.1]]])
    model = dt.Problem(data, dt.ActionSet(V=[[[0.0]]])).model([0, 0])
    assert dt.quantization_errors(model, data)["action_loss"].bound == 0


def test_the_action_quantizer_leaves_a_position_bias_alone():
    data = dt.Dataset([[[0.9], [-0.9]]], [[[0.0], [0.0]]])
    actions = dt.ActionSet(V=[[[1.0]]], position_bias=[[0.4, 0.0, -0.3]])
    errors = dt.quantization_errors(dt.Problem(data, actions).model([0, 0]), data, action_levels=3)
    assert errors["action"].measured == errors["action_loss"].measured == 0
