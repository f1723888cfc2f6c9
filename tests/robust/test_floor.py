"""The floor is below every model and table, and its law proves it."""

import itertools

import numpy as np
import oracles
import ot
import pytest
import robust_oracles
from floor_oracles import best_table, cells, least_risk, moves, sequences, worst_cases

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.robust.exact import enumeration
from dro_transformer.robust.floor import floor as floors

BOTH = np.ones(2, bool)


def tiny(seed, samples=4, tokens=2, dim=1, levels=4, **options):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(-1, 1, (2, samples, tokens, dim))
    data = dt.Dataset(x, y, rng.uniform(0.5, 1, samples))
    actions = dt.ActionSet.sample(
        4, dim=options.get("width", dim + ("position" in options)), rng=rng
    )
    return dt.Problem(data, actions, grid=dt.Grid(levels=levels), **options)


def all_moves(problem, ball, marked=BOTH):
    levels, data = int(problem.grid.levels[0]), problem.data
    grid = sequences(levels, 2)
    if ball.support == "continuous":
        return moves(data.x[..., 0], data.y[..., 0], grid, grid, ball, marked, 1 / (levels - 1))
    x, y = (
        np.linspace(-1, 1, levels)[np.rint((v[..., 0] + 1) * (levels - 1) / 2).astype(int)]
        for v in (data.x, data.y)
    )
    return moves(x, y, grid, grid, ball, marked)


def distance(first, second, ball, marked=slice(None), scored=slice(None)):
    """The Wasserstein distance between two datasets in the box, by POT."""
    inputs = np.sqrt(((first.x[:, None] - second.x) ** 2).sum(-1).mean(-1))
    targets = np.sqrt(
        ((first.y[:, None] - second.y) ** 2)[..., marked, :][..., scored].sum(-1).mean(-1)
    )
    costs = (inputs + min(ball.label_weight, 1e3) * targets) ** ball.order
    return ot.emd2(first.weights, second.weights, costs) ** (1 / ball.order)


def rounded(problem):
    data, grid = problem.data, problem.grid
    return dt.Dataset(grid.quantize(data.x), grid.quantize(data.y), data.weights)


@pytest.mark.parametrize(
    ("functions", "order", "label_weight", "position"),
    [
        ("all", 1, np.inf, False),
        ("all", 2, 0.7, False),
        ("transformers", 1, 0.7, False),
        ("transformers", 2, np.inf, False),
        ("transformers", 1, np.inf, True),
    ],
)
def test_it_equals_the_best_tables_worst_case(functions, order, label_weight, position):
    problem, ball = (
        tiny(order, **{"position": True} if position else {}),
        dt.WassersteinBall(0.25, label_weight, order),
    )
    floor = dt.robust_floor(problem, ball, functions=functions)
    levels = None if functions == "all" else 4
    symmetry = "permutations" if levels and not position else None
    entries = cells(sequences(4, 2), symmetry)
    best = best_table(all_moves(problem, ball), entries, problem.data.weights, ball, BOTH, levels)
    # The search stops once rounds add little. The oracle's solver is good to about 1e-8.
    assert 0.998 * best <= floor.value <= best + 1e-7
    assert floor.value == pytest.approx(least_risk(floor.law, symmetry, levels), abs=1e-12)
    assert ("permutations" in floor.description) == (symmetry is not None)


@pytest.mark.parametrize(
    ("options", "support", "least"),
    [
        ({}, "continuous", 0.998),
        ({"scored_tokens": [False, True]}, "sequences", 0.9),
        ({"causal": True}, "sequences", 0.9),
        ({"causal": True, "scored_tokens": [True, False], "width": 2}, "continuous", 0.998),
    ],
)
def test_other_layers_losses_and_balls_have_their_own_tables(options, support, least):
    problem, ball = tiny(4, **options), dt.WassersteinBall(0.2, np.inf, support=support)
    floor, marked = dt.robust_floor(problem, ball, functions="transformers"), problem.scored_tokens
    symmetry = "causal" if problem.causal else "permutations"
    listed, entries = all_moves(problem, ball, marked), cells(sequences(4, 2), symmetry)
    best = best_table(listed, entries, problem.data.weights, ball, marked, 4)
    # Columns neither nest nor exchange scored with unscored tokens, which can lose a little.
    assert least * best <= floor.value <= best + 1e-7
    assert floor.value == pytest.approx(least_risk(floor.law, symmetry, 4, marked), abs=1e-12)
    centre = problem.data if support == "continuous" else rounded(problem)
    assert distance(centre, floor.law, ball) <= 0.2 + 1e-9
    assert floor.value <= dt.solve(problem, ball).value + 1e-12


