"""Residual paths, the mask, heads, scored tokens, width and the position bias, combined."""

import numpy as np
import oracles
import pytest
import robust_oracles

import dro_transformer as dt
from dro_transformer.certificates.constants import largest_model_loss

# Every combination of the first four, and each of the others with all and none of them.
COMBINATIONS = [*range(16), 16, 21, 26, 31, 32, 35, 38, 41, 44, 63]


def narrowed(problem, combination):
    """Return a problem for the oracles and its like for the package, to which bit 4 gives a width.

    The oracles then get the last coordinate written out.
    """
    problem, data, grid = oracles.extended(problem, combination), problem.data, problem.grid
    if not combination & 16:
        return problem, problem
    x, y = data.x.copy(), data.y.copy()
    x[..., -1] = y[..., -1] = (grid.low[-1] + grid.high[-1]) / 2
    masks = {name: [*getattr(problem, name)[:-1], False] for name in ("scored", "movable")}
    narrow = dt.Dataset(x[..., :-1], y[..., :-1], data.weights)
    return (
        problem.replace(data=dt.Dataset(x, y, data.weights), **masks),
        problem.replace(data=narrow, width=problem.width, **masks),
    )


def first_large(make, combination):
    """The first case, from a seed of the combination's own, in which every option matters."""
    for seed in range(1000 * combination, 1000 * combination + 1000):
        case = make(seed)
        _, tokens, dim = (case[0] if isinstance(case, tuple) else case).data.x.shape
        if tokens > 1 and dim > combination // 16 % 2:
            return case
    raise AssertionError


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("combination", COMBINATIONS)
def test_the_empirical_optimum_is_that_of_brute_force(combination, whole):
    drawn = first_large(lambda seed: oracles.random_problem(seed, whole=whole), combination)
    written, problem = narrowed(drawn, combination)
    value, policy = oracles.brute_force(written)
    solutions = [dt.solve(problem, device=device) for device in (None, "numpy", "cpu")]
    for solution in (dt.bellman(problem), *solutions):
        assert (solution.status, solution.policy) == ("optimal", policy)
        assert solution.value == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize("combination", COMBINATIONS)
def test_the_robust_optimum_is_that_of_brute_force(combination):
    drawn, ball = first_large(lambda seed: robust_oracles.random_case(seed, most=64), combination)
    written, problem = narrowed(drawn, combination)
    value, policy = oracles.first_best(robust_oracles.robust_risks(written, ball))
    solution = dt.solve(problem, ball)
    assert (solution.status, solution.policy) == ("optimal", policy)
    assert solution.value == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize("combination", range(1, 16))
def test_intervals_hold_every_output_of_a_box(combination):
    from dro_transformer.layers.compiled import enclose, new_scratch
    from dro_transformer.model import network_of

    problem = oracles.extended(first_large(oracles.random_problem, combination), combination)
    model, rng = problem.model([0] * problem.layers), np.random.default_rng(combination)
    (_, tokens, dim), grid = problem.data.x.shape, problem.grid
    for _ in range(10):
        low = rng.integers(grid.levels, size=(tokens, dim))
        high = np.minimum(low + rng.integers(3, size=low.shape), grid.levels - 1)
        x = grid.low + grid.step * rng.integers(low, high + 1, (200, tokens, dim))
        levels = np.rint((model.flow(x)[1] - grid.low) / grid.step).reshape(len(x), -1)
        box = np.array([low, high], float).reshape(2, -1)
        enclose(network_of(model).packed.exact, 0, box, new_scratch(tokens, dim))
        assert np.all((box[0] <= levels) & (levels <= box[1]))
        far = np.where(model.predict(x) < (grid.low + grid.high) / 2, grid.high, grid.low)
        assert dt.risk(model, dt.Dataset(x, far)) <= largest_model_loss(model, True) + 1e-12


