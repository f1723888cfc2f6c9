import itertools
import json
import math

import numpy as np
import oracles
import pytest
from scipy.stats import binom

import dro_transformer as dt
from dro_transformer._support.betting import upper_mean_of_sample
from dro_transformer._support.files import to_json
from dro_transformer.certificates.confidence import lower_limit, upper_limit
from dro_transformer.data import marked

Ball = dt.WassersteinBall
ACTIONS = dt.ActionSet.sample(6, dim=1, rng=1)


def draw(samples, seed, **options):
    x = np.random.default_rng(seed).uniform(-1, 1, (samples, 2, 1))
    return dt.Dataset(x, 0.8 * x, **options)


def problem_of(data=None, actions=ACTIONS, **options):
    return dt.Problem(data or draw(300, 0), actions, grid=dt.Grid(levels=5), **options)


def open_routes(certificate):
    return {name for name, route in certificate.routes.items() if not route.withheld}


def divergence(a, v):
    return a * math.log(a / v) + (1 - a) * math.log((1 - a) / (1 - v))


@pytest.mark.parametrize(
    ("samples", "bound"), [(35, 2.52), (1e3, 0.210), (1e4, 0.081), (1e5, 0.055)]
)
def test_the_limit_for_ten_thousand_policies(samples, bound):
    assert upper_limit(0.045, 8.0, math.log(1e4 / 0.05) / samples) == pytest.approx(bound, rel=0.01)


@pytest.mark.parametrize("samples", [1, 7, 60])
def test_the_limits_cover_every_coin(samples):
    heads, evidence = np.arange(samples + 1), math.log(10) / samples
    upper = np.array([upper_limit(k / samples, 1.0, evidence) for k in heads])
    lower = np.array([lower_limit(k / samples, 1.0, evidence) for k in heads])
    for chance in np.linspace(0, 1, 101):
        odds = binom.pmf(heads, samples, chance)
        assert max(odds[upper < chance].sum(), odds[lower > chance].sum()) <= 0.1 + 1e-12


def betting(losses, largest, delta, policies=1):
    return largest * upper_mean_of_sample(np.array(losses) / largest, math.log(delta / policies))


def test_the_routes_bet_on_their_losses_and_a_saved_mean_gets_chernoffs_bound():
    solution, holdout = dt.solve(problem_of()), draw(200, 1)
    certificate = dt.certify(solution, holdout=holdout, delta=0.1)
    routes, model, data = certificate.routes, solution.model, solution.problem.data
    for name, samples, policies in (("finite_class", data, 36), ("holdout", holdout, 1)):
        for suffix, targets in (("", model.grid.quantize(samples.y)), ("_mse", samples.y)):
            losses = ((model.predict(samples.x) - targets) ** 2).mean(axis=(1, 2))
            route = routes[name + suffix]
            bound = betting(losses, certificate.largest_loss, route.terms["delta"], policies)
            assert route.bound == pytest.approx(bound)
    for route, mean, scale, policies in (
        (dt.certify(model).routes["finite_class"], solution.value, certificate.largest_loss, 36),
        (routes["best_policy"], solution.lower_bound, 4.0, 1),
    ):
        price = math.log(policies / route.terms["delta"]) / 300
        assert divergence(mean / scale, route.bound / scale) == pytest.approx(price)
    assert certificate.risk_bound == min(routes["finite_class"].bound, routes["holdout"].bound)
    assert certificate.excess_bound == certificate.risk_bound - routes["best_policy"].bound


@pytest.mark.parametrize("ball", [None, Ball(0.05)])
@pytest.mark.parametrize("holdout", [None, draw(50, 1)])
@pytest.mark.parametrize("origin", ["fixed", "chosen"])
def test_the_routes_that_apply_spend_all_of_delta(origin, holdout, ball):
    solution = dt.solve(problem_of(draw(50, 0), marked(ACTIONS, origin)))
    routes = dt.certify(solution, holdout=holdout, ball=ball, delta=0.1).routes
    derived = ("theorem", "raw_shift", "best_policy_base")  # from the event of another route
    shares = [r.terms.get("delta", 0) for n, r in routes.items() if not n.startswith(derived)]
    assert sum(shares) == pytest.approx(0.1 if holdout or origin == "fixed" else 0)


@pytest.mark.parametrize("seed", range(30))
def test_no_sample_passes_the_largest_loss(seed):
    problem = oracles.random_problem(seed, whole=seed % 3 == 0)
    model, grid = problem.model([0] * problem.layers), problem.grid
    certificate = dt.certify(model)
    shape = (300, *problem.data.x.shape[1:])
    x = np.random.default_rng(seed).uniform(
        1.2 * grid.low - 0.2 * grid.high, 2 * grid.high + 1, shape
    )
    for quantized, largest in (
        (True, certificate.largest_loss),
        (False, certificate.largest_base_loss),
    ):
        outputs = model.predict(np.clip(x, grid.low, grid.high), quantized=quantized)
        farthest = np.maximum(outputs - grid.low, grid.high - outputs)[..., model.scored]
        assert (farthest**2).sum(axis=-1).max() <= largest * (1 + 1e-12)


