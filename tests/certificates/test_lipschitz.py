"""No constant is exceeded by a seeded search, random or by gradient ascent."""

import itertools
import math

import numpy as np
import oracles
import pytest

import dro_transformer as dt

SLACK = 1 + 1e-7  # distances that are short lose that much to rounding


def odd_model(seed):
    """A model in a box off centre, with any position weight and any resolution."""
    problem = oracles.random_problem(seed)
    problem = problem.replace(beta=[0.0, 0.1, 1.0, 8.0][seed % 4])
    if seed >= 12:
        problem = oracles.extended(problem, 7 * seed % 16)
    return problem.model([0] * problem.layers), problem


def one_sample(actions, layers=1, tokens=2, **options):
    zeros = np.zeros((1, tokens, actions.dim))
    return dt.Problem(dt.Dataset(zeros, zeros), actions, layers, **options)


def steepest_ratio(model, tokens, seed, depth=None):
    """Climb on how much the first `depth` layers stretch the distance between two sequences."""
    torch = pytest.importorskip("torch")
    counts = oracles.counts(tokens, model.resolution)
    units = torch.tensor(np.repeat(np.arange(tokens), counts))
    plans = torch.tensor(sorted(set(itertools.permutations(units.tolist()))))
    travel = model.position_weight * ((plans - units).double() / tokens).square().mean(-1)
    low, high = torch.tensor(model.grid.low), torch.tensor(model.grid.high)

    def distance(pair):
        gaps = pair[0][:, units][:, None] - pair[1][:, plans]
        return (gaps.square().sum(-1).mean(-1) + travel).amin(-1).add(1e-300).sqrt()

    def flow(x):
        for weights in model.weights[:depth]:
            W, A, b, Q, K, V = map(torch.tensor, weights)
            masses = torch.tensor(counts).double().expand(tokens, -1)
            prior = (masses.tril() if model.causal else masses).log()
            moved = getattr(torch, model.activation)(x @ A.T + b) @ W.T + model.residual * x
            for q, k, v in zip(Q, K, V, strict=True) if V.ndim == 3 else [(Q, K, V)]:
                moved = (
                    moved + (model.beta * (x @ q.T) @ (x @ k.T).mT + prior).softmax(-1) @ x @ v.T
                )
            x = moved.clamp(low, high)
        return x

    rng = np.random.default_rng(seed)
    shape = (24, tokens, len(low))
    place = torch.tensor(rng.normal(0, 1.5, shape), requires_grad=True)
    move = torch.tensor(rng.normal(0, 1, shape), requires_grad=True)
    lengths = torch.tensor(10 ** rng.uniform(-3, 0.5, (24, 1, 1)))
    steepest = 0.0
    for _ in range(40):
        pair = low + (high - low) * torch.stack([place, place + lengths * move]).sigmoid()
        ratios = distance(flow(pair)) / distance(pair)
        steepest = max(steepest, ratios.max().item())
        slopes = torch.autograd.grad(ratios.sum(), [place, move])
        for variable, slope in zip((place, move), slopes, strict=True):
            variable.data += 0.15 * slope.sign()
    return steepest


@pytest.mark.parametrize("seed", range(24))
def test_gradient_ascent_exceeds_neither_the_layer_constant_nor_that_of_the_flow(seed):
    model, problem = odd_model(seed)
    constants, tokens = dt.lipschitz_constants(model), problem.data.x.shape[1]
    assert steepest_ratio(model, tokens, seed, depth=1) <= constants.layers[0] * SLACK
    assert steepest_ratio(model, tokens, seed) <= constants.flow * SLACK


