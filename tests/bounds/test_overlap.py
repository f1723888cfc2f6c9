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
