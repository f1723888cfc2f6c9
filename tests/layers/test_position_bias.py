"""The position bias in every form of the layer, against the definition in plain loops."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer import layers
from dro_transformer.layers import compiled


def case(seed, *, tokens=None, quantized=True):
    """A layer with random options, four actions with a bias and one without, and a generator."""
    rng = np.random.default_rng(seed)
    tokens, dim, heads = tokens or rng.integers(1, 7), rng.integers(1, 3), rng.integers(1, 3)
    layer = layers.Layer(
        layers.with_dim(dt.Grid(-1, 1, rng.choice([9, 21, 1001])), dim),
        np.full(tokens, 1 / tokens),
        rng.choice([0.0, 0.5, 3.0, 40.0]),
        str(rng.choice(["relu", "tanh"])),
        quantized,
        *map(bool, rng.random(2) < 0.5),
        position_bias=True,
    )
    own = dt.ActionSet.sample(2, dim, rng=rng, heads=heads, scale=0.7)
    fixed = dt.ActionSet(own.W, own.A, own.b, V=own.V)
    plain = dt.ActionSet.sample(1, dim, rng=rng)
    return layer, oracles.with_bias(own, rng) + oracles.with_bias(fixed, rng) + plain, rng


def points(layer, rng, count):
    return layer.grid.quantize(rng.uniform(-1, 1, (count, len(layer.masses), len(layer.grid.low))))


def definition(layer, weights, x):
    return np.array([oracles.layer(layer, weights, tokens, layer.masses) for tokens in x])


@pytest.mark.parametrize("seed", range(16))
def test_numpy_torch_and_the_kernels_compute_the_definition(seed):
    torch = pytest.importorskip("torch")
    layer, actions, rng = case(seed)
    x, stack = points(layer, rng, 12), layers.weights_at(actions, range(5))
    base = np.array([definition(layer, weights, x) for weights in actions])
    columns, levels = stack.map(lambda w: w[:, None]), layers.to_levels(layer.grid, x)
    assert layer.unclipped(x, columns).clip(-1, 1) == pytest.approx(base, abs=1e-12)
    exported = layer.unclipped(torch.tensor(x), columns.map(torch.tensor), torch)
    assert exported.numpy().clip(-1, 1) == pytest.approx(base, abs=1e-12)
    expected = layers.to_levels(layer.grid, base)
    assert np.array_equal([layer.advance(levels, weights) for weights in actions], expected)
    assert np.array_equal(compiled.advance(compiled.pack(layer, stack), levels), expected)


@pytest.mark.parametrize("beta", [0.0, 1.0, 1e300])
@pytest.mark.parametrize("floor", [-800.0, -1e30])
def test_a_very_negative_bias_is_a_mask(floor, beta):
    grid = layers.with_dim(dt.Grid(), 1)
    layer = layers.Layer(grid, np.full(4, 0.25), beta, "relu", causal=True, position_bias=True)
    Q = [[[float(beta < 2)]]]
    delay = dt.ActionSet(Q=Q, K=[[[1]]], V=[[[1]]], position_bias=[[floor, floor, 0]])
    levels = np.array([[[3], [20], [0], [11]]], np.uint16)
    packed = compiled.pack(layer, layers.weights_at(delay, [0]))
    # The first token sees only itself, however low its bias.
    for moved in layer.advance(levels, delay[0]), compiled.advance(packed, levels):
        assert moved.ravel().tolist() == [3, 3, 20, 0]


def test_hard_attention_stays_inside_the_window():
    grid = layers.with_dim(dt.Grid(), 1)
    layer = layers.Layer(grid, np.full(4, 0.25), 1e300, "relu", position_bias=True)
    largest = dt.ActionSet(Q=[[[1]]], K=[[[1]]], V=[[[1]]], position_bias=[[0, 0, 0]])
    levels = np.array([[[12], [13], [11], [20]]], np.uint16)
    packed = compiled.pack(layer, layers.weights_at(largest, [0]))
    for moved in layer.advance(levels, largest[0]), compiled.advance(packed, levels):
        assert moved.ravel().tolist() == [13, 13, 20, 20]


@pytest.mark.parametrize("seed", range(12))
def test_intervals_hold_every_output_of_a_box(seed):
    layer, actions, rng = case(seed)
    packed, top = compiled.pack(layer, layers.weights_at(actions, range(5))), layer.grid.levels - 1
    for index, weights in enumerate(actions):
        low = layers.to_levels(layer.grid, points(layer, rng, 1))[0].astype(int)
        high = np.minimum(low + rng.integers(3, size=low.shape), top)
        levels = layer.advance(rng.integers(low, high + 1, (200, *low.shape)), weights)
        box = np.array([low, high], float).reshape(2, -1)
        compiled.enclose(packed.exact, index, box, compiled.new_scratch(*low.shape))
        assert np.all((box[0] <= levels.reshape(200, -1)) & (levels.reshape(200, -1) <= box[1]))
        point = np.array([low, low], float).reshape(2, -1)
        compiled.enclose(packed.exact, index, point, compiled.new_scratch(*low.shape))
        assert np.array_equal(point[1], layer.advance(low, weights).ravel())


@pytest.mark.parametrize("seed", range(8))
def test_the_derivative_is_that_of_the_definition(seed):
    layer, actions, rng = case(seed, quantized=False)
    x = points(layer, rng, 3) * 0.9 + 1e-3
    along, seeds = rng.standard_normal((2, *x.shape))
    for weights in actions:
        outputs, pullback = layers.linearize(layer, [weights], x)
        assert outputs == pytest.approx(definition(layer, weights, x), abs=1e-12)
        ahead, behind = (definition(layer, weights, x + step * along) for step in (1e-7, -1e-7))
        slope = np.vdot(seeds, ahead - behind) / 2e-7
        assert np.vdot(pullback(seeds), along) == pytest.approx(slope, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_the_lipschitz_constant_is_above_the_norm_of_the_jacobian(seed):
    layer, actions, rng = case(seed, quantized=False)
    x = points(layer, rng, 20)
    units = np.eye(x[0].size).reshape(-1, 1, *x.shape[1:])
    for index, weights in enumerate(actions):
        _, pullback = layers.linearize(layer, [weights], x)
        jacobians = np.stack([pullback(unit + 0 * x).reshape(20, -1) for unit in units], axis=1)
        steepest = np.linalg.matrix_norm(jacobians, ord=2).max()
        for holder in actions, actions[index : index + 1]:
            constant = layers.layer_constant(layer, layers.family_of(holder), len(layer.masses))
            assert constant >= steepest * (1 - 1e-12)


def test_the_lipschitz_constant_is_attained_when_all_tokens_read_the_first():
    grid = layers.with_dim(dt.Grid(), 1)
    layer = layers.Layer(grid, np.full(4, 0.25), 1.0, "relu", position_bias=True)
    first = dt.ActionSet(V=[[[1]]], position_bias=[800.0 * np.arange(7)])
    assert layers.layer_constant(layer, layers.family_of(first), 4) == pytest.approx(2)


@pytest.mark.parametrize("seed", range(12))
def test_propagated_bounds_hold_every_move_within_the_budget(seed):
    """Each of three tokens may go to one of four points, the first of which is its own."""
    layer, actions, rng = case(seed, tokens=3)
    x, dim = points(layer, rng, 1)[0], len(layer.grid.low)
    places = layer.grid.quantize(x[:, None] + rng.normal(0, 0.3, (3, 4, dim)))
    places[:, 0] = x
    shifts = np.zeros((2, 1, 12))
    shifts[:dim, 0] = (places - x[:, None]).reshape(12, dim).T
    costs, budget = (shifts**2).sum(axis=0), 0.06
    choices = np.array(list(itertools.product(range(4), repeat=3))) + 4 * np.arange(3)
    choices = choices[costs[0, choices].mean(axis=1) <= budget]
    moves = compiled.Moves(
        4 * np.arange(4),
        np.empty((2, 0)),
        np.empty((1, 0)),
        costs,
        shifts,
        layer.masses,
        np.array([[-1.0, -1.0], [1.0, 1.0]]),
        budget,
        3.0,
        np.empty((1, 12)),
        np.empty(15, np.int64),
        np.zeros((5, 0), np.float32),
    )
    for model in [actions[0]], [actions[1], actions[4]], [actions[2], actions[3]]:
        centre = places.reshape(12, dim).T.copy()
        forms = compiled.AffineForms(centre, np.empty((dim, 0, 12)), np.zeros((dim, 12)))
        packed, effort = compiled.pack_model(layer, model), compiled.Effort(1e-3, 50)
        compiled.propagate_bounds(packed, forms, moves, np.ones(dim, bool), effort)
        outputs = places.reshape(12, dim)[choices]
        for weights in model:
            outputs = layer.grid.quantize(definition(layer, weights, outputs))
        assert np.all(abs(outputs - forms.centre.T[choices]) <= forms.radius.T[choices] + 1e-12)


def test_every_kind_of_set_keeps_each_actions_own_bias():
    short = dt.ActionSet(V=[[[1]]], position_bias=[[2.0]])
    long = dt.ActionSet(V=np.ones((2, 1, 1)), position_bias=[[1, 2, 3], [4, 5, 6]])
    plain = dt.ActionSet.sample(1, 1, rng=0)
    joined, arrays = short + plain + long, {}
    record = layers.describe(layers.family_of(joined[::-1]), arrays)
    restored = layers.action_set(layers.restore(record, arrays), "fixed")[::-1]
    for actions in joined, restored, pickle.loads(pickle.dumps(joined)):
        biases = [
            w.position_bias if w.position_bias is None else list(w.position_bias) for w in actions
        ]
        assert biases == [[2], None, [1, 2, 3], [4, 5, 6]]
    assert dt.ActionSet.product(short, long, plain)[1].position_bias.tolist() == [4, 5, 6]
    assert not dt.ActionSet.product(long, plain, long).has_position_bias
    assert not joined[1:2].has_position_bias
    assert plain.position_bias is None
    assert len(tuple(long[0])) == 6


@pytest.mark.parametrize(
    ("bias", "message"),
    [([[0, 0]], "odd number"), ([0], r"\(actions=1, lags\)"), ([[-np.inf]], "infinity")],
)
def test_a_bad_bias_is_refused(bias, message):
    with pytest.raises(dt.InputError, match=message):
        dt.ActionSet(V=[[[1]]], position_bias=bias)


def test_a_layer_that_claims_symmetry_refuses_a_bias():
    layer = layers.Layer(dt.Grid(), np.full(2, 0.5), 1.0, "relu")
    with pytest.raises(dt.InputError, match="position_bias"):
        layer(np.zeros((2, 1)), dt.ActionSet(V=[[[1]]], position_bias=[[0]])[0])


def test_fixed_mixing_on_a_fine_grid_loads_no_compiler_even_at_ties():
    script = """
import sys, numpy as np, dro_transformer as dt
mean_of_two = dt.ActionSet(V=np.eye(2)[None], position_bias=[[0, 0, 0]])
x = np.random.default_rng(0).uniform(-1, 1, (4, 64, 2))
problem = dt.Problem(dt.Dataset(x, x), mean_of_two, 1, grid=dt.Grid(levels=65535), causal=True)
assert np.allclose(problem.model([0]).predict(x)[:, 1:], (x[:, 1:] + x[:, :-1]) / 2, atol=1e-4)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
