import itertools

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer.measures import reznik_counts
from dro_transformer.model.setting import setting_of


@pytest.mark.parametrize("seed", range(20))
def test_the_token_flow_is_the_push_forward_of_the_measure(seed):
    problem = oracles.random_problem(seed)
    model, x = problem.model([0] * problem.layers), problem.data.x[0]
    measure = dt.Measure.from_sequence(x).quantize(problem.grid, problem.resolution)
    for weights in model.weights:
        moved = measure.push_forward(
            weights, problem.grid, beta=problem.beta, activation=problem.activation
        )
        measure = moved.quantize(problem.grid, problem.resolution)
    assert measure.points == pytest.approx(model.predict([x])[0])
    assert measure.points == pytest.approx(oracles.flow(problem, [0] * problem.layers, x))
    assert measure.masses * problem.resolution == pytest.approx(
        oracles.counts(len(x), problem.resolution)
    )


@pytest.mark.parametrize("seed", range(10))
def test_reznik_gives_the_nearest_masses(seed):
    masses = np.random.default_rng(seed).dirichlet(np.ones(4))
    lattice = np.array([c for c in itertools.product(range(8), repeat=4) if sum(c) == 7])
    for order in (1, 2, np.inf):
        nearest = np.linalg.norm(lattice / 7 - masses, order, axis=1).min()
        assert np.linalg.norm(reznik_counts(masses, 7) / 7 - masses, order) == pytest.approx(
            nearest
        )


def test_reznik_mends_the_lowest_positions_first():
    for tokens in range(1, 12):
        for resolution in range(tokens, 40):
            found = reznik_counts(np.full(tokens, 1 / tokens), resolution)
            assert found.tolist() == oracles.counts(tokens, resolution)


@pytest.mark.parametrize(("weight", "expected"), [(64, 2.0), (63, 1.96875)])
def test_the_matched_threshold_is_sharp(weight, expected):
    x, y = np.array([[-1, 1, 0, 0], [1, -1, 0, 0]])[:, None, :, None]
    identity = dt.ActionSet(W=[[[1, -1]]], A=[[[1], [-1]]])
    problem = dt.Problem(dt.Dataset(x, y), identity, position_weight=weight)
    assert dt.wasserstein(x[0], y[0], position_weight=weight) ** 2 == pytest.approx(expected)
    assert dt.risk(problem.model((0, 0)), problem.data) == pytest.approx(expected)


@pytest.mark.parametrize("weight", [None, 0.0, 0.3, 5.0])
@pytest.mark.parametrize(("tokens", "resolution"), [(2, 2), (5, 5), (5, 7), (6, 23)])
def test_the_loss_is_what_pot_finds(tokens, resolution, weight):
    x, y = np.random.default_rng(tokens).uniform(-1, 1, (2, 12, tokens, 2))
    options = {"position_weight": weight, "resolution": resolution}
    setting = setting_of(dt.Problem(dt.Dataset(x, y), dt.ActionSet.sample(1, 2), **options))
    positions, masses = np.arange(1, tokens + 1) / tokens, oracles.counts(tokens, resolution)
    for first, second, loss in zip(x, y, setting.loss(x, y), strict=True):
        pair = (dt.Measure(positions, side, masses) for side in (first, second))
        assert loss == pytest.approx(
            dt.wasserstein(*pair, position_weight=setting.position_weight) ** 2
        )


def test_sequences_of_different_lengths_need_a_position_weight():
    assert dt.wasserstein([[0.0]], [[1.0], [1.0]], position_weight=0) == pytest.approx(1.0)
    with pytest.raises(dt.InputError, match="position_weight"):
        dt.wasserstein([[0.0]], [[1.0], [1.0]])
