"""The token-wise bound and its attack, against enumeration and against the layer's definition."""

import math
from dataclasses import replace

import numpy as np
import oracles
import pytest
import robust_oracles as oracle

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.layers.compiled import Effort, pack_model
from dro_transformer.measures import GroundCost
from dro_transformer.model import Network, setting_of
from dro_transformer.robust.relaxed import ascent, tokenwise
from dro_transformer.robust.relaxed.ascent import PerturbationSet, Starts, climb
from dro_transformer.robust.relaxed.kernels import bound_subdomains
from dro_transformer.robust.relaxed.tokenwise import rules_of

KINDS = ("grid", "continuous", "base")


def perturbations_of(problem, ball, kind):
    setting = setting_of(problem, quantized=kind != "base")
    centre = setting.to_box(problem.data)
    network = Network(setting, problem.model((0,) * problem.layers).weights)
    centre = centre.rounded(setting.grid) if kind == "grid" else centre
    return PerturbationSet(
        network, centre, GroundCost(ball.label_weight, ball.order), kind == "grid"
    )


def random_perturbations(seed):
    """Two samples under any options of the layer, the loss and the ball."""
    rng = np.random.default_rng(seed)
    tokens, columns = (
        int(rng.choice([1, 2, 3, 5, 9, 18])),
        int(rng.choice([1, 1, 1, 2, 2, 2, 2, 2, 3, 6])),
    )
    position, extra, heads = (bool(rng.random() < 0.25) for _ in range(3))
    dim, tokens = columns + position + extra, min(tokens, 3) if columns > 2 else tokens
    low = rng.choice([-1.0, -0.3, 20.0], dim, p=[0.8, 0.15, 0.05])
    high = low + rng.choice([2.0, 0.7], dim)
    size = rng.choice([0.4, 1.0, 2.0])
    sets = [
        dt.ActionSet(*(size * getattr(drawn, name) for name in "WAbQKV"))
        for _ in range(rng.integers(1, 4))
        for drawn in [dt.ActionSet.sample(1, dim, rng=rng, heads=1 + heads)]
    ]
    if seed % 4 == 3:
        sets = [oracles.with_bias(actions, rng) for actions in sets]
    problem = dt.Problem(
        dt.Dataset(*rng.uniform(low[:columns], high[:columns], (2, 2, tokens, columns))),
        sets,
        grid=dt.Grid(low, high, rng.choice([3, 8, 21, 400], dim)),
        beta=rng.choice([0.0, 0.5, 0.5, 3.0, 40.0]),
        activation=str(rng.choice(["relu", "tanh"])),
        position=position,
        width=dim,
        residual=rng.random() < 0.3,
        causal=rng.random() < 0.3,
        scored_tokens=np.append(rng.random(tokens - 1) < rng.choice([0.5, 1, 1]), True),
        scored=np.append(True, rng.random(columns - 1) < 0.7),
        movable=rng.random(columns) < 0.9,
    )
    ball = dt.WassersteinBall(0.1, rng.choice([0.3, 1.0, math.inf]), rng.integers(1, 3))
    return perturbations_of(problem, ball, KINDS[seed % 3]), rng


def harmful_places(perturbations, rng, count=12):
    """Where the attack ends from random starts, and some places at random."""
    x = perturbations.centre.x
    samples = rng.integers(len(x), size=count)
    moves = rng.standard_normal((count, *x.shape[1:])) * 100 ** -rng.random((count, 1, 1))
    starts = Starts(samples, np.sqrt(perturbations.squared(moves)), moves)
    found = climb(perturbations, starts, 0.5, 0)
    scattered = perturbations.place(x[samples] + moves, x[samples])
    return np.append(found.samples, samples), np.vstack([found.atoms[:, 0], scattered]), found


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(ascent, "_JOB_WORK", 2e4)
    monkeypatch.setattr(tokenwise, "_LEAST_ROUND", 6)