def test_the_ascent_attains_a_sharp_constant_and_refutes_one_without_reweighting():
    linear = one_sample(dt.ActionSet(W=[[[0.5]]], A=[[[1.4]]]), grid=dt.Grid(0, 1)).model([0])
    assert dt.lipschitz_constants(linear).flow == pytest.approx(0.7)
    assert steepest_ratio(linear, 2, 0) == pytest.approx(0.7)
    # Attention that picks the largest of four tokens hands its move to all: a stretch of √4 V.
    picking = dt.ActionSet(Q=[[[1.0]]], K=[[[1.0]]], V=[[[0.9]]])
    model = one_sample(picking, tokens=4, beta=20.0, grid=dt.Grid(0, 1)).model([0])
    assert 0.9 * 1.9 < steepest_ratio(model, 4, 0) < dt.lipschitz_constants(model).flow


def test_a_causal_average_stretches_more_than_a_plain_one_and_one_scored_token_more_still():
    averaging = one_sample(dt.ActionSet(V=[[[1.0]]]), tokens=4, causal=True)
    stretch = np.linalg.norm(np.tri(4) / np.arange(1, 5)[:, None], 2)
    assert 1.2 < stretch < dt.lipschitz_constants(averaging).flow == pytest.approx((25 / 12) ** 0.5)
    # Moving only the scored token by t is a distance of t/2, and changes the loss by up to 4t.
    last = one_sample(
        dt.ActionSet(V=[[[0.0]]]), tokens=4, residual=True, scored_tokens=[0, 0, 0, 1]
    )
    assert dt.lipschitz_constants(last).loss == pytest.approx(8)


@pytest.mark.parametrize("seed", range(28))
def test_random_pairs_exceed_neither_constant_of_the_loss(seed):
    model, problem = odd_model(seed)
    rng, grid, label_weight = np.random.default_rng(seed), model.grid, [0.1, 1.0, 5.0][seed % 3]
    constants = dt.lipschitz_constants(model, label_weight=label_weight)
    everything = problem.replace(scored=None, scored_tokens=None)
    equal = {"resolution": problem.data.x.shape[1]}
    base = problem.replace(**equal), everything.replace(**equal)
    for _ in range(12):
        first = rng.uniform(grid.low, grid.high, (2, *problem.data.x.shape[1:]))
        moves = rng.normal(0, grid.step, first.shape) * (rng.random(first.shape) < 0.3)
        pair = np.array([first, np.clip(first + moves, grid.low, grid.high)])
        for quantized, constant, (targets, inputs) in (
            (True, constants.quantized_loss, (problem, everything)),
            (False, constants.loss, base),
        ):
            (x, y), (u, v) = samples = grid.quantize(pair) if quantized else pair
            moved = math.sqrt(oracles.loss(inputs, x, u))
            assert not quantized or moved == 0 or moved * SLACK >= constants.least_distance
            moved += label_weight * math.sqrt(oracles.loss(targets, y, v))
            one, other = (
                dt.risk(model, dt.Dataset([a], [b]), quantized=quantized) for a, b in samples
            )
            assert abs(one - other) <= constant * moved + 1e-12


@pytest.mark.parametrize("seed", range(12))
def test_the_constants_for_measures_hold_when_mass_changes_position(seed):
    model, problem = odd_model(seed)
    constants = dt.lipschitz_constants(model, support="measures")
    rng, grid, tokens = np.random.default_rng(seed), model.grid, problem.data.x.shape[1]
    for _ in range(10):
        positions = rng.integers(1, tokens + 1, (2, model.resolution)) / tokens
        points = grid.quantize(rng.uniform(grid.low, grid.high, (model.resolution, len(grid.low))))
        pair = [dt.Measure(places, points) for places in positions]
        moved = [
            one.push_forward(model.weights[0], grid, beta=model.beta, activation=model.activation)
            for one in pair
        ]
        before, after = (
            dt.wasserstein(*both, position_weight=model.position_weight) for both in (pair, moved)
        )
        assert before <= constants.diameter * SLACK
        assert after <= constants.layers[0] * before * SLACK + 1e-7


