import numpy as np
import pytest

import dro_transformer as dt

X = np.zeros((3, 2, 2))
ACTIONS = dt.ActionSet.sample(3, 2, rng=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": dt.Dataset(X, X + 2)}, "12 of 12 values of y lie outside"),
        ({"actions": dt.ActionSet.sample(1, 3)}, "dim=2"),
        ({"actions": [ACTIONS], "layers": 2}, "1 sets for layers=2"),
        ({"layers": 0}, "layers=0"),
        ({"grid": dt.Grid(levels=[3, 3, 3])}, "3 coordinates"),
        ({"beta": np.nan}, "beta=nan"),
        ({"activation": "gelu"}, "'relu', 'tanh'"),
        ({"position_weight": -1}, "position_weight=-1"),
        ({"resolution": 1}, "resolution=1"),
        ({"scored": [False, False]}, "no coordinate"),
        ({"movable": [True]}, "each of the data's 2"),
        ({"scaling": dt.Scaling([0, 0, 0], 1)}, "3 bounds"),
    ],
)
def test_bad_problems_are_refused(changes, message):
    with pytest.raises(dt.InputError, match=message):
        dt.Problem(**{"data": dt.Dataset(X, X), "actions": ACTIONS} | changes)


def test_a_policy_must_name_one_action_for_each_layer():
    problem = dt.Problem(dt.Dataset(X, X), ACTIONS)
    with pytest.raises(dt.InputError, match="each of the 2 layers"):
        problem.model([0])
    with pytest.raises(dt.InputError, match=r"policy\[1\]=3"):
        problem.model([0, 3])


def test_replacing_the_grid_derives_the_defaults_anew():
    problem = dt.Problem(dt.Dataset(X, X), ACTIONS, 3, beta=2.0).replace(grid=dt.Grid(-2, 2))
    assert (problem.layers, problem.beta, problem.position_weight) == (3, 2.0, 4 * 32)


def test_only_the_steps_that_the_inputs_do_not_show_are_scored():
    series = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    data = dt.cut_windows(series, 4, horizon=1)
    problem = dt.Problem(data, ACTIONS)
    assert problem.scored_tokens.tolist() == [False, False, False, True]
    assert problem.replace(causal=True).scored_tokens.all()
    assert problem.replace(data=dt.cut_windows(series, 4)).scored_tokens.all()
    # Nothing predicts noise, though a linear path could copy three of the four steps.
    line = dt.Problem(data, dt.ActionSet(V=np.zeros((1, 2, 2))), 1, linear=True)
    assert dt.solve(line).value > 0.25
    with pytest.warns(dt.DROWarning, match="show 3 of the 4 target steps"):
        problem.replace(scored_tokens=[True] * 4)


def test_targets_whose_squared_errors_would_underflow_are_refused():
    data = dt.Dataset(X, 1e-170 * np.arange(12).reshape(X.shape))
    with pytest.raises(dt.InputError, match="too small for a float"):
        dt.Problem(data, ACTIONS, scaling=dt.Scaling.fit(data))
