"""Lattices and products, searched by their structure, give the answers of plain enumeration."""

import itertools
import math

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.layers import TIE_NUDGE, family_of
from dro_transformer.layers.factors import distinct_count
from dro_transformer.measures import Law
from dro_transformer.model import setting_of
from dro_transformer.search import exact, jobs, local_search, search, tree
from dro_transformer.search.lattice import tiling

pytestmark = pytest.mark.usefixtures("as_if_large")

# levels, dim, hidden, key_dim, layers
SHAPES = [(3, 1, 2, 1, 1), (2, 2, 2, 1, 1), (2, 2, 1, 1, 1), (3, 1, 1, 1, 2), (4, 1, 2, 1, 1)]
SHAPES += [(2, 1, 4, 2, 1), (2, 2, 2, 1, 1), (2, 1, 1, 1, 3)]


def lattice_parts(levels, dim, hidden, key_dim, scale):
    """Every ``(W, A, b)``, every ``(Q, K)`` and every ``V``, in the order of the indices."""

    def every(*shapes):
        sizes = [math.prod(shape) for shape in shapes]
        rows = itertools.product(np.linspace(-scale, scale, levels), repeat=sum(sizes))
        pieces = np.split(np.array(list(rows)), np.cumsum(sizes)[:-1], axis=1)
        return [piece.reshape(-1, *shape) for piece, shape in zip(pieces, shapes, strict=True)]

    feed = every((dim, hidden), (hidden, dim), (hidden,))
    return *feed, *every((key_dim, dim), (key_dim, dim)), *every((dim, dim))


def outputs(problem, parts, x):
    """Apply every action to every state of shape (samples, tokens, dim), without rounding."""
    W, A, b, Q, K, V = parts
    hidden = np.einsum("fhc,nsic->nfsih", A, x) + b[:, None, None]
    hidden = np.tanh(hidden) if problem.activation == "tanh" else np.maximum(hidden, 0)
    scores = np.einsum("gkc,nsic,gke,nsje->ngsij", Q, x, K, x, optimize=True)
    shares = np.exp(problem.beta * (scores - scores.max(axis=-1, keepdims=True)))
    means = np.einsum("ngsij,nsjc->ngsic", shares / shares.sum(axis=-1, keepdims=True), x)
    feed, mixed = np.einsum("fch,nfsih->nfsic", W, hidden), np.einsum("vce,ngsie->ngvsic", V, means)
    return (feed[:, :, None, None] + mixed[:, None]).reshape(-1, *x.shape[1:])


def enumerated(problem, parts, laws):
    """Return the largest risk of every policy. A law is a pair of targets and weights."""
    low, high, levels = problem.grid.low, problem.grid.high, problem.grid.levels
    step = (high - low) / (levels - 1)

    def snap(x):
        return low + step * np.floor((np.clip(x, low, high) - low) / step + 0.5 + 1e-9)

    states = snap(problem.data.x)[None]
    for _ in range(problem.layers):
        states = snap(outputs(problem, parts, states))
    each = problem.scored / states.shape[2]
    risks = [np.einsum("nsic,c,s->n", (states - y) ** 2, each, w / w.sum()) for y, w in laws]
    return np.max(risks, axis=0).reshape([len(actions) for actions in problem.actions])


def first_best(values):
    first = np.argmax(values.ravel() <= values.min() + 1e-12)
    return pytest.approx(values.min(), abs=1e-12), np.unravel_index(first, values.shape)


def odd_problem(seed, actions, layers):
    """A tiny problem, often with targets that make ties abound."""
    rng, dim = np.random.default_rng(seed), actions.dim
    low = rng.choice([-1.0, -1.0, 0.0, -0.3], dim)
    grid = dt.Grid(low, low + rng.choice([2.0, 2.0, 1.0], dim), rng.choice([3, 5, 21], dim))
    x, y = rng.uniform(grid.low, grid.high, (2, rng.integers(1, 4), rng.integers(1, 3), dim))
    y = [y, y, x, 0 * y, 0 * y + grid.high][seed % 5]
    return dt.Problem(
        dt.Dataset(x, grid.quantize(y), rng.integers(1, 4, len(x))),
        actions,
        layers,
        grid=grid,
        beta=rng.choice([0.0, 0.5, 3.0]),
        activation=str(rng.choice(["relu", "relu", "tanh"])),
        scored=np.roll([True, seed % 7 > 1, True][:dim], seed),
    )


