"""A hold-out set of copies is refused, and fresh draws that repeat training samples are not."""

import math

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.data import NOTHING, Seen, seen_by
from dro_transformer.data.splitting import check_is_new

ACTIONS = dt.ActionSet.sample(1, dim=1, rng=0)


def samples(values):
    x = np.reshape(values, (-1, 1, 1))
    return dt.Dataset(x, -x)


def certify(train, holdout):
    model = dt.Problem(samples(train), ACTIONS, 1).model([0])
    return dt.certify(model, holdout=samples(holdout))


def draw(population, count, rng):
    return rng.choice(np.linspace(-1, 1, population), count)


COPIES = {
    "same": lambda train, fresh, rng: train,
    "reordered": lambda train, fresh, rng: rng.permutation(train),
    "float32": lambda train, fresh, rng: train.astype(np.float32),
    "part": lambda train, fresh, rng: train[100:160],
    "joined": lambda train, fresh, rng: np.concatenate([fresh, train[:60]]),
}


@pytest.mark.parametrize("population", [3, 50, 2000, 10**6])
@pytest.mark.parametrize("copy", COPIES)
def test_copies_of_training_samples_are_refused(copy, population):
    rng = np.random.default_rng(0)
    train, fresh = draw(population, (2, 200), rng)
    with pytest.raises(dt.InputError, match="no hold-out set"):
        certify(train, COPIES[copy](train, fresh, rng))


def test_one_copy_is_refused_where_nothing_else_repeats():
    train, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 30))
    with pytest.raises(dt.InputError, match="1 of the 31 hold-out samples"):
        certify(train, [*fresh, train[7]])


def test_shuffled_copies_are_refused_though_training_has_a_repeated_row():
    rng = np.random.default_rng(0)
    train, fresh = rng.uniform(-1, 1, (2, 100))
    with pytest.raises(dt.InputError, match="no hold-out set"):
        certify([train[0], *train], rng.permutation([*fresh, *train[:40]]))


@pytest.mark.parametrize("order", [np.asarray, np.sort])
@pytest.mark.parametrize("population", [1, 2, 16, 300])
def test_fresh_draws_from_a_small_population_are_kept_with_a_caveat(population, order):
    rng = np.random.default_rng(population)
    for _ in range(15):
        certificate = certify(order(draw(population, 100, rng)), order(draw(population, 80, rng)))
        assert certificate.routes["holdout"].bound is not None
        assert "small population" in certificate.caveats[0]


def test_a_small_shuffled_part_is_refused_though_training_has_a_repeated_row():
    rng = np.random.default_rng(0)
    train = rng.uniform(-1, 1, 19)
    with pytest.raises(dt.InputError, match="no hold-out set"):
        certify([train[0], *train], rng.permutation(train)[:16])


def refined(data, **options):
    return dt.refine(dt.Problem(data, ACTIONS, 1), effort=0.02, **options)


def with_actions(train, actions):
    return dt.solve(dt.Problem(train, actions, 1))


def reloaded(model):
    model.save("model.npz")
    return dt.Transformer.load("model.npz")


def ball(scenarios):
    return dt.WassersteinBall(0.1, support=scenarios)


STEERED = {
    "scenarios": lambda train, held: dt.solve(dt.Problem(train, ACTIONS, 1), ball(held)),
    "refined scenarios": lambda train, held: refined(train, ball=ball(held)),
    "a rival's scenarios": lambda train, held: (
        dt.choose_radius(
            dt.Problem(train, ACTIONS, 1), [dt.WassersteinBall(0), ball(held)]
        ).solution
    ),
    "start": lambda train, held: refined(train, start=refined(held).model),
    "replaced data": lambda train, held: dt.solve(refined(held).problem.replace(data=train)),
    "joined actions": lambda train, held: with_actions(
        train, ACTIONS + refined(held).problem.actions[0][:1]
    ),
    "saved actions": lambda train, held: with_actions(
        train, reloaded(refined(held).model).provenance.action_sets[0]
    ),
    "scaling": lambda train, held: dt.solve(
        dt.Problem(train, ACTIONS, 1, scaling=dt.Scaling.fit(held, margin=9))
    ),
}


@pytest.mark.parametrize("way", STEERED)
def test_samples_that_steered_training_are_refused(way, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, held, fresh = map(samples, np.random.default_rng(0).uniform(-1, 1, (3, 12)))
    model = reloaded(STEERED[way](train, held).model)
    assert dt.certify(model, holdout=fresh).routes["holdout"].bound is not None
    with pytest.raises(dt.InputError, match="steered a choice"):
        dt.certify(model, holdout=held)


@pytest.mark.parametrize("population", [3, 40])
@pytest.mark.parametrize("way", ["radius", "start"])
def test_a_set_that_steered_is_refused_though_training_has_all_of_its_values(way, population):
    rng = np.random.default_rng(0)
    train, held, fresh = (samples(draw(population, count, rng)) for count in (200, 40, 40))
    if way == "radius":
        balls = [dt.WassersteinBall(0), dt.WassersteinBall(0.1)]
        solution = dt.choose_radius(dt.Problem(train, ACTIONS, 1), balls, validation=held).solution
    else:
        solution = refined(train, start=with_actions(held, ACTIONS).model)
    assert dt.certify(solution, holdout=fresh).routes["holdout"].bound is not None
    with pytest.raises(dt.InputError, match="no hold-out set"):
        dt.certify(solution, holdout=held[::-1])


@pytest.mark.parametrize("digits", [1, 9])
def test_copied_rows_that_were_split_at_random_are_refused(digits):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.repeat(rng.uniform(-1, 1, 40).round(digits), 10))
    with pytest.raises(dt.InputError, match="no hold-out set"):
        certify(rows[:300], rows[300:])


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_series_is_known_however_it_is_cut(stride):
    series = np.random.default_rng(0).uniform(-1, 1, 300).round(1)
    model = dt.Problem(dt.cut_windows(series[:200], 3, stride=stride), ACTIONS, 1).model([0])
    assert dt.certify(model, holdout=dt.cut_windows(series[197:], 3)).mse_interval
    with pytest.raises(dt.InputError, match="repeats 32 or more steps"):
        dt.certify(model, holdout=dt.cut_windows(series[150:299], 3, horizon=1))


