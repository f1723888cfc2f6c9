import itertools
import math
import sys
from importlib.util import find_spec

import numpy as np
import oracles
import pytest

import dro_transformer as dt


def assert_optimal_over_its_sets(solution):
    """Check the value with the plain loops, and the claim of optimality against some rivals."""
    problem = solution.problem
    sets = [s[i : i + 1] + s[:2] for s, i in zip(problem.actions, solution.policy, strict=True)]
    risks = oracles.risks(problem.replace(actions=sets))
    assert solution.status == "optimal"
    assert solution.value == pytest.approx(risks[(0,) * problem.layers], abs=1e-12)
    assert solution.value <= min(risks.values()) + 1e-10


@pytest.mark.parametrize("seed", range(10))
def test_the_objective_never_rises_in_any_setting(seed):
    problem, reports = oracles.random_problem(seed), []
    solution = dt.refine(problem, effort=0.05, progress=reports.append)
    values = [oracles.brute_force(problem)[0], *(r.upper for r in reports), solution.value]
    assert all(later <= earlier + 1e-12 for earlier, later in itertools.pairwise(values))
    assert reports[-1].fraction == 1
    assert solution.model.provenance.actions == "chosen"
    assert_optimal_over_its_sets(solution)


def test_attention_is_learned_from_35_samples():
    tasks = [dt.make_task("attention", rng=seed) for seed in range(3)]
    risks = [dt.risk(dt.refine(task.problem, effort=0.1).model, task.test) for task in tasks]
    assert np.median(risks) <= 0.005


def test_it_never_ends_above_a_gradient_run_that_it_was_given():
    pytest.importorskip("torch")
    problem = dt.make_task("teacher", rng=1, samples=60).problem
    adam = dt.train_by_gradient(problem, steps=200)
    risk = dt.risk(adam, problem.data) + 1e-12
    as_actions = problem.replace(actions=adam.provenance.action_sets)
    for limit in (0, None):  # at 0 nothing else is tried, so the layers must have been kept
        assert dt.refine(problem, start=adam, effort=0.01, time_limit=limit).value <= risk
        assert dt.refine(as_actions, effort=0.01, time_limit=limit).value <= risk


def test_torch_is_needed_only_when_asked_for(monkeypatch):
    problem = oracles.random_problem(1)
    if find_spec("torch"):
        assert_optimal_over_its_sets(dt.refine(problem, effort=0.02, use_torch=True))
    monkeypatch.setitem(sys.modules, "torch", None)
    assert dt.refine(problem, effort=0.02).status == "optimal"
    with pytest.raises(ImportError, match="'torch' extra"):
        dt.refine(problem, use_torch=True)


def test_order_is_learned_only_with_the_position():
    x = np.random.default_rng(0).uniform(-1, 1, (600, 4, 1))
    data = dt.Dataset(x, x * np.arange(1, 5)[:, None] / 4)
    risks = {}
    for position in (False, True):
        problem = dt.Problem(data[:100], dt.ActionSet.structured(1 + position), position=position)
        risks[position] = dt.risk(dt.refine(problem, effort=0.25).model, data[100:])
    # Blind to order, the best guess is the mean factor: its risk is Var(factor) E x² = 0.026.
    assert risks[False] > 0.023
    assert risks[True] < 0.005


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "tanh"},
        {"layers": 9},
        {"grid": dt.Grid(100, 140), "scaling": dt.Scaling(-1, 1), "beta": 0.0},
        {"position_weight": 0.0},
    ],
)
def test_other_models_are_fitted_well(options):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (60, 3, 1))
    y = 0.7 * abs(x) - 0.3 * x.mean(axis=1, keepdims=True)
    if "position_weight" in options:
        y = rng.permuted(y, axis=1)
    problem = dt.Problem(dt.Dataset(x, y), dt.ActionSet.sample(2, dim=1, rng=0), **options)
    assert dt.refine(problem, effort=0.15).value < 0.4 * problem.grid.step[0] ** 2


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 1e300},
        {"grid": dt.Grid(-1e25, 1e25, 2), "scaling": dt.Scaling(-1, 1)},
        {"data": dt.Dataset(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))},
    ],
)
def test_extreme_problems_just_work(options):
    x = np.random.default_rng(0).uniform(-1, 1, (8, 3, 1))
    plain = {"data": dt.Dataset(x, abs(x)), "actions": dt.ActionSet.sample(5, dim=1, rng=0)}
    problem = dt.Problem(**plain | options)
    assert dt.refine(problem, effort=0.02).value <= dt.solve(problem).value


def test_thousands_of_samples():
    task = dt.make_task("attention", rng=0, samples=3000, actions=10)
    assert dt.risk(dt.refine(task.problem, effort=0.05).model, task.test) < 0.004


