"""The worst case over scenarios, for models that are not ours."""

import numpy as np
import pytest
import robust_oracles as oracle
import torch
from sklearn.linear_model import LinearRegression

import dro_transformer as dt

X = np.random.default_rng(0).uniform(100, 300, (12, 3, 2))
Y = 2 * X[..., :1] - X[..., 1:] + np.random.default_rng(1).normal(0, 9, (12, 3, 1))
DATA, OTHERS = dt.Dataset(X[:5], Y[:5]), dt.Dataset(X[5:], Y[5:])


def function(x):
    return 2 * x[..., :1] - x[..., 1:]


def module():
    linear = torch.nn.Linear(2, 1, bias=False)
    linear.weight.data = torch.tensor([[2.0, -1.0]])
    return torch.nn.Sequential(linear, torch.nn.Dropout(0.5))


def estimator():
    return LinearRegression().fit(X.reshape(12, -1), function(X).reshape(12, -1))


@pytest.mark.parametrize("solver", ["envelopes", "lp"])
@pytest.mark.parametrize("make", [lambda: function, module, estimator])
def test_the_worst_case_is_in_the_datas_own_units(make, solver):
    ball = dt.WassersteinBall(40, 0.5, support=OTHERS)
    squares = (((side[:5, None] - side) ** 2).sum(-1).mean(-1) for side in (X, Y))
    losses = ((function(X) - Y) ** 2).sum(-1).mean(-1)
    truth = oracle.value(oracle.costs(ball, *squares), losses, DATA.weights, ball)
    worst = dt.worst_case(make(), DATA, ball, solver=solver)
    assert (worst.lower, worst.upper) == pytest.approx((truth, truth), rel=1e-4)
    assert np.isin(worst.law.x, X).all()


def test_one_target_is_compared_with_the_last_token_alone():
    data, others = dt.Dataset(X[:5], Y[:5, -1, 0]), dt.Dataset(X[5:], Y[5:, -1, 0])
    ball = dt.WassersteinBall(40, 0.5, support=others)
    squares = (((side[:5, None] - side) ** 2).sum(-1).mean(-1) for side in (X, Y[:, -1:]))
    losses = (function(X) - Y)[:, -1, 0] ** 2
    truth = oracle.value(oracle.costs(ball, *squares), losses, data.weights, ball)
    assert dt.worst_case(function, data, ball).upper == pytest.approx(truth)


@pytest.mark.parametrize(
    ("model", "support", "words"),
    [
        (function, "sequences", "Dataset of scenarios"),
        (lambda x: x, OTHERS, "2 coordinates"),
        (lambda x: x[:2], OTHERS, "shape"),
        (lambda x: function(x) * np.nan, OTHERS, "nan"),
    ],
)
def test_what_cannot_be_judged_is_refused(model, support, words):
    with pytest.raises(dt.InputError, match=words):
        dt.worst_case(model, DATA, dt.WassersteinBall(1, support=support))