def test_a_model_with_a_narrow_range_has_a_smaller_largest_loss():
    model = problem_of(actions=dt.ActionSet(V=[[[0.1]]])).model([0, 0])
    certificate = dt.certify(model)
    assert (certificate.largest_loss, certificate.largest_base_loss) == pytest.approx((1, 1.01**2))


def test_the_shift_bound_is_the_dual_by_enumeration():
    problem, ball = problem_of(draw(12, 0)), Ball(0.1, label_weight=0.7, order=2)
    solution = dt.solve(problem)
    route = dt.certify(solution, ball=ball).routes["shift"]
    sequences = np.array(list(itertools.product(np.linspace(-1, 1, 5), repeat=2)))[..., None]
    outputs = np.array([oracles.flow(problem, solution.policy, x) for x in sequences])
    losses = ((outputs[:, None] - sequences) ** 2).mean(axis=(2, 3))
    duals, gamma = [], route.terms["multiplier"]
    for sample in zip(problem.data.x, problem.data.y, strict=True):
        x, y = (
            np.sqrt(((sequences - oracles.snap(problem.grid, s)) ** 2).mean(axis=(1, 2)))
            for s in sample
        )
        duals.append((losses - gamma * (x[:, None] + 0.7 * y) ** 2).max())
    limit = betting(duals, route.terms["largest_loss"], route.terms["delta"], 36 * 32)
    assert route.bound == pytest.approx(gamma * 0.1**2 + limit)


@pytest.mark.parametrize("radius", [0.1, math.inf])
@pytest.mark.parametrize("time_limit", [0, None])
def test_the_shift_bound_is_above_the_worst_case_however_early_it_stops(radius, time_limit):
    solution = dt.solve(problem_of())
    routes = dt.certify(solution, ball=Ball(radius), time_limit=time_limit).routes
    worst = dt.worst_case(solution.model, solution.problem.data, Ball(radius)).upper
    assert worst <= routes["shift"].bound <= routes["raw_shift"].bound
    assert routes["raw_shift"].terms["quantized_radius"] == pytest.approx(radius + 4 * 0.25)


UNFIXED = {
    "Nothing records": lambda: problem_of(actions=dt.ActionSet(V=ACTIONS.V)),
    "chose the actions": lambda: problem_of(actions=marked(ACTIONS, "chosen")),
    "chose the scaling": lambda: problem_of(scaling=dt.Scaling.fit(draw(300, 0))),
    "unequal weights": lambda: problem_of(draw(300, 0, weights=np.arange(300))),
}


@pytest.mark.parametrize("reason", UNFIXED)
def test_a_failed_assumption_leaves_only_the_holdout_also_after_saving(reason, tmp_path):
    dt.solve(UNFIXED[reason]()).model.save(tmp_path / "model.npz")
    model = dt.Transformer.load(tmp_path / "model.npz")
    certificate = dt.certify(model)
    assert certificate.vacuous
    assert certificate.risk_bound == certificate.largest_loss
    assert not open_routes(certificate)
    assert reason in certificate.routes["finite_class"].withheld
    assert "holdout" in certificate.routes["finite_class"].withheld
    assert bool(open_routes(dt.certify(model, assume_fixed=True))) == (reason == "Nothing records")
    held = dt.certify(model, holdout=draw(200, 1), ball=Ball(0.01))
    assert held.risk_bound < held.largest_loss
    assert open_routes(held) == {
        name for name in held.routes if "holdout" in name or "shift" in name
    }


def test_a_saved_model_with_its_samples_has_the_certificate_of_its_solution(tmp_path):
    solution = dt.solve(problem_of(), Ball(0.05))
    solution.model.save(tmp_path / "model.npz")
    model, data = dt.Transformer.load(tmp_path / "model.npz"), solution.problem.data
    assert dt.certify(model, data=data) == dt.certify(solution)
    assert "as data" in dt.certify(model).routes["shift"].withheld
    with pytest.raises(dt.InputError, match="not the 300"):
        dt.certify(model, data=draw(300, 1))


def test_the_lower_bound_needs_a_search_of_the_same_problem_at_radius_zero():
    robust, empirical = dt.solve(problem_of(), Ball(0.2)), dt.solve(problem_of())
    assert "radius 0" in dt.certify(robust).routes["excess"].withheld
    route = dt.certify(robust, empirical=empirical).routes["best_policy"]
    assert route.terms["empirical_optimum"] == empirical.lower_bound < robust.lower_bound
    others = problem_of(draw(300, 1)), problem_of(actions=ACTIONS[:5]), problem_of(beta=1.0)
    for other in (robust, *map(dt.solve, others)):
        with pytest.raises(dt.InputError, match="radius 0"):
            dt.certify(robust, empirical=other)