@pytest.mark.parametrize("combination", [1, 2, 4, 8, 16, 32, 63])
def test_a_saved_or_exported_model_predicts_the_same(combination, tmp_path):
    torch = pytest.importorskip("torch")
    _, problem = narrowed(first_large(oracles.random_problem, combination), combination)
    model, data = problem.model([0] * problem.layers), problem.data
    model.save(tmp_path / "model.npz")
    loaded = dt.Transformer.load(tmp_path / "model.npz")
    assert dt.risk(loaded, data) == dt.risk(model, data)
    for quantized in (True, False):
        exported = loaded.to_torch(quantized=quantized)(torch.tensor(data.x)).detach()
        assert exported.numpy() == pytest.approx(model.predict(data.x, quantized=quantized))


@pytest.mark.parametrize("quantized", [True, False])
@pytest.mark.parametrize("beta", [0.0, 2.0, 1e300])
def test_a_later_token_never_changes_an_earlier_output(beta, quantized):
    x, other = np.random.default_rng(0).uniform(-1, 1, (2, 50, 6, 2))
    actions = dt.ActionSet.sample(3, 4, rng=0, heads=2, scale=0.5)
    options = {"residual": True, "causal": True, "position": True, "width": 4, "beta": beta}
    model = dt.Problem(dt.Dataset(x, x), actions, 3, **options).model([0, 1, 2])
    before = model.predict(x, quantized=quantized)
    for kept in range(1, 6):
        after = model.predict(np.hstack([x[:, :kept], other[:, kept:]]), quantized=quantized)
        assert np.array_equal(after[:, :kept], before[:, :kept])
        assert not np.array_equal(after[:, kept], before[:, kept])


@pytest.mark.parametrize("seed", range(4))
def test_the_search_tells_apart_a_products_actions_that_differ_only_in_their_bias(seed):
    rng = np.random.default_rng(seed)
    parts, scores = dt.ActionSet.sample(3, 1, rng=rng), dt.ActionSet(Q=np.ones((4, 1, 1)))
    actions = dt.ActionSet.product(parts, oracles.with_bias(scores, rng), parts)
    sets = [oracles.with_bias(parts, rng) + parts[:1], actions]
    problem = dt.Problem(dt.Dataset(*rng.uniform(-1, 1, (2, 3, 3, 1))), sets, causal=seed > 1)
    value, policy = oracles.brute_force(problem)
    solution = dt.solve(problem)
    assert (solution.policy, solution.value) == (policy, pytest.approx(value, abs=1e-9))


def test_the_attention_that_is_shown_is_what_mixes_the_tokens():
    x, two = (
        np.random.default_rng(0).uniform(-1, 1, (5, 3, 2)),
        dt.ActionSet.sample(2, 2, rng=0, heads=2),
    )
    actions = dt.ActionSet(Q=3 * two.Q, K=two.K, V=two.V / 4)
    model = dt.Problem(dt.Dataset(x, x), actions, causal=True).model([0, 1])
    flow, shares = model.flow(x, quantized=False), model.attention(x, quantized=False)
    mixed = np.einsum("lshij,lsje,lhce->lsic", shares, flow[:-1], actions.V)
    assert mixed == pytest.approx(flow[1:])


def test_the_flow_is_still_the_push_forward_of_a_measure():
    x, actions = np.linspace(-1, 1, 8).reshape(1, 4, 2), dt.ActionSet.sample(1, 2, rng=0, heads=2)
    options = {"residual": True, "causal": True}
    problem = dt.Problem(dt.Dataset(x, x), actions, **options)
    moved = dt.Measure.from_sequence(x[0]).push_forward(actions[0], problem.grid, **options)
    assert moved.points == pytest.approx(oracles.layer(problem, actions[0], x[0], [1] * 4))
    with pytest.raises(dt.InputError, match="one atom at each position"):
        dt.Measure([1, 1], x[0, :2]).push_forward(actions[0], problem.grid, **options)