@pytest.mark.parametrize("order", [1, 2])
def test_around_raw_data_two_samples_meet_at_a_real_point(order):
    # At order 1 a quarter of each goes to the other, and at order 2 half of each goes halfway.
    data = dt.Dataset([[[0.01]], [[0.03]]], [[[-1.0]], [[1.0]]])
    problem = dt.Problem(data, dt.ActionSet.sample(1, dim=1))
    ball = dt.WassersteinBall(0.01 * 0.5 ** (1 / order), np.inf, order, "continuous")
    floor = dt.robust_floor(problem, ball)
    assert floor.value == pytest.approx(least_risk(floor.law))
    assert floor.value == pytest.approx(0.75 if order == 1 else 0.5, rel=1e-2)
    assert 0.5 < floor.price * ball.radius**order / floor.value < 1.001  # the floor is concave
    assert distance(data, floor.law, ball) <= ball.radius + 1e-12
    assert dt.robust_floor(problem, ball, functions="transformers").value == pytest.approx(1)


@pytest.mark.parametrize(
    ("functions", "symmetry"), [("all", None), ("transformers", "permutations")]
)
def test_no_table_on_the_grid_is_below_it(functions, symmetry):
    problem, ball = tiny(3, levels=2), dt.WassersteinBall(0.3, 2.0)
    entries = cells(sequences(2, 2), symmetry)
    tables = np.array(list(itertools.product((-1.0, 1.0), repeat=entries.max() + 1)))
    worst = worst_cases(tables, all_moves(problem, ball), entries, problem.data.weights, ball)
    assert 0 < dt.robust_floor(problem, ball, functions=functions).value <= worst.min() + 1e-12