def test_an_unfinished_search_pays_its_gap():
    solution = dt.solve(problem_of(actions=dt.ActionSet.lattice(20, dim=1)), time_limit=0)
    routes = dt.certify(solution).routes
    assert routes["theorem_3.5"].terms["solver_gap"] == solution.gap > 0
    assert routes["best_policy"].bound <= solution.lower_bound
    assert 14 * math.log(20) < routes["finite_class"].terms["log_policies"] < 18 * math.log(20)
    assert routes["theorem_4.5_all_weights"].terms["action"] > 0


def test_scenarios_give_no_result_about_a_ball():
    certificate = dt.certify(dt.solve(problem_of(draw(20, 0)), Ball(0.1, support=draw(5, 1))))
    assert open_routes(certificate) == {name for name in certificate.routes if "finite" in name}
    assert all("scenarios" in certificate.routes[n].withheld for n in ("shift", "theorem_5.7"))


def test_samples_that_chose_the_radius_are_no_holdout():
    validation = draw(40, 1)
    choice = dt.choose_radius(problem_of(), [Ball(0.01), Ball(0.1)], validation=validation)
    with pytest.raises(dt.InputError, match="steered a choice"):
        dt.certify(choice.solution, holdout=validation)
    certificate = dt.certify(choice.solution)
    assert certificate.risk_bound < certificate.largest_loss
    assert "chose the ball" in certificate.routes["shift"].withheld


def test_a_policy_that_no_search_chose_needs_its_samples():
    problem = problem_of(draw(10, 0))
    assert dt.certify(problem.model([1, 2])).vacuous
    route = dt.certify(problem.model([1, 2]), data=problem.data).routes["finite_class"]
    assert route.terms["empirical_risk"] == pytest.approx(oracles.risks(problem)[1, 2])


def test_a_weighted_holdout_is_withheld():
    holdout = draw(9, 1, weights=np.arange(9))
    routes = dt.certify(dt.solve(problem_of()), holdout=holdout).routes
    assert "unequal weights" in routes["holdout"].withheld


def test_windows_and_clipped_targets_get_a_caveat():
    fresh = draw(50, 1)
    solution = dt.solve(problem_of(draw(50, 0, windows=True)))
    holdout = dt.Dataset(fresh.x, 2 * fresh.y)
    windows, clipped = dt.certify(
        solution, holdout=holdout, ball=Ball(0.1), assume_independent=True
    ).caveats
    assert "windows of one series" in windows
    assert "values of y lie outside" in clipped


@pytest.mark.parametrize(("inputs", "targets"), [(2, 1), (1, 2)])
def test_padded_widths_a_position_and_unequal_masses_are_certified(inputs, targets):
    rng = np.random.default_rng(0)
    x, y = (rng.uniform(0, 10, (2200, 2, width)) for width in (inputs, targets))
    data, actions = dt.Dataset(x, y), dt.ActionSet.sample(4, dim=3, rng=0)
    options = {"scaling": dt.Scaling(0, 10), "position": True, "resolution": 3}
    solution = dt.solve(dt.Problem(data[:200], actions, grid=dt.Grid(levels=3), **options))
    certificate = dt.certify(solution, ball=Ball(0.01))
    assert dt.risk(solution.model, data[200:]) < certificate.risk_bound < 4 * targets
    assert certificate.risk_bound < certificate.routes["shift"].bound


def test_an_overflow_is_written_as_infinity_in_strict_json():
    actions = dt.ActionSet.sample(1, dim=1, rng=0, scale=1e30)
    certificate = dt.certify(dt.solve(problem_of(actions=actions, layers=8)))
    record = json.loads(to_json(certificate.to_dict()))
    assert record["routes"]["theorem_4.5"]["bound"] == "inf"
    assert record["routes"]["theorem_4.5"]["vacuous"]
    assert record["risk_bound"] <= 4


@pytest.mark.parametrize("delta", [0, 1, -0.1, math.nan, "0.05", 1e-320])
def test_a_bad_delta_is_refused(delta):
    with pytest.raises(dt.InputError, match="delta="):
        dt.certify(problem_of().model([0, 0]), delta=delta)


@pytest.mark.parametrize("name", ["holdout", "data"])
def test_a_shape_that_the_model_does_not_take_is_refused(name):
    wrong = dt.Dataset(np.zeros((4, 3, 1)), np.zeros((4, 3, 1)))
    with pytest.raises(dt.InputError, match="takes sequences of shape"):
        dt.certify(problem_of().model([0, 0]), **{name: wrong})