def test_heads_in_every_kind_of_set(tmp_path):
    one, two = (dt.ActionSet.sample(2, 1, rng=heads, heads=heads) for heads in (1, 2))
    sets = [two[1:], dt.ActionSet.lattice(3, 1, heads=2)]
    dt.Problem(dt.Dataset(*np.zeros((2, 1, 2, 1))), sets).model([0, 7]).save(tmp_path / "m.npz")
    first, second = dt.Transformer.load(tmp_path / "m.npz").weights
    assert np.array_equal([first.V, second.V], [two[1].V, sets[1][7].V])
    assert dt.ActionSet(V=one.V[:, None]).V.shape == (2, 1, 1)
    assert np.array_equal((one + two).V[:2, :, 0, 0], [[v, 0] for v in one.V.ravel()])
    assert np.array_equal(dt.ActionSet.product(one, two, two)[1].V, two[1].V)
    assert len(dt.ActionSet.lattice(2, 1, hidden=1, heads=2)) == 2**9
    with pytest.raises(dt.InputError, match="same number of heads"):
        dt.ActionSet.product(one, one, two)
    with pytest.raises(dt.InputError, match=r"Q has shape .* \(actions, heads"):
        dt.ActionSet(Q=one.Q, V=two.V)


@pytest.mark.parametrize("option", [{"causal": True}, {"scored_tokens": [False, True]}])
def test_what_moves_mass_between_positions_is_refused_by_name(option):
    data, name = dt.Dataset(*np.zeros((2, 1, 2, 1))), next(iter(option))
    problem = dt.Problem(data, dt.ActionSet.structured(1), grid=dt.Grid(levels=3), **option)
    for change in ({"position_weight": 1.0}, {"resolution": 3}):
        with pytest.raises(dt.InputError, match=f"{name}.*{next(iter(change))}"):
            problem.replace(**change)
    with pytest.raises(dt.InputError, match=f"{name}.*measures"):
        dt.worst_case(problem.model([0, 0]), data, dt.WassersteinBall(0.1, support="measures"))
    with pytest.raises(dt.InputError, match=f"{name}.*measures"):
        dt.lipschitz_constants(problem, support="measures")


def test_what_moves_mass_between_positions_is_refused_under_a_position_bias():
    data, actions = (
        dt.Dataset(*np.zeros((2, 1, 2, 1))),
        dt.ActionSet(V=[[[1]]], position_bias=[[0]]),
    )
    with pytest.raises(dt.InputError, match=r"position.bias.*position_weight"):
        dt.Problem(data, actions, position_weight=1.0)
    problem = dt.Problem(data, actions, grid=dt.Grid(levels=3))
    with pytest.raises(dt.InputError, match=r"position.bias.*measures"):
        dt.worst_case(problem.model([0, 0]), data, dt.WassersteinBall(0.1, support="measures"))
    with pytest.raises(dt.InputError, match=r"position.bias.*measures"):
        dt.lipschitz_constants(problem, support="measures")


@pytest.mark.parametrize(
    "bad",
    [
        {"scored_tokens": [0, 0]},
        {"scored_tokens": [1]},
        {"width": 1, "position": True},
        {"width": 2.5},
    ],
)
def test_bad_options_are_named(bad):
    with pytest.raises((dt.InputError, TypeError), match=next(iter(bad))):
        dt.Problem(dt.Dataset(*np.zeros((2, 1, 2, 1))), dt.ActionSet.structured(1), **bad)


@pytest.mark.parametrize("combination", [32, 35])
def test_under_a_position_bias_no_attack_passes_the_token_wise_bound(combination):
    """The base model has only that bound. Each attack moves both samples by the radius."""
    rng = np.random.default_rng(combination)
    data = dt.Dataset(*rng.uniform(-0.6, 0.6, (2, 2, 4, 1)))
    problem = oracles.extended(dt.Problem(data, dt.ActionSet.sample(2, 1, rng=rng)), combination)
    model, ball = problem.model([0, 1]), dt.WassersteinBall(0.1, np.inf, 2, support="continuous")
    worst = dt.worst_case(model, data, ball, quantized=False, gap=0.3, threads=1)
    moves = rng.standard_normal((2000, 2, 4, 1))
    moves *= 0.1 / np.sqrt((moves**2).mean(axis=(2, 3), keepdims=True))
    outputs = model.predict((data.x + moves).reshape(-1, 4, 1), quantized=False)
    attack = ((outputs.reshape(moves.shape) - data.y) ** 2).mean(axis=(2, 3)).max(axis=0).mean()
    assert attack <= worst.upper <= 2 * attack
    slope = np.sqrt(attack) - np.sqrt(dt.risk(model, data, quantized=False))
    assert slope <= 0.1 * dt.lipschitz_constants(model).flow
