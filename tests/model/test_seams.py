"""A loss that is no square, and a linear path: each method is right about them, or refuses."""

import contextlib
import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.measures import Loss

GRID = dt.Grid(levels=3)
INPUTS = np.array(list(itertools.product([-1.0, 0.0, 1.0], repeat=2)))[..., None]
POLICIES = [(index,) for index in range(4)]


def steep(outputs, targets):
    """A loss far above any square in the box, which prefers other models."""
    return 100 * np.maximum(outputs - targets, 0).mean(axis=(-2, -1)) + 50


@dataclass(frozen=True, eq=False)
class TrialLoss(Loss):
    def __call__(self, outputs, targets):
        return steep(outputs, targets)


def draw(seed, samples):
    rng = np.random.default_rng(seed)
    x = INPUTS[rng.integers(9, size=samples)]
    return dt.Dataset(x, 0.0 * x + rng.integers(-1, 2, x.shape) * (x == 0))


class Case:
    """A problem with the trial loss or a linear path, and its true values by enumeration."""

    def __init__(self, linear):
        self.loss = (lambda a, b: ((a - b) ** 2).mean(axis=(-2, -1))) if linear else steep
        self.data, self.holdout = draw(0, 6), draw(1, 40)
        # The path fits the data, and is huge once an input moves.
        path = (np.array([[30.0, 0.0], [0.0, -30.0]]), np.zeros(2)) if linear else False
        if linear:
            self.data, self.holdout = (
                dt.Dataset(d.x, d.y + d.x * [[30], [-30]]) for d in (self.data, self.holdout)
            )
        actions = dt.ActionSet.sample(4, 1, rng=3, scale=2)
        self.problem = dt.Problem(self.data, actions, 1, grid=GRID, linear=path)
        self.model = self.problem.model((1,))

    def risk(self, model, data):
        return self.loss(model.predict(data.x), data.y).mean()

    def worst(self, model):
        """Return the risk when each input goes to the worst point of the grid."""
        return self.loss(model.predict(INPUTS)[:, None], self.data.y).max(axis=0).mean()

    def least(self, objective):
        return min(objective(self.problem.model(policy)) for policy in POLICIES)


@pytest.fixture(params=["loss", "linear"])
def case(request, monkeypatch):
    if request.param == "loss":
        monkeypatch.setattr(
            "dro_transformer.model.setting.SquaredLoss", lambda *parts: TrialLoss(*parts[:3])
        )
    return Case(request.param == "linear")


def unless_refused():
    return contextlib.suppress(dt.InputError)


def test_risks_and_the_empirical_search_handle_it(case):
    assert dt.risk(case.model, case.holdout) == pytest.approx(case.risk(case.model, case.holdout))
    least = case.least(lambda model: case.risk(model, case.data))
    for solution in dt.solve(case.problem), dt.bellman(case.problem):
        assert (solution.status, solution.value) == ("optimal", pytest.approx(least))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("support", ["sequences", "continuous", "measures", "scenarios"])
def test_adversaries_and_floors_hold_or_refuse(case, support, order):
    if support == "scenarios":
        support = dt.Dataset(INPUTS.repeat(6, axis=0), np.tile(case.data.y, (9, 1, 1)))
    ball, truth = dt.WassersteinBall(10.0, math.inf, order, support), case.worst(case.model)
    with unless_refused():
        assert dt.worst_case(case.model, case.data, ball).upper >= truth * (1 - 1e-9)
    with unless_refused():
        solution = dt.solve(case.problem, ball)
        assert solution.value >= case.worst(solution.model) * (1 - 1e-9)
    with pytest.raises(dt.InputError):
        dt.robust_floor(case.problem, ball)


@pytest.mark.parametrize("case", ["loss"], indirect=True)
def test_the_quadratic_bound_and_training_on_it_refuse_another_loss(case):
    mixing = dt.ActionSet(V=[[[0.5]]], position_bias=[[0.0, 1.0, 0.0]])
    problem, ball = case.problem.replace(actions=mixing), dt.WassersteinBall.from_shift(0.1)
    for method in (
        lambda: dt.worst_case(problem.model((0,)), case.data, ball),
        lambda: dt.worst_case(case.model, case.data, ball),
        lambda: dt.robust_linear(case.data, ball),
        lambda: dt.refine(problem, ball, effort=0.05),
    ):
        with pytest.raises(dt.InputError, match="loss"):
            method()


def test_certificates_hold_or_refuse(case):
    for evidence in {"holdout": case.holdout}, {"data": case.data}:
        with unless_refused():
            model = dt.solve(case.problem).model
            assert dt.certify(model, **evidence).risk_bound >= case.risk(model, case.holdout)


@pytest.mark.parametrize(
    "method",
    [
        lambda case: dt.lipschitz_constants(case.model),
        lambda case: dt.lipschitz_constants(case.problem),
        lambda case: dt.paper_bound(case.problem, dt.WassersteinBall(0.1)),
        lambda case: dt.quantization_errors(case.model, case.data),
    ],
    ids=["lipschitz", "lipschitz of a class", "paper", "quantization"],
)
def test_the_papers_constants_refuse(case, method):
    with pytest.raises(dt.InputError, match=r"loss|linear path"):
        method(case)