@pytest.mark.parametrize("seed", range(48))
def test_a_subdomain_bounds_the_move_that_it_is_drawn_tightly_around(seed):
    perturbations, rng = random_perturbations(seed)
    network, rules = perturbations.network, rules_of(perturbations)
    samples, inputs, _ = harmful_places(perturbations, rng, 4)
    x, y = perturbations.centre.x[samples], perturbations.centre.y[samples]
    lengths = np.sqrt(perturbations.squared(inputs - x))[:, None]
    shifts = np.zeros((len(x), 2))
    shifts[:, : len(rules.movable)] = (perturbations.masses @ (inputs - x))[:, rules.movable[:2]]
    room = lengths * rng.choice([0, 0, 0.1, 1], (len(x), 1))
    subdomains = np.hstack([0 * lengths, lengths, shifts - room, shifts + room])
    cuts = rng.integers(1, {3: 3, 4: 2, 5: 2}.get(rules.axes, 10), len(x))
    efforts = [
        Effort(0.03 * float(length), int(rng.choice([1, 6, 30]))) for length in lengths[:, 0]
    ]
    stack = pack_model(network.setting.layer, network.weights)
    subdomains, heights, _ = bound_subdomains(stack, rules, x, y, subdomains, cuts, efforts)
    assert (subdomains[:, 0] <= lengths[:, 0]).all()
    outputs, loss = network.outputs(inputs), network.setting.loss
    assert (heights[:, 0] >= loss(outputs, y)).all()
    for multiplier, column in zip(rules.target_multipliers[1:], heights.T[1:], strict=True):
        targets = perturbations.best_targets(outputs, y, multiplier)
        assert (column >= loss(outputs, targets) - multiplier * loss(targets, y)).all()


@pytest.mark.parametrize("seed", range(101, 113))
def test_the_bound_is_above_every_attack(seed, short_rounds):
    perturbations, rng = random_perturbations(seed)
    attack = tokenwise.TokenwiseAttack(perturbations)
    for max_cost in [0.02, 0.3] * 4:
        attack.advance(max_cost, Budget(threads=1))
    _, _, found = harmful_places(perturbations, rng)
    for multiplier in (0.0, 0.3, 1.0, 3.0, 30.0):
        assert (
            attack.dual(multiplier)[found.samples] >= found.losses - multiplier * found.costs
        ).all()
        assert (attack.dual(multiplier) >= attack.envelopes.dual(multiplier)).all()


@pytest.mark.parametrize("seed", range(14))
def test_the_bracket_holds_what_enumeration_finds(seed, short_rounds):
    problem, ball = oracle.random_case(seed, matched=True)
    table, losses = oracle.moves(problem, (0,) * problem.layers, ball)
    attack = tokenwise.TokenwiseAttack(perturbations_of(problem, ball, "grid"))
    for _ in range(7):
        attack.advance(ball.radius**ball.order, Budget(threads=1))
    for multiplier in (0.0, 0.3, 1.0, 3.0, 30.0):
        truth = oracle.duals(table, losses, multiplier)
        assert (attack.envelopes.dual(multiplier) <= truth + 1e-9).all()
        assert (attack.dual(multiplier) >= truth - 1e-12).all()


def averaging(tokens, samples=3):
    """A model that returns the mean of its tokens, and samples whose targets are that mean."""
    x = np.random.default_rng(0).choice(np.linspace(-1, 1, 21), (samples, tokens, 2))
    data = dt.Dataset(x, np.broadcast_to(x.mean(axis=1, keepdims=True), x.shape))
    return dt.Problem(data, dt.ActionSet(V=[np.eye(2)]), layers=1).model([0]), data


