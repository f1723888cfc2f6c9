"""The search gives the answers of brute force, by every path through it."""

import math

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.control.problem import empirical_law
from dro_transformer.layers import TIE_NUDGE
from dro_transformer.measures import Law
from dro_transformer.model.setting import setting_of
from dro_transformer.search import policies_below, tree
from dro_transformer.search.exact import search

pytestmark = pytest.mark.usefixtures("as_if_large")

EMPIRICAL = [(problem, *answer) for problem, ball, *answer in oracles.reference_cases() if not ball]
BACKENDS = [{"threads": 1}, {"threads": 3, "memory_limit": 2**24}, {"device": "cpu"}]
BACKENDS += [{"device": "numpy"}]


def assert_optimal(solution, value, policy):
    assert (solution.status, solution.policy) == ("optimal", policy)
    assert solution.lower_bound == solution.value == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize(("problem", "value", "policy"), EMPIRICAL)
def test_the_reference_cases(problem, value, policy):
    assert_optimal(dt.bellman(problem), value, policy)
    for options in BACKENDS:
        assert_optimal(dt.solve(problem, **options), value, policy)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_search_and_bellman_equal_brute_force(seed, whole):
    problem = oracles.random_problem(seed, whole=whole)
    answer = oracles.brute_force(problem)
    assert_optimal(dt.bellman(problem), *answer)
    for options in BACKENDS:
        assert_optimal(dt.solve(problem, **options), *answer)


@pytest.mark.parametrize("seed", range(24))
def test_small_blocks_give_the_same_answer(seed, monkeypatch):
    monkeypatch.setattr(tree, "_SCREEN_POLICIES", 0)
    for name in ("_UPPER_CELLS", "_LOWER_CELLS", "_LAST_CELLS"):
        monkeypatch.setattr(tree, name, [40, 3000][seed % 2])
    rng = np.random.default_rng(seed)
    actions = dt.ActionSet.sample(18, 2, rng=rng, scale=rng.choice([0.5, 1, 3]))
    if seed % 3 == 0:
        actions = dt.ActionSet(*(np.round(getattr(actions, name)) for name in "WAbQKV"))
    low = rng.choice([-1.0, -0.25])
    x, y = rng.uniform(low, low + 2, (2, 5, 4, 2))
    problem = dt.Problem(
        dt.Dataset(x, y.mean(axis=1, keepdims=True) + 0 * y, rng.integers(1, 4, 5)),
        [actions[:3], actions[3:8], actions[:12], actions],
        grid=dt.Grid(low, low + 2, [9, 7]),
        beta=rng.choice([0.5, 5.0, 1e9]),
        activation=str(rng.choice(["relu", "tanh"])),
        resolution=rng.choice([4, 7]),
        scored=[True, seed % 4 > 0],
    )
    expected = dt.bellman(problem)
    assert_optimal(dt.solve(problem), expected.value, expected.policy)


@pytest.mark.parametrize("device", [None, "cpu", "numpy"])
@pytest.mark.parametrize("seed", range(10))
def test_the_largest_risk_over_several_laws(seed, device):
    problem, rng = oracles.random_problem(seed, whole=seed % 2), np.random.default_rng(seed)
    x, y = problem.data.x, problem.data.y
    sets = [dt.Dataset(x, rng.permutation(y), rng.random(len(x))) for _ in range(3)]
    tables = [oracles.risks(problem, data) for data in sets]
    worst = {policy: max(table[policy] for table in tables) for policy in tables[0]}
    laws = [setting_of(problem).to_box(data).rounded(problem.grid) for data in sets]
    assert_optimal(search(problem, laws, Budget(device=device)), *oracles.first_best(worst))


@pytest.mark.parametrize("seed", range(10))
def test_the_minimizers_and_the_next_value(seed):
    problem = oracles.random_problem(seed, whole=True)
    risks = oracles.risks(problem)
    tied = min(risks.values()) + 1e-12
    assert list(policies_below(problem, tied, Budget())) == [
        p for p, v in risks.items() if v <= tied
    ]
    runner_up = min((value for value in risks.values() if value > tied), default=math.inf)
    assert search(problem, [empirical_law(problem)], Budget(), above=tied).value == pytest.approx(
        runner_up
    )


def test_a_product_set_gives_the_answer_of_its_list():
    problem = dt.make_task("attention", layers=1).problem
    product = dt.ActionSet.product(*(dt.ActionSet.sample(22, 2, rng=seed) for seed in range(3)))
    expected = dt.bellman(problem.replace(actions=product[:]))
    assert_optimal(dt.solve(problem.replace(actions=product)), expected.value, expected.policy)