def lattice_problem(seed):
    levels, dim, hidden, key_dim, layers = SHAPES[seed % len(SHAPES)]
    scale = [1.0, 1.0, 0.7][seed % 3]
    actions = dt.ActionSet.lattice(levels, dim, hidden=hidden, key_dim=key_dim, scale=scale)
    return odd_problem(seed, actions, layers), lattice_parts(levels, dim, hidden, key_dim, scale)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """Make the smallest sets take the paths of large ones."""
    monkeypatch.setattr(tree, "_TILED_ACTIONS", 0)
    monkeypatch.setattr(tree, "_SHARING", 0)
    monkeypatch.setattr(tiling, "_CALL_STEPS", 2**15)
    monkeypatch.setattr(tiling, "_COLUMNS", 20)
    monkeypatch.setattr(tiling, "_FRONT", 1)


def assert_solves(problem, values, **options):
    solution = dt.solve(problem, **options)
    assert (solution.status, solution.value, solution.policy) == ("optimal", *first_best(values))


@pytest.mark.parametrize("seed", range(24))
def test_a_lattice_gives_the_first_optimum_of_enumeration(seed, monkeypatch):
    problem, parts = lattice_problem(seed)
    values = enumerated(problem, parts, [(problem.data.y, problem.data.weights)])
    assert_solves(problem, values)
    assert_solves(problem, values, device="numpy")
    # With no list of feed-forward parts, even one coordinate is searched by its hidden units.
    monkeypatch.setattr(tree, "factors_of", lambda *_: None)
    assert_solves(problem, values, threads=3)


def first_best_by_rows(problem, levels, dim, hidden):
    """Try every row of ``(W, V)`` under every ``A``, ``b``, ``Q`` and ``K``, with no symmetry."""
    grid, data = problem.grid, problem.data

    def every(size):
        return np.array(list(itertools.product(np.linspace(-1, 1, levels), repeat=size)))

    rows, units, pairs, mixers = map(every, (hidden, hidden * (dim + 1), 2 * dim, dim))
    A, b = units[:, :-hidden].reshape(-1, hidden, dim), units[:, -hidden:]
    W, V = (np.repeat(one[:, None], dim, axis=1) for one in (rows, mixers))
    feed = np.repeat(W, len(A), axis=0), np.tile(A, (len(W), 1, 1)), np.tile(b, (len(W), 1))
    parts, losses = (*feed, pairs[:, None, :dim], pairs[:, None, dim:], V), 0.0
    for x, y, weight in zip(grid.quantize(data.x), data.y, data.weights, strict=True):
        moved = np.clip(outputs(problem, parts, x[None, None])[:, 0], grid.low, grid.high)
        snapped = grid.low + grid.step * np.floor((moved - grid.low) / grid.step + 0.5 + 1e-9)
        losses = losses + weight * ((snapped - y) ** 2).mean(axis=1) * problem.scored
    losses = losses.T.reshape(dim, len(rows), len(units), len(pairs), len(mixers))
    least = losses.min(axis=(1, 4), keepdims=True)
    total, tied, digits = least.sum(axis=(0, 1, 4)), losses <= least + 1e-12, []
    best = total <= total.min() + 1e-12
    for own in tied.any(axis=4):  # the least row of W that leaves an optimum, row by row
        digits.append(np.argmax((own & best).any(axis=(1, 2))))
        best &= own[digits[-1]]
    shared = np.unravel_index(np.argmax(best), best.shape)
    values = [np.argmax(own[row][shared]) for own, row in zip(tied, digits, strict=True)]
    shape = [len(rows)] * dim + [*best.shape] + [len(mixers)] * dim
    return total.min(), np.ravel_multi_index((*digits, *shared, *values), shape)


@pytest.mark.parametrize("seed", range(6))
def test_wider_lattices_give_the_first_optimum_of_their_rows(seed, monkeypatch):
    monkeypatch.setattr(tiling, "_CALL_STEPS", 2**22)
    levels, dim, hidden = [(2, 2, 3), (2, 3, 2), (3, 2, 1)][seed % 3]
    problem = odd_problem(seed, dt.ActionSet.lattice(levels, dim, hidden=hidden, key_dim=1), 1)
    (value, index), solution = first_best_by_rows(problem, levels, dim, hidden), dt.solve(problem)
    assert (solution.value, solution.policy) == (pytest.approx(value, abs=1e-12), (index,))


@pytest.mark.parametrize("seed", [2, 9, 17, 25, 30])
def test_floors_for_the_rows_lose_no_policy(seed, monkeypatch):
    monkeypatch.setattr(jobs, "_rows_are_cheap", lambda *_: True)
    problem, parts = lattice_problem(seed)
    assert_solves(problem, enumerated(problem, parts, [(problem.data.y, problem.data.weights)]))