def test_a_long_dry_spell_is_no_copy():
    rng = np.random.default_rng(0)
    rain = rng.uniform(0, 1, 2000) * (rng.random(2000) < 0.03)
    model = dt.Problem(dt.cut_windows(rain[:1000], 3), ACTIONS, 1).model([0])
    assert dt.certify(model, holdout=dt.cut_windows(rain[1000:], 3)).mse_interval


def windows_model(data):
    return dt.Problem(data, ACTIONS, 1, scaling=dt.Scaling(-200, 200)).model([0])


def test_the_latest_windows_are_kept_though_both_parts_have_a_dry_spell():
    series = np.random.default_rng(0).uniform(1, 9, 120).round(1)
    series[30:36] = series[102:108] = 0
    data = dt.cut_windows(series / 10, 3)
    model = windows_model(data[:29])
    assert "1 of the 10" in dt.certify(model, holdout=data[29:]).caveats[-1]
    with pytest.raises(dt.InputError, match="2 of the 11"):
        dt.certify(model, holdout=data[28:])


SERIES = {
    "rain": lambda rng, n: rng.exponential(1, n).round(1) * (rng.random(n) < 0.1),
    "spells": lambda rng, n: rng.random(n) * np.repeat(rng.random(n // 10) < 0.8, 10) + math.pi,
    "saturated": lambda rng, n: np.cumsum(rng.normal(0, 0.2, n)).clip(-1, 1),
    "smooth": lambda rng, n: np.cumsum(rng.normal(0, 0.1, n)).round(1),
    "switch": lambda rng, n: 100.0 * (np.cumsum(rng.random(n) < 0.05) % 2),
    "counts": lambda rng, n: rng.poisson(1, n),
    "schedule": lambda rng, n: np.resize(rng.random(12), n),
}


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("kind", SERIES)
def test_the_latest_windows_of_a_series_that_repeats_itself_are_kept(kind, stride):
    for seed, steps in enumerate([200, 400, 2000] * 4):
        series, cut = SERIES[kind](np.random.default_rng(seed), steps), steps * 3 // 4
        train, held = (
            dt.cut_windows(s, 3, stride=stride) for s in (series[:cut], series[cut - 3 :])
        )
        check_is_new(held, seen_by(train), NOTHING)
        with pytest.raises(dt.InputError, match="no hold-out set"):
            check_is_new(train, seen_by(train), NOTHING)


@pytest.mark.parametrize(("low", "width"), [(1.7e9, 50), (1.7e9, 1e5), (0, 1e-60), (1e60, 1e60)])
def test_data_that_float32_blurs_is_compared_in_all_its_digits(low, width, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, fresh = (
        dt.Dataset(x, x) for x in low + width * np.random.default_rng(0).random((2, 60, 2, 1))
    )
    problem = dt.Problem(train, ACTIONS, 1, scaling=dt.Scaling(low, low + width))
    model = reloaded(problem.model([0]))
    assert not dt.certify(model, holdout=fresh).caveats
    with pytest.raises(dt.InputError, match="no hold-out set"):
        dt.certify(model, holdout=train[5:9])
    with pytest.raises(dt.InputError, match="not the 60"):
        dt.certify(model, data=fresh)


def test_a_record_without_all_digits_says_that_it_cannot_tell():
    train, fresh = map(samples, 1.7e9 + np.random.default_rng(0).random((2, 60)))
    (caveat,) = check_is_new(fresh, Seen(seen_by(train).samples), NOTHING)
    assert "too few to tell" in caveat


@pytest.mark.parametrize("copies", [2, 3, 10])
@pytest.mark.parametrize("count", [8, 30, 100])
def test_training_samples_are_refused_however_often_training_repeats_them(copies, count):
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, 100)
    with pytest.raises(dt.InputError, match="no hold-out set"):
        certify(rng.permutation(np.repeat(rows, copies)), rng.permutation(rows)[:count])


def test_a_value_that_many_samples_may_have_is_no_copy():
    train, fresh = np.random.default_rng(0).uniform(-1, 1, (2, 30, 3, 1))
    train[4] = fresh[9] = 0
    assert check_is_new(dt.Dataset(fresh, fresh), seen_by(dt.Dataset(train, train)), NOTHING)
