"""What a user's data gets without asking: the grid and the position."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.model import setting_of
from dro_transformer.training import default_problem

X, NOISE = np.random.default_rng(0).normal(size=(2, 400, 4, 1))
ACTIONS = dt.ActionSet.structured(1)


def default(y, refined=True, levels=None, **given):
    data = dt.Dataset(X, y)
    return default_problem(data, dt.ActionSet.structured, levels, None, given, refined)


def test_the_grid_is_finer_for_less_noise_in_any_units():
    for unit in (1.0, 1e9):
        grids = [default(unit * (X + noise * NOISE)).grid for noise in (0.0, 0.4, 2.0)]
        assert [grid.levels.tolist() for grid in grids] == [[201], [101], [41]]


def test_the_position_comes_where_order_matters_and_there_is_room():
    def has_position(y, **given):
        return setting_of(default(y + 0.1 * NOISE, **given)).position

    assert not has_position(X - X.mean(axis=1, keepdims=True))
    assert has_position(X[:, ::-1])
    assert has_position(X, causal=True)
    assert not has_position(X[:, ::-1], width=1)


def test_a_class_that_is_not_refined_owes_nothing_to_the_data():
    problem = default(X[:, ::-1], refined=False, scaling=dt.Scaling(-9, 9))
    assert problem.grid.levels.tolist() == [21]


def test_one_target_a_sample_is_scored_at_the_last_token(tmp_path):
    dt.write_dataset(tmp_path / "data.npz", dt.Dataset(X / 9, NOISE[:, 0, 0] / 9)[:50])
    data = dt.read_dataset(tmp_path / "data.npz")
    model = dt.Problem(data, ACTIONS).model([0, 0])
    expected = np.mean((X[:50, -1] - NOISE[:50, 0]) ** 2) / 81
    assert dt.risk(model, data, quantized=False) == pytest.approx(expected)