@pytest.mark.parametrize("layers", [2, 5])
def test_thousands_of_samples_give_the_answer_of_bellman(layers):
    problem = dt.make_task(
        "attention", samples=5000, layers=layers, actions=8 // layers + 1
    ).problem
    expected = dt.bellman(problem)
    assert_optimal(dt.solve(problem), expected.value, expected.policy)


def test_merged_states_settle_a_tree_far_too_large_to_walk():
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 3, 2, 1))
    problem = dt.Problem(
        dt.Dataset(x, y), dt.ActionSet.sample(10, 1, rng=0), 25, grid=dt.Grid(levels=5)
    )
    expected = dt.bellman(problem)
    assert_optimal(dt.solve(problem), expected.value, expected.policy)


def test_repeated_samples_and_actions_and_a_huge_beta_just_work():
    actions = dt.ActionSet.sample(4, 2, rng=0)
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 3, 3, 2)).astype(np.float32)
    once = dt.Problem(dt.Dataset(x, y), actions, beta=1e308)
    twice = once.replace(data=once.data[[0, 1, 2] * 2], actions=actions + actions)
    expected = dt.bellman(once)
    assert_optimal(dt.solve(twice), expected.value, expected.policy)


def test_a_missing_device_is_refused():
    with pytest.raises(dt.InputError, match="device='cuda:99'"):
        dt.solve(EMPIRICAL[0][0], device="cuda:99")


@pytest.mark.parametrize("seed", range(8))
def test_a_position_bias_and_a_linear_path(seed, monkeypatch):
    monkeypatch.setattr(tree, "_SCREEN_POLICIES", 0)
    rng, heads = np.random.default_rng(seed), 1 + seed % 2
    sampled = dt.ActionSet.sample(7, 2, rng=rng, heads=heads)
    bias = rng.normal(0, 2, (7, *[heads][: heads - 1], 3 + seed // 4 * 2))
    biased = dt.ActionSet(*(getattr(sampled, name) for name in "WAbQKV"), position_bias=bias)
    x, y = rng.uniform(-1, 1, (2, 5, 3, 2))
    B, c = np.tril(rng.normal(0, [0.2, 2.0][seed % 2], (6, 6))), rng.normal(0, 0.3, 6)
    B[:, 1::2] = 0
    sets = [biased[:3], sampled[:3] + biased[:2], biased]
    options = {"grid": dt.Grid(levels=5), "causal": seed % 4 > 1, "linear": (B, c)}
    problem = dt.Problem(dt.Dataset(x, y), sets, **options)
    policies = np.ndindex(*map(len, sets))
    value, policy = oracles.first_best(
        {p: dt.risk(problem.model(p), problem.data) for p in policies}
    )
    for options in BACKENDS:
        assert_optimal(dt.solve(problem, **options), value, policy)


@pytest.mark.parametrize("reach", [1.5, 30.0, 1e12])
@pytest.mark.parametrize("seed", range(2))
def test_targets_outside_the_box(seed, reach, monkeypatch):
    monkeypatch.setattr(tree, "_SCREEN_POLICIES", 0)
    rng = np.random.default_rng(seed)
    averages = dt.ActionSet(V=rng.uniform(-2, 2, (3, 2, 2)))  # which leave equal tokens
    actions, grid = dt.ActionSet.sample(12, 2, rng=rng), dt.Grid(levels=3 + seed)
    x, y = rng.uniform(-1, 1, (2, 4, 4, 2))
    x, y[:2] = grid.quantize(x), reach * y[:2]
    problem = dt.Problem(
        dt.Dataset(x, x), [actions[:3], actions[:5] + averages, actions], grid=grid
    )
    outputs = {p: problem.model(p).predict(x) for p in np.ndindex(3, 8, 12)}
    risks = {p: ((output - y) ** 2).sum(axis=2).mean() for p, output in outputs.items()}
    for device in (None, "cpu", "numpy"):
        found = search(problem, [Law(x, y, np.full(4, 0.25))], Budget(device=device))
        best = pytest.approx(min(risks.values()), rel=1e-14)
        assert (found.status, found.value, risks[found.policy]) == ("optimal", best, best)


def test_outputs_on_a_rounding_boundary():
    # Each action puts the mean of some tokens within round-off of the boundary between two levels.
    x = np.array([[0.1, 0.2, 0.3], [0.3, 0.1, 0.2], [0.7, -0.4, 0.3]])[..., None]
    values = (0.25 - 0.1 * TIE_NUDGE + np.arange(-8, 9) * 2.0**-55) / 0.2
    problem = dt.Problem(dt.Dataset(x, 0 * x + 0.3), dt.ActionSet(V=values[:, None, None]), 1)
    expected = dt.bellman(problem)
    for options in BACKENDS:
        assert_optimal(dt.solve(problem, **options), expected.value, expected.policy)