@pytest.mark.parametrize("seed", range(10))
def test_moving_the_weights_within_a_lattice_s_box_exceeds_no_constant(seed):
    rng = np.random.default_rng(seed)
    lattice = dt.ActionSet.lattice(
        9, dim=1, scale=(scale := rng.uniform(0.2, 1.5)), heads=1 + seed % 2
    )
    low, x = rng.uniform(-1, 0), rng.uniform(0, 1, (3, 1))
    problem = one_sample(lattice, tokens=3, grid=dt.Grid(low, 1.0), beta=rng.uniform(0, 4))
    constant = dt.lipschitz_constants(problem).weights
    for _ in range(40):
        first = [rng.uniform(-scale, scale, weight.shape) for weight in lattice[0]]
        second = [np.clip(w + rng.normal(0, 0.05, w.shape), -scale, scale) for w in first]
        one, other = (oracles.layer(problem, weights, x, [1, 1, 1]) for weights in (first, second))
        moved = math.sqrt(sum(((a - b) ** 2).sum() for a, b in zip(first, second, strict=True)))
        assert abs(one - other).max() <= constant * moved


def test_a_layer_constant_worked_out_by_hand():
    # In [1, 3]: r = 1, R = 3, D = 2. g = 0.5 * 0.2, so ω = e^0.6, which is below N = 2.
    actions = dt.ActionSet(W=[[[2.0]]], A=[[[0.25]]], Q=[[[0.2]]], K=[[[1.0]]], V=[[[3.0]]])
    data = dt.Dataset([[[1.0], [2.0]]], [[[1.0], [2.0]]])
    constants = dt.lipschitz_constants(dt.Problem(data, actions, 2, grid=dt.Grid(1, 3, 5)))
    layer = 0.5 + 3 * (0.1 + math.exp(0.3) * 1.3)
    assert constants.layers == pytest.approx((layer, layer))
    assert constants.loss == pytest.approx(4 * layer**2)
    assert constants.quantized_loss == pytest.approx(4 / (0.5 / math.sqrt(2)))
    assert constants.quantization_error == pytest.approx(layer**2 + 1 + 1 + layer)


def test_a_stored_class_has_the_largest_constant_of_its_actions():
    parts = [dt.ActionSet.sample(3, dim=1, rng=seed) for seed in range(4)]
    lattice = dt.ActionSet.lattice(2, dim=1, hidden=1, scale=0.7)
    heads = dt.ActionSet.sample(3, dim=1, rng=0, heads=2)
    joined = dt.ActionSet.product(*parts[:3]) + parts[3], parts[0] + lattice, heads + parts[0]
    for actions in (lattice, *joined):
        problem = one_sample(actions)
        each = [dt.lipschitz_constants(problem.model([i])).flow for i in range(len(actions))]
        assert dt.lipschitz_constants(problem).flow == pytest.approx(max(each))


def test_a_huge_class_is_not_written_out():
    lattice = dt.ActionSet.lattice(3, dim=2)
    assert dt.lipschitz_constants(one_sample(lattice)).action_error > 0
    sampled = dt.ActionSet.sample(2000, dim=2, rng=0)
    constants = dt.lipschitz_constants(one_sample(dt.ActionSet.product(*[sampled] * 3) + lattice))
    assert math.isfinite(constants.flow)
    assert constants.action_error is None


def test_an_overflow_is_infinite_and_never_nan():
    huge = dt.ActionSet.sample(1, dim=1, rng=0, scale=1e30)
    constants = dt.lipschitz_constants(one_sample(huge, 64, beta=1.0))
    assert constants.flow == constants.quantization_error == math.inf
    assert 308 < constants.log10_flow < math.inf
    assert math.isfinite(constants.quantized_loss)
    zero = dt.ActionSet(Q=[[[1e30]]], K=[[[1e30]]])
    constants = dt.lipschitz_constants(one_sample(huge, beta=1e300).replace(actions=[huge, zero]))
    assert (constants.layers, constants.flow, constants.accumulation) == ((math.inf, 0), 0, 1)