def test_a_seed_repeats_on_any_number_of_threads():
    problem = dt.make_task("teacher", rng=0, samples=30, actions=5).problem
    runs = ((1, 1, None), (1, 3, 1e6), (2, 1, None))
    first, again, other = (
        dt.refine(problem, effort=0.05, rng=seed, threads=threads, time_limit=limit).model.weights
        for seed, threads, limit in runs
    )
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[-1].W, other[-1].W)


def fragile():
    problem = dt.make_task("fragile-feature", rng=0, samples=12, levels=7, layers=1).problem
    return problem.replace(actions=dt.ActionSet.sample(10, dim=2, rng=0))


def test_robust_refinement_beats_its_start_and_the_empirical_fit():
    problem, ball = fragile(), dt.WassersteinBall(0.1, label_weight=math.inf)
    solution = dt.refine(problem, ball, effort=0.25)
    empirical = dt.refine(problem, effort=0.25).model
    assert (solution.status, solution.radius) == ("optimal", 0.1)
    assert solution.value == pytest.approx(dt.worst_case(solution.model, problem.data, ball).upper)
    assert solution.value == pytest.approx(dt.solve(solution.problem, ball).value)
    assert solution.value < dt.solve(problem, ball).value
    assert solution.value < dt.worst_case(empirical, problem.data, ball).lower


@pytest.mark.parametrize("support", ["sequences", "measures", "scenarios"])
def test_every_support_and_radius_works(support):
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 8, 2, 1))
    problem = dt.Problem(
        dt.Dataset(x, x[:, ::-1] / 2), dt.ActionSet.sample(4, dim=1, rng=0), grid=dt.Grid(levels=3)
    )
    support = dt.Dataset(y, x) if support == "scenarios" else support
    for radius in (0.0, 0.2, math.inf):
        ball = dt.WassersteinBall(radius, order=2, support=support)
        solution = dt.refine(problem, ball, effort=0.01)
        assert solution.value <= dt.solve(problem, ball).value + 1e-12
        assert solution.value == pytest.approx(
            dt.worst_case(solution.model, problem.data, ball).upper
        )


def test_a_position_bias_is_refused_and_not_dropped():
    problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    biased = problem.replace(actions=dt.ActionSet(V=[[[1.0]]], position_bias=[[0.0, 1.0, 0.0]]))
    for train in (dt.refine, dt.train_by_gradient):
        with pytest.raises(dt.InputError, match="position_bias"):
            train(biased)
    with pytest.raises(dt.InputError, match="position bias"):
        dt.refine(problem, start=biased.model([0]))


def true_value(solution, ball):
    data = solution.problem.data
    return (
        dt.worst_case(solution.model, data, ball).upper if ball else dt.risk(solution.model, data)
    )


@pytest.mark.parametrize("ball", [None, dt.WassersteinBall(0.1)])
@pytest.mark.parametrize("seconds", [0, 0.2])
def test_the_clock_leaves_a_model_and_true_bounds(ball, seconds):
    solution = dt.refine(fragile(), ball, effort=1e6, time_limit=seconds)
    assert solution.status == "time_limit"
    assert solution.lower_bound - 1e-12 <= true_value(solution, ball) <= solution.value + 1e-12


@pytest.mark.parametrize(
    ("ball", "stage"),
    [(None, "refining"), *((dt.WassersteinBall(0.1), s) for s in ("refining", "adversary"))],
)
def test_ctrl_c_keeps_the_best_model(ball, stage):
    def press(report):
        if stage in report.stage and report.fraction:
            raise KeyboardInterrupt

    with pytest.raises(dt.Interrupted) as caught:
        dt.refine(fragile(), ball, effort=0.1, progress=press)
    solution = caught.value.solution
    assert solution.status == "interrupted"
    assert solution.lower_bound - 1e-12 <= true_value(solution, ball) <= solution.value + 1e-12


def test_huge_sets_are_cut_and_huge_models_refused():
    data = dt.make_task("attention", rng=0, samples=200).problem.data
    lattice = dt.ActionSet.lattice(3, dim=2)
    assert dt.refine(dt.Problem(data, lattice), time_limit=0).status == "time_limit"
    with pytest.raises(dt.InputError, match="above the limit of 4,096"):
        dt.refine(dt.Problem(data, dt.ActionSet.sample(1, dim=2, hidden=500)))
    long = np.zeros((1, 300, 2))
    with pytest.raises(dt.InputError, match="300 tokens"):
        dt.refine(dt.Problem(dt.Dataset(long, long), lattice))


def test_bad_options_are_named():
    problem = fragile()
    with pytest.raises(dt.InputError, match="effort=0"):
        dt.refine(problem, effort=0)
    with pytest.raises(dt.InputError, match="start has 2 layers"):
        dt.refine(problem, start=problem.replace(layers=2).model((0, 0)))
    with pytest.raises(TypeError, match="ball must be"):
        dt.refine(problem, 0.1)