@pytest.mark.parametrize("seed", range(24, 36))
def test_several_laws_off_the_grid_or_outside_the_box_and_the_next_value(seed, monkeypatch):
    monkeypatch.setattr(jobs, "_rows_are_cheap", lambda *_: True)
    (problem, parts), rng = lattice_problem(seed), np.random.default_rng(seed)
    grid, x = problem.grid, problem.grid.quantize(problem.data.x)
    low, high = grid.low - seed % 2, grid.high + seed % 2
    pairs = [(rng.uniform(low, high, x.shape), rng.random(len(x))) for _ in range(3)]
    laws = [Law(x, y, weights / weights.sum()) for y, weights in pairs]
    values = enumerated(problem, parts, pairs)
    best = search(problem, laws, Budget())
    assert (best.value, best.policy) == first_best(values)
    second = search(problem, laws, Budget(), above=best.value + 1e-10)
    values[values <= best.value + 1e-10] = np.inf
    assert (second.value, second.policy) == first_best(values)


@pytest.mark.parametrize("seed", range(10))
def test_a_product_with_repeated_parts_gives_the_first_optimum(seed):
    rng, layers = np.random.default_rng(seed), 1 + seed % 2
    sets = [dt.ActionSet.sample(count, 2, rng=rng) for count in (25, 2, 3 if layers > 1 else 30)]
    if seed % 3:
        sets = [dt.ActionSet(*(np.round(getattr(s, name)) for name in "WAbQKV")) for s in sets]
    feed, scores, values = (one[:2] + one for one in sets)
    problem = odd_problem(seed, dt.ActionSet.product(feed, scores, values), layers)
    parts = feed.W, feed.A, feed.b, scores.Q, scores.K, values.V
    assert_solves(problem, enumerated(problem, parts, [(problem.data.y, problem.data.weights)]))


def test_a_product_of_lattices_is_searched_as_the_lattice_that_it_repeats():
    lattice = dt.ActionSet.lattice(3, 1)
    problem = dt.make_task("denoise", layers=1).problem.replace(actions=lattice)
    once = dt.solve(problem)
    cubed = dt.solve(problem.replace(actions=dt.ActionSet.product(lattice, lattice, lattice)))
    feed, rest = divmod(once.policy[0], 27)
    assert cubed.value == once.value
    assert np.unravel_index(cubed.policy[0], [3**9] * 3) == (27 * feed, rest - rest % 3, rest % 3)


def test_many_samples_keep_the_tie_rule():
    x = np.random.default_rng(0).uniform(-1, 1, (1500, 3, 1))
    problem = dt.Problem(dt.Dataset(x, abs(x) / 2), dt.ActionSet.lattice(3, 1, hidden=1), 1)
    targets = problem.grid.quantize(problem.data.y), problem.data.weights
    assert_solves(problem, enumerated(problem, lattice_parts(3, 1, 1, 1, 1.0), [targets]))


@pytest.mark.parametrize("seed", range(8))
def test_residual_paths_heads_masks_and_scored_tokens_give_the_answer_of_the_list(seed):
    rng = np.random.default_rng(seed)
    sampled = [dt.ActionSet.sample(6, 2, rng=rng, heads=2) for _ in range(3)]
    actions, layers = [
        (dt.ActionSet.lattice(2, 2, hidden=1, key_dim=1), 1),
        (dt.ActionSet.lattice(3, 1, hidden=1, heads=2), 1),
        (dt.ActionSet.product(*sampled), 2),
    ][seed % 3]
    x, y = rng.uniform(-1, 1, (2, 3, 3, actions.dim))
    options = {
        "residual": seed % 4 > 0,
        "causal": seed > 3,
        "scored_tokens": [seed < 2, True, True],
    }
    problem = dt.Problem(dt.Dataset(x, y), actions, layers, **options)
    whole, listed = (dt.solve(problem.replace(actions=one)) for one in (actions, actions[:]))
    assert (whole.value, whole.policy) == (listed.value, listed.policy)


@pytest.mark.parametrize("options", [{"position_weight": 0.0}, {"beta": 1e12}, {"resolution": 6}])
def test_other_losses_and_layers_give_the_answer_of_the_list(options):
    lattice = dt.ActionSet.lattice(3, 1, hidden=1)
    problem = dt.make_task("denoise", samples=4, layers=1).problem.replace(**options)
    x = problem.data.x
    problem = problem.replace(data=dt.Dataset(x, -x[:, ::-1]))
    whole, listed = (dt.solve(problem.replace(actions=one)) for one in (lattice, lattice[:]))
    assert (whole.value, whole.policy) == (listed.value, listed.policy)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize(("levels", "low"), [(3, -1.0), (3, 0.0), (4, -0.4), (2, -1.0)])