@pytest.mark.parametrize("seed", range(6))
def test_the_law_is_in_the_ball_and_no_model_is_below_it(seed):
    masks = [{}, {"scored": [True, False]}, {"movable": [False, True]}][seed % 3]
    problem = tiny(seed, samples=12, tokens=2 + seed % 2, dim=2, levels=3, **masks)
    ball = dt.WassersteinBall(
        [0.05, 0.4, np.inf][seed // 2], [np.inf, 0.5][seed % 2], 1 + seed % 4 // 2
    )
    floor, centre = (
        dt.robust_floor(problem, ball, functions="transformers", effort=0.1),
        rounded(problem),
    )
    assert distance(centre, floor.law, ball, scored=problem.scored) <= ball.radius + 1e-9
    assert np.bincount(floor.sources, floor.law.weights) == pytest.approx(centre.weights)
    assert (floor.law.x == centre.x[floor.sources])[..., ~problem.movable].all()
    scored = dt.Dataset(floor.law.x, floor.law.y[..., problem.scored], floor.law.weights)
    assert floor.value == pytest.approx(least_risk(scored, "permutations", 3), abs=1e-12)
    assert floor.value > least_risk(
        dt.Dataset(centre.x, centre.y[..., problem.scored], centre.weights), "permutations", 3
    )
    assert floor.value <= dt.solve(problem, ball).value + 1e-12


def test_long_sequences_meet_in_any_order():
    rng = np.random.default_rng(0)
    x = np.linspace(-1, 0.8, 10)
    x = np.stack([x, rng.permutation(x) + 0.1])[..., None]
    data = dt.Dataset(x, np.ones_like(x) * [[[-1]], [[1]]])
    problem, ball = (
        dt.Problem(data, dt.ActionSet.sample(1, dim=1)),
        dt.WassersteinBall(0.05, np.inf),
    )
    assert dt.robust_floor(problem, ball, functions="transformers").value == pytest.approx(1)
    assert dt.robust_floor(problem, ball).value < 0.5


def test_the_law_is_in_the_users_units():
    problem, ball = tiny(0), dt.WassersteinBall(0.2)
    data = dt.Dataset(50 * problem.data.x + 70, 50 * problem.data.y + 70, problem.data.weights)
    scaled = dt.robust_floor(
        problem.replace(data=data, scaling=dt.Scaling(20, 120)), ball, effort=0.1
    )
    law = scaled.law
    assert scaled.value == pytest.approx(least_risk(law) / 50**2)
    assert scaled.value == pytest.approx(
        law.weights @ ((scaled.predictions - law.y) ** 2).mean((1, 2)) / 50**2
    )
    in_box = dt.Dataset((law.x - 70) / 50, (law.y - 70) / 50, law.weights)
    assert distance(rounded(problem), in_box, ball) == pytest.approx(0.2)


def test_it_holds_without_time():
    problem, ball = tiny(0, samples=60, levels=7), dt.WassersteinBall(0.02, np.inf)
    at_once = dt.robust_floor(problem, ball, time_limit=0)
    assert at_once.value == pytest.approx(least_risk(rounded(problem)))
    assert at_once.value == pytest.approx(dt.robust_floor(problem, dt.WassersteinBall(0)).value)


def test_it_does_not_weaken_with_many_parts(monkeypatch):
    monkeypatch.setattr(floors, "PART_SAMPLES", 24)
    problem = dt.make_task("fragile-feature", samples=24 * 12).problem
    ball = dt.WassersteinBall(0.1, np.inf)
    few, many = (dt.robust_floor(problem.replace(data=problem.data[:n]), ball) for n in (24, None))
    assert many.value == pytest.approx(least_risk(many.law))
    assert distance(rounded(problem), many.law, ball) <= 0.1 + 1e-9
    assert many.value >= 0.9 * few.value  # two samples of one law differ by about that


def test_a_position_bias_takes_away_the_symmetry():
    problem, ball = tiny(0), dt.WassersteinBall(0.2, np.inf)
    problem = oracles.extended(problem, 32)
    floor = dt.robust_floor(problem, ball, functions="transformers", effort=0.2)
    assert floor.value == pytest.approx(least_risk(floor.law, None, 4))
    assert floor.value <= dt.solve(problem, ball).value + 1e-12


@pytest.mark.parametrize("seed", range(12))
def test_on_a_rounding_tie_the_floor_and_the_exact_worst_case_hold(seed):
    rng, ball = np.random.default_rng(seed), dt.WassersteinBall(0.001, np.inf)
    tokens = np.array([0.1, 0.4, 0.7]) if seed == 0 else rng.integers(-5, 6, 3) / 10
    x, y = np.array([tokens, tokens[::-1]])[..., None], np.ones((2, 3, 1)) * [[[-1]], [[1]]]
    # The first layer's sum lies within a few last bits of the border between 0.8 and 0.9.
    tie = 0.85 - 1e-10 - tokens.mean() + (seed % 5 - 2) * 1e-16
    layers = [
        dt.ActionSet(W=[[[tie if seed else 0.44999999989999984]]], b=[[1]], V=[[[1]]]),
        dt.ActionSet(W=[[[20, -1]]], A=[[[1], [0]]], b=[[-0.8, 1]]),
    ]
    problem = dt.Problem(dt.Dataset(x, y), layers)
    model, every = problem.model([0, 0]), sequences(21, 3)[..., None]
    table = np.sqrt(((x[:, None] - every) ** 2).mean(axis=(2, 3))).round(12)
    losses = ((y[:, None] - model.predict(every)) ** 2).mean(axis=(2, 3))
    truth = robust_oracles.value(table, losses, problem.data.weights, ball)
    assert dt.robust_floor(problem, ball, functions="transformers").value <= truth + 1e-9
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(enumeration, "_MOST_INPUTS", 0)  # branch and bound uses the symmetry
        worst = dt.worst_case(model, problem.data, ball)
    assert (worst.status, worst.upper) == ("optimal", pytest.approx(truth, abs=1e-9))
    assert dt.risk(model, worst.law) == pytest.approx(truth, abs=1e-9)


def test_a_solver_that_overspends_cannot_raise_it(monkeypatch):
    honest = floors.generate_columns

    def careless(*arguments):
        found = honest(*arguments)
        return found._replace(masses=50 * found.masses)

    monkeypatch.setattr(floors, "generate_columns", careless)
    problem, ball = tiny(1), dt.WassersteinBall(0.1)
    floor = dt.robust_floor(problem, ball, effort=0.1)
    assert distance(rounded(problem), floor.law, ball) <= 0.1 + 1e-9
    assert np.bincount(floor.sources, floor.law.weights) == pytest.approx(problem.data.weights)


@pytest.mark.parametrize(
    "ball", [(1e-200, 1.0, 2), (1e-9, 1e-12), (0.1, 1e12, 2), (1e200, 1e12, 2)]
)
def test_extreme_balls_keep_it_below_the_optimum(ball):
    problem, ball = tiny(2, tokens=1), dt.WassersteinBall(*ball)
    floor = dt.robust_floor(problem, ball, functions="transformers", effort=0.1)
    assert 0 <= floor.value <= dt.solve(problem, ball).value + 1e-12


def test_a_stopped_solve_reports_at_least_the_floor():
    task = dt.make_task("fragile-feature", samples=8, actions=2000, layers=3)
    floor = floors.transformer_floor(task.problem, task.balls[-1], Budget())
    solution = dt.solve(task.problem, task.balls[-1], time_limit=0.05)  # which remembers it
    assert solution.status == "time_limit"
    assert solution.value >= solution.lower_bound >= floor.value > 0.05


@pytest.mark.parametrize(
    ("options", "support", "message"),
    [
        ({}, "measures", "support="),
        ({}, tiny(1).data, "support="),
        ({"position_weight": 0.0}, "sequences", "position_weight"),
        ({"resolution": 3}, "sequences", "resolution"),
    ],
)
def test_what_it_cannot_prove_is_refused_by_name(options, support, message):
    with pytest.raises(dt.InputError, match=message):
        dt.robust_floor(tiny(0, **options), dt.WassersteinBall(0.1, support=support))
