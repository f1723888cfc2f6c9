"""A hold-out set of copies is refused, and fresh draws that repeat training samples are not."""

import numpy as np
import pytest

import dro_transformer as dt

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


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_series_is_known_however_it_is_cut(stride):
    series = np.random.default_rng(0).uniform(-1, 1, 300).round(1)
    model = dt.Problem(dt.cut_windows(series[:200], 3, stride=stride), ACTIONS, 1).model([0])
    assert dt.certify(model, holdout=dt.cut_windows(series[197:], 3)).routes["holdout"].bound
    with pytest.raises(dt.InputError, match="repeats 32 or more steps"):
        dt.certify(model, holdout=dt.cut_windows(series[150:299], 3, horizon=1))


def test_a_long_dry_spell_is_no_copy():
    rng = np.random.default_rng(0)
    rain = rng.uniform(0, 1, 2000) * (rng.random(2000) < 0.03)
    model = dt.Problem(dt.cut_windows(rain[:1000], 3), ACTIONS, 1).model([0])
    assert dt.certify(model, holdout=dt.cut_windows(rain[1000:], 3)).routes["holdout"].bound