def test_the_count_of_functions_is_an_upper_bound(levels, low, activation):
    x = np.random.default_rng(0).uniform(low, 1, (6, 3, 1))
    actions, grid = dt.ActionSet.lattice(levels, 1), dt.Grid(low, 1)
    problem = dt.Problem(dt.Dataset(x, x), actions, 1, grid=grid, activation=activation)
    maps = outputs(problem, lattice_parts(levels, 1, 2, 1, 1.0), x[None]).reshape(len(actions), -1)
    probes = np.sort(maps @ np.random.default_rng(1).normal(size=x.size))
    distinct = 1 + np.count_nonzero(np.diff(probes) > 1e-11)
    count = distinct_count(family_of(actions), setting_of(problem).layer)
    assert distinct <= count < len(actions) / 2


def test_a_stopped_lattice_has_true_bounds_and_resumes_in_any_numbering(tmp_path, monkeypatch):
    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)

    monkeypatch.setattr(tree, "_JOB_CELLS", 2**8)

    def press(progress):
        if progress.fraction > 0.3:
            raise KeyboardInterrupt

    for seed in (1, 11):
        problem, parts = lattice_problem(seed)
        values = enumerated(problem, parts, [(problem.data.y, problem.data.weights)])
        for first, second in itertools.product([None, "numpy"], repeat=2):
            path = tmp_path / f"{seed}{first}{second}.npz"
            with pytest.raises(dt.Interrupted) as caught:
                dt.solve(problem, checkpoint=path, progress=press, device=first)
            assert caught.value.solution.lower_bound <= values.min() <= caught.value.solution.value
            assert_solves(problem, values, checkpoint=path, device=second)


def test_the_dry_run_ends_on_a_huge_last_layer(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(local_search, "_STEPS", 1)
    problem, lattice = dt.make_task("attention", samples=5).problem, dt.ActionSet.lattice(2, 2)
    structured, joined = (
        dt.estimate(problem.replace(actions=actions))
        for actions in (lattice, lattice + lattice[:1])
    )
    assert structured.policies == 2**64
    assert "years" in str(joined)


def test_the_certificate_counts_distinct_actions():
    problem = dt.make_task("denoise", layers=1).problem.replace(actions=dt.ActionSet.lattice(3, 1))
    terms = dt.certify(dt.solve(problem).model).routes["finite_class"].terms
    # ±1, ±(1 + x), ±(1 - x), ±relu(x), ±relu(-x) and 0 in pairs; 3 scores for V = ±1, and V = 0.
    assert terms["log_policies"] == pytest.approx(math.log(math.comb(12, 2) * 7))


@pytest.mark.parametrize("target", [0.2, 0.3])
@pytest.mark.parametrize("order", [1, -1])
def test_outputs_on_a_rounding_boundary_give_the_answer_of_the_list(order, target):
    x = np.array([[0.1, 0.2, 0.3], [0.3, 0.1, 0.2], [0.7, -0.4, 0.3]])[..., None]
    values = (0.25 - 0.1 * TIE_NUDGE + np.arange(-40, 41)[::order] * 2.0**-54) / 0.2
    mixers = dt.ActionSet(V=values[:, None, None])
    product = dt.ActionSet.product(mixers[:1], mixers[:1], mixers)
    problem = dt.Problem(dt.Dataset(x, 0 * x + target), product, 1)
    whole, listed = dt.solve(problem), dt.bellman(problem.replace(actions=product[:]))
    assert (whole.value, whole.policy) == (pytest.approx(listed.value, abs=1e-12), listed.policy)


@pytest.mark.parametrize("seed", range(4))
def test_a_product_with_a_position_bias_and_a_linear_path_gives_the_answer_of_the_list(seed):
    rng = np.random.default_rng(seed)
    sampled = dt.ActionSet.sample(4, 2, rng=rng)
    biased = dt.ActionSet(
        *(getattr(sampled, name)[[0, 0, 1, 1]] for name in "WAbQKV"),
        position_bias=rng.normal(0, 2, (4, 3)),
    )
    product, (x, y) = (
        dt.ActionSet.product(sampled, biased, sampled),
        rng.uniform(-1, 1, (2, 4, 3, 2)),
    )
    options = {"causal": seed > 1, "linear": (np.eye(6), np.zeros(6))}
    problem = dt.Problem(dt.Dataset(x, y), product, 1 + seed % 2, **options)
    whole, listed = dt.solve(problem), dt.bellman(problem.replace(actions=product[:]))
    assert (whole.value, whole.policy) == (pytest.approx(listed.value, abs=1e-12), listed.policy)
