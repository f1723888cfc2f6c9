"""Bounds on the error that a user measures: raw targets, their own units, any model."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

import dro_transformer as dt
from dro_transformer._support.files import to_json

Ball = dt.WassersteinBall
ACTIONS = dt.ActionSet.sample(6, dim=1, rng=1)


def draw(samples, seed, scale=1.0):
    x = np.random.default_rng(seed).uniform(-scale, scale, (samples, 2, 1))
    return dt.Dataset(x, 0.8 * x)


def solved(data=None, ball=None, **options):
    problem = dt.Problem(data or draw(300, 0), ACTIONS, grid=dt.Grid(levels=5), **options)
    return dt.solve(problem, ball)


def mse(outputs, data):
    return np.mean((outputs - data.y) ** 2)


def test_rounding_hides_the_error_from_the_risk_but_not_from_the_headline():
    rng = np.random.default_rng(0)
    train, held = (
        dt.Dataset(rng.uniform(-1, 1, (n, 6, 2)), rng.uniform(-0.45, 0.45, (n, 6, 2)))
        for n in (30, 5000)
    )
    problem = dt.Problem(train, dt.ActionSet(V=np.zeros((1, 2, 2))), 1, grid=dt.Grid(levels=3))
    certificate = dt.certify(problem.model([0]), holdout=held)
    assert certificate.risk_bound < 0.002
    assert 0.45**2 / 3 < certificate.mse_limit < certificate.mse_bound < 0.07
    assert not certificate.informative
    assert repr(certificate).startswith("Certificate(mse_bound=0.06")


def test_the_figures_are_in_the_users_units_on_the_scored_coordinates(tmp_path):
    x = np.random.default_rng(0).uniform(0, 1, (900, 2, 2))
    data = dt.Dataset(x, x * [100, 1e6])
    scaling = dt.Scaling(0, 1, target_high=[100, 1e6])
    actions = dt.ActionSet.structured(2)
    problem = dt.Problem(data[:300], actions, 1, scaling=scaling, scored=[True, False])
    dt.solve(problem).model.save(tmp_path / "model.npz")
    model = dt.Transformer.load(tmp_path / "model.npz")
    for part, holdout, name in (
        (data[:300], None, "training"),
        (data[300:], data[300:], "holdout"),
    ):
        certificate = dt.certify(model, holdout=holdout)
        error = np.mean((model.predict(part.x) - part.y)[..., 0] ** 2)
        baseline = part.y[..., 0].var(axis=0).mean()
        found = certificate.measured_on, certificate.measured_mse, certificate.mean_mse
        assert found == pytest.approx((name, error, baseline))
        assert error < certificate.mse_bound < baseline
        assert certificate.informative
        assert certificate.largest_mse == pytest.approx(100**2)
    base = np.mean((model.predict(part.x, quantized=False) - part.y)[..., 0] ** 2)
    assert certificate.routes["holdout_mse_base"].terms["empirical_mse"] == pytest.approx(base)


def test_a_file_of_format_2_holds_the_errors_and_one_of_format_1_needs_its_samples():
    tests = Path(__file__).parents[1]
    saved = dt.Transformer.load(tests / "model/trained_format_2.npz")  # solved(draw(20, 0)).model
    data, certificate = draw(20, 0), dt.certify(saved)
    assert certificate.measured_mse == pytest.approx(mse(saved.predict(data.x), data))
    assert certificate.routes["finite_class_mse"].bound < certificate.largest_mse
    old = dt.certify(dt.Transformer.load(tests / "release/files/model_plain.npz"))
    assert (old.measured_mse, old.mse_bound) == (None, old.largest_mse)
    assert "as data=" in old.routes["finite_class_mse"].withheld


def test_only_scored_tokens_count():
    problem = dt.Problem(draw(9, 0), ACTIONS, 1, scored_tokens=[False, True], causal=True)
    model, held = problem.model([0]), draw(99, 1)
    certificate = dt.certify(model, holdout=dt.Dataset(held.x, held.y + np.array([[50], [0]])))
    error = np.mean((model.predict(held.x) - held.y)[:, 1] ** 2)
    assert certificate.measured_mse == pytest.approx(error)
    assert certificate.mean_mse == pytest.approx(held.y[:, 1].var())
    assert error < certificate.mse_bound < certificate.largest_mse <= 4


def test_the_range_of_the_error_comes_from_the_proved_outputs():
    model = dt.Problem(draw(9, 0), dt.ActionSet(V=[[[0.2]]]), 1).model([0])
    assert dt.certify(model).largest_mse == pytest.approx(1.2**2)
    assert dt.certify(model, target_range=(-0.9, 3)).largest_mse == pytest.approx(3.2**2)


def test_a_target_outside_a_stated_range_leaves_only_the_quantiles():
    fresh, solution = draw(200, 1), solved()
    y = fresh.y.copy()
    y[7] = 50
    held = dt.Dataset(fresh.x, y)
    certificate = dt.certify(solution, holdout=held, ball=Ball(0.01))
    assert (certificate.mse_bound, certificate.target_range) == (math.inf, None)
    for name in ("holdout_mse", "finite_class_mse", "shift_mse"):
        assert "outside [-1, 1], such as 50" in certificate.routes[name].withheld
    assert certificate.quantile_bound(0.9, shifted=False) < 1
    error = mse(solution.model.predict(held.x), held)
    assert certificate.measured_mse == pytest.approx(error)
    assert error < dt.certify(solution, holdout=held, target_range=(-1, 50)).mse_bound < 51**2
    with pytest.raises(dt.InputError, match=r"hold-out set, 2 of .* target_range="):
        dt.certify(solution, holdout=held, target_range=(-1, 49))


@pytest.mark.parametrize(("scale", "margin", "share"), [(1, 0.1, 0.8), (2, 0.9, 0.8 * 0.2**2)])
def test_a_fitted_range_is_called_a_guess_and_widened_at_a_price(scale, margin, share):
    train, held = draw(300, 0), draw(200, 1, scale)
    certificate = dt.certify(solved(train, scaling=dt.Scaling.fit(train)), holdout=held)
    room = margin * np.ptp(train.y)
    ends = train.y.min() - room, train.y.max() + room
    assert np.ravel(certificate.target_range) == pytest.approx(ends)
    deltas = [certificate.routes[name].terms["delta"] for name in ("holdout_mse", "holdout")]
    assert deltas[0] / deltas[1] == pytest.approx(share * 12 / 8)
    assert certificate.range_guessed
    assert certificate.condition.endswith("(a guess)")


@pytest.mark.parametrize("ends", [3, (1, 2, 3), (1, -1), (0, math.inf), ([0, 0], [1, 1])])
def test_a_bad_range_is_refused(ends):
    with pytest.raises(dt.InputError, match="target_range"):
        dt.certify(np.sin, holdout=draw(5, 0), target_range=ends)


def test_errors_beyond_the_floats_give_strict_json():
    solution = solved(draw(30, 0, 1e200), scaling=dt.Scaling(-1e200, 1e200))
    record = json.loads(to_json(dt.certify(solution, holdout=draw(30, 1, 1e200)).to_dict()))
    assert (record["mse_bound"], record["informative"]) == ("inf", False)


def test_errors_below_the_floats_are_refused_and_get_no_bound_of_zero():
    with pytest.raises(dt.InputError, match="too small for a float"):
        dt.certify(solved(draw(30, 0, 1e-170), scaling=dt.Scaling(-1e-170, 1e-170)))
    with pytest.raises(dt.InputError, match="too small for a float"):
        dt.certify(np.negative, holdout=draw(30, 0, 1e-170), target_range=(-1e-170, 1e-170))


@pytest.mark.parametrize("share", [0.5, 0.9, 0.99])
@pytest.mark.parametrize("samples", [1, 28, 29, 100, 1000])
def test_a_quantile_is_the_least_rank_that_is_sure_enough(samples, share):
    ranks = np.random.default_rng(0).permutation(samples) + 1.0
    held = dt.Dataset(np.sqrt(ranks)[:, None, None], np.zeros((samples, 1, 1)))
    sure = [r for r in range(1, samples + 1) if binom.cdf(r - 1, samples, share) >= 0.95]
    certificate = dt.certify(lambda x: x, holdout=held)
    assert certificate.quantile_bound(share) == pytest.approx(min(sure, default=math.inf))
    assert (certificate.mse_bound, certificate.vacuous) == (math.inf, True)


def test_training_samples_and_weighted_ones_give_no_quantile():
    held = dt.Dataset(*np.random.default_rng(0).uniform(-1, 1, (2, 99, 2, 1)), np.arange(99))
    for subject, holdout in ((solved(), None), (solved(), held), (np.sin, held)):
        assert dt.certify(subject, holdout=holdout).quantile_bound(0.5) == math.inf


def test_a_function_a_module_and_an_estimator_get_the_same_certificate():
    from sklearn.linear_model import LinearRegression

    torch = pytest.importorskip("torch")
    train, held = draw(50, 0), draw(400, 1)
    estimator = LinearRegression().fit(train.x.reshape(50, 2), 2 * train.x.reshape(50, 2))
    module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Dropout())
    torch.nn.init.constant_(module[0].weight, 2.0)
    first, *others = (
        dt.certify(subject, holdout=held, target_range=(-1, 1))
        for subject in (lambda x: 2 * x, module, estimator)
    )
    assert [other.mse_bound for other in others] == pytest.approx([first.mse_bound] * 2, rel=1e-5)
    assert first.measured_mse == pytest.approx(mse(np.clip(2 * held.x, -1, 1), held))
    assert first.measured_mse < first.mse_bound < first.mean_mse
    assert f"changed {np.sum(abs(held.x) > 0.5)} of its 800" in first.caveats[-1]


def test_one_target_for_a_sequence_is_read_from_the_last_token():
    x = draw(50, 0).x
    for subject in (lambda x: x, lambda x: x[:, -1, 0]):
        assert dt.certify(subject, holdout=dt.Dataset(x, x[:, -1, 0])).measured_mse == 0


def test_another_model_is_refused_what_it_cannot_have():
    train = draw(50, 0)
    for message, arguments in {
        "Give holdout=": {},
        "no hold-out set": {"holdout": train[:20], "data": train},
        "Only a Transformer": {"holdout": train, "ball": Ball(0.1)},
        "targets have": {"holdout": dt.Dataset(train.x, np.tile(train.y, 2))},
    }.items():
        with pytest.raises(dt.InputError, match=message):
            dt.certify(np.sin, **arguments)


def test_our_own_estimator_keeps_its_record():
    train = draw(40, 0)
    fitted = dt.DPTransformerRegressor(layers=1, effort=0).fit(train.x, train.y)
    assert dt.certify(fitted, holdout=draw(40, 1)) == dt.certify(fitted.model_, holdout=draw(40, 1))


@pytest.mark.parametrize("order", [1, 2])
def test_the_continuous_ball_covers_raw_moves_in_the_users_units(order):
    ball = Ball(0.02, order=order, support="continuous")
    solution, law = solved(draw(50, 0, 10), scaling=dt.Scaling(-10, 10)), draw(25, 2, 10)
    held = law[np.random.default_rng(0).choice(25, 3000)]
    certificate = dt.certify(solution, holdout=held, ball=ball, assume_independent=True)
    worst = dt.worst_case(solution.model, law, ball).law
    error = worst.weights @ ((solution.model.predict(worst.x) - worst.y) ** 2).mean(axis=(1, 2))
    bound = certificate.routes["shift_mse"].bound
    assert certificate.mse_bound < error < bound < 1.3 * error
    on_grid = dt.certify(
        solution, holdout=held, ball=Ball(0.02, order=order), assume_independent=True
    )
    assert bound < on_grid.routes["shift_mse"].bound


@pytest.mark.parametrize("radius", [0, 0.05])
def test_a_search_on_raw_targets_feeds_no_route_about_rounded_ones(radius):
    solution = solved(draw(40, 0), Ball(radius, support="continuous"))
    routes = dt.certify(solution).routes
    for name in ("best_policy", "excess", "concentration", *filter(lambda n: "theo" in n, routes)):
        assert "rounded" in routes[name].withheld
    rounded = dt.risk(solution.model, solution.problem.data)
    alone = dt.certify(solution.model).routes["finite_class"]
    assert alone.terms["empirical_risk"] == pytest.approx(rounded)


def test_a_certificate_under_shift_says_what_must_stay_fixed():
    x = np.random.default_rng(0).uniform(-1, 1, (20, 1, 2))
    data = dt.Dataset(x, x, input_names=["dose", "age"])
    solution = dt.solve(dt.Problem(data, dt.ActionSet.structured(2), 1, movable=[True, False]))
    assert not dt.certify(solution).caveats
    (caveat,) = dt.certify(solution, ball=Ball(0.1, math.inf)).caveats
    assert "fixed, in every sample: the input 'age', the targets." in caveat
