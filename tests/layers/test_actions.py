import itertools
import pickle

import numpy as np
import oracles
import pytest

import dro_transformer as dt


def entries(weights):
    return np.concatenate([weight.ravel() for weight in weights])


def test_sampled_sets_are_nested():
    small, large = (dt.ActionSet.sample(count, 2, rng=3) for count in (10, 100))
    assert all(
        np.array_equal(entries(a), entries(b)) for a, b in zip(small, large[:10], strict=True)
    )
    assert large.W.shape == (100, 2, 4)


def test_a_lattice_holds_every_combination_and_covers_its_box():
    lattice = dt.ActionSet.lattice(3, 1, hidden=1, scale=2.0)
    listed = np.array([entries(action) for action in lattice])
    assert listed.tolist() == [list(row) for row in itertools.product([-2, 0, 2], repeat=6)]
    deepest_hole = np.ones(6)
    assert lattice.covering_radius == pytest.approx(
        np.linalg.norm(listed - deepest_hole, axis=1).min()
    )
    assert dt.ActionSet.sample(3, 1).covering_radius is None


def test_a_product_takes_each_part_from_its_own_set():
    sets = [dt.ActionSet.sample(count, 2, rng=count) for count in (2, 3, 4)]
    for action, (f, s, v) in zip(
        dt.ActionSet.product(*sets), itertools.product(*sets), strict=True
    ):
        assert np.array_equal(entries(action), entries((f.W, f.A, f.b, s.Q, s.K, v.V)))


def test_a_huge_product_is_usable_but_not_written_out():
    part = dt.ActionSet.sample(10_000, 2, rng=0)
    product = pickle.loads(pickle.dumps(dt.ActionSet.product(part, part, part)))
    assert len(product) == 10**12
    assert np.array_equal(product[-1].V, part[-1].V)
    with pytest.raises(dt.InputError, match="Writing out"):
        _ = product.V


def test_joining_sets_of_different_widths_changes_no_layer():
    narrow, wide = (
        dt.ActionSet.sample(2, 2, rng=0, hidden=1, key_dim=3),
        dt.ActionSet.sample(2, 2, rng=1),
    )
    x = np.random.default_rng(0).uniform(-1, 1, (1, 3, 2))
    problem = dt.Problem(dt.Dataset(x, x), narrow + wide, activation="tanh")
    for joined, own in zip(narrow + wide, [*narrow, *wide], strict=True):
        outputs = [oracles.layer(problem, weights, x[0], [1, 1, 1]) for weights in (joined, own)]
        assert outputs[0] == pytest.approx(outputs[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dt.ActionSet(V=np.zeros((0, 2, 2))), "empty"),
        (lambda: dt.ActionSet(V=np.eye(2)), r"shape \(actions, dim, dim\)"),
        (lambda: dt.ActionSet(W=np.ones((3, 2, 4)), V=np.ones((2, 2, 2))), "actions=3"),
        (lambda: dt.ActionSet(V=[[[np.inf]]]), "infinity"),
        (lambda: dt.ActionSet.sample(0, 2), "count=0"),
        (lambda: dt.ActionSet.sample(10**12, 2), "above the limit"),
        (lambda: dt.ActionSet.sample(2, 2, rng=-1), "seed"),
        (lambda: dt.ActionSet.sample(2, 2, hidden=200_000), "hidden=200000.*4,096"),
        (lambda: dt.ActionSet.sample(2, 2, key_dim=5_000_000), "key_dim=5000000.*1,024"),
        (lambda: dt.ActionSet(W=np.zeros((1, 1, 5000))), "hidden=5000"),
        (lambda: dt.ActionSet.lattice(5, 3), r"5\^69"),
        (lambda: dt.ActionSet.sample(1, 1) + dt.ActionSet.sample(1, 2), "dim 1 and 2"),
    ],
)
def test_bad_sets_are_refused(make, message):
    with pytest.raises(dt.InputError, match=message):
        make()
