"""Descents toward the floor."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.layers import Layer, Weights
from dro_transformer.layers.jacobian import forward, summed_backward


@pytest.mark.parametrize(("heads", "extended"), [((), False), ((2,), True)])
def test_the_summed_gradient_is_the_layers_derivative(heads, extended):
    rng = np.random.default_rng(0)
    layer = Layer(dt.Grid(), np.array([0.2, 0.3, 0.5]), 0.7, "tanh", False, extended, extended)
    shapes = (2, 4), (4, 2), (4,), (*heads, 2, 2), (*heads, 2, 2)
    weights, way = ([rng.normal(size=shape) for shape in shapes] for _ in range(2))
    x, move, seeds = rng.normal(size=(3, 3, 2, 5))

    def defined(step):
        W, A, b, Q, V = (w + step * d for w, d in zip(weights, way, strict=True))
        moved = Weights(W, A, b, Q, np.broadcast_to(np.eye(2), Q.shape), V)
        return layer.unclipped((x + step * move).transpose(2, 0, 1), moved).transpose(1, 2, 0)

    d_row, d_tokens = summed_backward(layer, weights, forward(layer, weights, x), seeds)
    slope = np.vdot(d_tokens, move) + d_row @ np.concatenate([part.ravel() for part in way])
    assert slope == pytest.approx(np.vdot(seeds, defined(1e-6) - defined(-1e-6)) / 2e-6)


@pytest.mark.parametrize(
    "ball",
    [dt.WassersteinBall(0.05, np.inf), dt.WassersteinBall(0.1, 2.0, 2, "continuous")],
    ids=["grid", "raw"],
)
def test_a_model_too_large_for_least_squares_comes_near_the_floor(ball):
    x = np.linspace(-1, 1, 9)[:, None, None]
    data = dt.Dataset(x, 0.8 * np.sin(4 * x))
    actions = dt.ActionSet.sample(1, dim=1, hidden=140, rng=0)
    problem = dt.Problem(data, actions, 1, grid=dt.Grid(levels=17))
    floor = dt.robust_floor(problem, ball, functions="transformers").value
    assert dt.solve(problem.replace(actions=dt.ActionSet.structured(1)), ball).value > 1.5 * floor
    assert floor - 1e-12 <= dt.refine(problem, ball, effort=0.5).value < 1.3 * floor


def test_refinement_ends_once_it_is_near_the_floor():
    # The adversary can make both samples one, and then nothing beats their mean.
    data = dt.Dataset([[[-0.1]], [[0.1]]], [[[-1.0]], [[1.0]]])
    problem, stages = dt.Problem(data, dt.ActionSet.sample(2, dim=1, rng=0), 1), []
    ball = dt.WassersteinBall(0.1, np.inf)
    solution = dt.refine(problem, ball, progress=lambda progress: stages.append(progress.stage))
    assert solution.value == pytest.approx(1.0)
    assert "refining against the adversary" not in stages
