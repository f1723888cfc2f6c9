import math

import numpy as np
import pytest

import dro_transformer as dt

Ball = dt.WassersteinBall


def tiny(actions=None, tokens=2, dim=1, **options):
    zeros = np.zeros((1, tokens, dim))
    actions = actions or dt.ActionSet.sample(3, dim, rng=0)
    return dt.Problem(dt.Dataset(zeros, zeros), actions, **{"grid": dt.Grid(levels=3), **options})


def test_the_four_theorems_worked_out_by_hand():
    problem, samples = tiny(), 10**6
    distance = 2 * 2 * (math.sqrt(80 / samples) / 2 + math.sqrt(math.log(20) / (2 * samples)))
    lipschitz, error = 4 * math.sqrt(2), dt.lipschitz_constants(problem).quantization_error
    for ball, quantized, theorem, value in (
        (None, True, "3.5", 2 * lipschitz * distance),
        (None, False, "4.5", 2 * lipschitz * distance + 2 * error),
        (Ball(distance / 2), True, "5.7", 2 * lipschitz * distance),
        (Ball(0.1), True, "5.7", lipschitz * (distance + 0.1)),
        (Ball(0.1), False, "5.9", lipschitz * (distance + 0.1) + 2 * error),
    ):
        bound = dt.paper_bound(problem, ball, quantized=quantized, samples=samples)
        assert (bound.theorem, bound.vacuous) == (theorem, value >= 4)
        assert bound.value == pytest.approx(value)


def test_a_lattice_adds_the_action_error():
    problem = tiny(dt.ActionSet.lattice(50, dim=1, scale=0.1))
    finite, every = (dt.paper_bound(problem, quantized=False, all_weights=w) for w in (False, True))
    assert every.value - finite.value == pytest.approx(dt.lipschitz_constants(problem).action_error)


def test_a_ball_with_a_frozen_coordinate_need_not_hold_the_true_law():
    bound = dt.paper_bound(tiny(dim=2, movable=[True, False]), Ball(0.01), samples=10**6)
    lipschitz, distance = bound.terms["lipschitz"], bound.terms["concentration"]
    assert bound.value == pytest.approx(lipschitz * (2 * distance + 0.01))


def test_the_sample_space_is_counted_exactly():
    def count(problem, ball=None):
        return 10 ** dt.paper_bound(problem, ball).terms["log10_sample_space"]

    assert count(tiny(dim=2, scored=[True, False])) == pytest.approx(3**4 * 3**2)
    measures = Ball(0.1, support="measures")
    assert count(tiny(resolution=5), measures) == pytest.approx(math.comb(5 + 6 - 1, 5) ** 2)
    assert count(tiny(tokens=1), measures) == pytest.approx(9)


@pytest.mark.parametrize("movable", [None, [False]])
@pytest.mark.parametrize("ball", [None, Ball(0.001), Ball(0.03, label_weight=0.5)])
def test_the_samples_needed_reach_the_accuracy(ball, movable):
    problem = tiny(movable=movable)
    needed = 10 ** dt.paper_bound(problem, ball).log10_samples_needed(0.5)
    fewer, enough = (dt.paper_bound(problem, ball, samples=int(needed) + k) for k in (0, 1))
    assert enough.value <= 0.5 < fewer.value


def test_no_number_of_samples_beats_the_terms_that_stay():
    assert dt.paper_bound(tiny(), Ball(1.0)).log10_samples_needed(0.5) == math.inf
    assert dt.paper_bound(tiny(), quantized=False).log10_samples_needed(0.5) == math.inf
    assert dt.paper_bound(tiny()).log10_samples_needed(1e6) == 0


@pytest.mark.parametrize("support", ["sequences", "measures"])
def test_a_space_beyond_any_float_stays_in_logarithms(support):
    problem = tiny(tokens=100, dim=80, grid=dt.Grid(levels=2**16))
    bound = dt.paper_bound(problem, Ball(1e-12, support=support))
    assert bound.vacuous
    assert math.isfinite(bound.value)
    assert 70_000 < bound.log10_samples_needed(1e6) < math.inf
    assert dt.paper_bound(problem, Ball(math.inf, support=support)).value == math.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ball": Ball(0.1, order=2)}, "order 1"),
        ({"ball": Ball(0.1, label_weight=math.inf)}, "finite label weight"),
        ({"ball": Ball(0.1, support=tiny().data)}, "scenarios"),
        ({"all_weights": True}, "quantized=False"),
        ({"all_weights": True, "quantized": False}, "lattice"),
        ({"delta": 1.0}, "between 0 and 1"),
    ],
)
def test_what_the_theorems_do_not_cover_is_refused(options, message):
    with pytest.raises(dt.InputError, match=message):
        dt.paper_bound(tiny(), **options)