@pytest.mark.parametrize(
    ("support", "quantized", "label_weight"),
    [("sequences", True, 1.0), ("continuous", True, math.inf), ("continuous", False, 1.0)],
)
def test_on_long_sequences_the_law_is_in_the_ball_and_the_bracket_is_narrow(
    support, quantized, label_weight, short_rounds
):
    (model, data), ball = (
        averaging(16, samples=2),
        dt.WassersteinBall(0.1, label_weight, support=support),
    )
    worst = dt.worst_case(model, data, ball, gap=0.1, quantized=quantized)
    assert worst.status == "gap_reached"
    assert 0.1 < worst.lower < worst.upper <= worst.lower + 0.1
    outputs = model.predict(worst.law.x, quantized=quantized)
    risk = worst.law.weights @ ((outputs - worst.law.y) ** 2).sum(axis=2).mean(axis=1)
    assert risk == pytest.approx(worst.lower)
    y = model.grid.quantize(data.y) if support == "sequences" else data.y
    inputs, targets = (
        ((now - before[worst.origins]) ** 2).sum(axis=2).mean(axis=1)
        for now, before in ((worst.law.x, data.x), (worst.law.y, y))
    )
    assert worst.law.weights @ oracle.costs(ball, inputs, targets) <= ball.radius + 1e-9


def test_the_base_models_bracket_holds_a_worst_case_known_by_hand(short_rounds):
    # The mean moves by at most the length of the move, so order 2 raises the loss to the radius².
    (model, data), ball = averaging(12), dt.WassersteinBall(0.1, math.inf, 2, "continuous")
    worst = dt.worst_case(model, data, ball, gap=0.04, quantized=False)
    assert 0.0099 < worst.lower <= 0.01 + 1e-12 < worst.upper
    still = dt.worst_case(model, data, replace(ball, radius=0.0), quantized=False)
    assert (still.status, still.upper) == ("optimal", pytest.approx(0))
    with pytest.raises(dt.InputError, match="support='continuous'"):
        dt.worst_case(model, data, dt.WassersteinBall(0.1), quantized=False)


def test_neither_threads_nor_a_cluster_change_the_bracket(short_rounds):
    distributed = pytest.importorskip("distributed")
    (model, data), ball = averaging(12), dt.WassersteinBall(0.1, math.inf)
    options = {"processes": False, "n_workers": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        places = ({"threads": 1}, {"threads": 3}, {"client": client})
        found = [dt.worst_case(model, data, ball, gap=0.2, **place) for place in places]
    assert len({(worst.lower, worst.upper) for worst in found}) == 1


def test_training_on_long_sequences_returns_a_proved_value(short_rounds):
    (_, data), ball = averaging(6, samples=3), dt.WassersteinBall(0.05, math.inf)
    problem = dt.Problem(data, dt.ActionSet(V=[np.eye(2), 0.5 * np.eye(2)]), 1)
    robust = dt.solve(problem, ball, gap=0.2)
    assert robust.status == "gap_reached"
    own, other = (dt.worst_case(problem.model([k]), data, ball, gap=0.2) for k in (0, 1))
    assert robust.lower_bound <= min(own.upper, other.upper)
    assert (own, other)[robust.policy[0]].lower <= robust.value


def test_the_base_models_shift_certificate_needs_no_quantization_term():
    def draw(samples, seed):
        x = np.random.default_rng(seed).uniform(-1, 1, (samples, 2, 1))
        return dt.Dataset(x, np.broadcast_to(x.mean(axis=1, keepdims=True), x.shape))

    problem = dt.Problem(draw(5, 0), dt.ActionSet(V=[[[1.0]]]), 1, grid=dt.Grid(levels=5))
    ball = dt.WassersteinBall(0.2, math.inf, support="continuous")
    certificate = dt.certify(dt.solve(problem), holdout=draw(120, 1), ball=ball)
    route = certificate.routes["raw_shift_base"]
    # Moving both tokens of a sample to the far wall gains its distance, up to 2, per unit of cost.
    assert 0.2 * 1.5 < route.bound < 1.2
    assert "quantization" not in route.terms
