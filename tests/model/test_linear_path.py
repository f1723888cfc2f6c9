"""The linear path, and causal models on sequences of other lengths."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dro_transformer as dt

ZERO = dt.ActionSet(V=np.zeros((1, 2, 2)))


def plant(seed, samples=12):
    rng = np.random.default_rng(seed)
    x = rng.uniform(100, 300, (samples, 3, 2))
    return dt.Dataset(
        x, np.cumsum(x[..., :1], axis=1) / 50 + np.sin(x[..., 1:]), rng.random(samples)
    )


def problem_of(data, actions=None, **options):
    actions = (
        dt.ActionSet.sample(4, 2 + options.get("position", 0), rng=1)
        if actions is None
        else actions
    )
    return dt.Problem(data, actions, scaling=dt.Scaling.fit(data), **{"linear": True} | options)


@pytest.mark.parametrize("size", [0.0, 0.002, 0.1])  # at 0.1, residuals lie far outside the box
@pytest.mark.parametrize("seed", range(3))
def test_solve_equals_brute_force_on_the_residuals(seed, size):
    data, rng = plant(seed), np.random.default_rng(seed)
    B, c = problem_of(data).linear
    B = B + size * rng.normal(size=B.shape)
    problem, scale = problem_of(data, linear=(B, c)), np.ptp(data.y) / 2
    line = (data.x.reshape(12, 6) @ B.T + c)[..., None]
    residuals = (data.y - line) / scale
    targets = np.where(abs(residuals) > 1.05, residuals, residuals.round(1))
    risks = {}
    for policy in itertools.product(range(4), repeat=2):
        tokens = problem.replace(linear=False).model(policy).flow(data.x)[-1][..., :1]
        assert problem.model(policy).predict(data.x) == pytest.approx(line + scale * tokens)
        risks[policy] = data.weights @ ((tokens - targets) ** 2).mean(axis=(1, 2))
        assert dt.risk(problem.model(policy), data) == pytest.approx(risks[policy])
    for solution in dt.solve(problem), dt.bellman(problem):
        assert solution.status == "optimal"
        assert [solution.value, risks[solution.policy]] == pytest.approx([min(risks.values())] * 2)
        errors = ((solution.model.predict(data.x) - data.y) ** 2).mean(axis=(1, 2))
        assert solution.model.provenance.training.train_mse == pytest.approx(data.weights @ errors)


@pytest.mark.parametrize("size", [0.002, 0.1])
def test_the_search_of_a_lattice_agrees_with_bellman(size):
    data = plant(0)
    data = dt.Dataset(data.x[..., :1], data.y)
    actions = dt.ActionSet.lattice(2, 1, hidden=1)
    B, c = problem_of(data, actions).linear
    B = B + size * np.random.default_rng(0).normal(size=B.shape)
    problem = problem_of(data, actions, linear=(B, c), layers=3, grid=dt.Grid(levels=5))
    solution, reference = dt.solve(problem), dt.bellman(problem)
    assert (solution.policy, solution.value) == (reference.policy, pytest.approx(reference.value))


@pytest.mark.parametrize("causal", [False, True])
def test_the_fitted_path_solves_the_normal_equations(causal):
    data = plant(0, 40)
    model = problem_of(data, ZERO, causal=causal).model((0, 0))
    errors = (model.predict(data.x) - data.y)[..., 0] * data.weights[:, None]
    read = np.kron(np.tril(np.ones((3, 3))) if causal else np.ones((3, 3)), [1, 1]) > 0
    assert abs(errors.T @ data.x.reshape(40, 6))[read].max() < 1e-9 > abs(errors.sum(axis=0)).max()
    assert not model.linear[0][~read].any()
    assert model.provenance.scaling == "chosen"


def test_only_the_transformers_correction_saturates():
    data = plant(0)
    far = dt.Dataset(data.x * 10, data.y * 10)
    line = problem_of(data, ZERO).model((0, 0))
    B, c = line.linear
    expected = (far.x.reshape(12, 6) @ B.T + c)[..., None]
    assert line.predict(far.x) == pytest.approx(expected)
    errors = ((expected - far.y) / (np.ptp(data.y) / 2)) ** 2
    assert dt.risk(line, far, quantized=False) == pytest.approx(errors.mean())
    for model in (
        problem_of(data).model((0, 0)),
        problem_of(data, ZERO, residual=True).model((0, 0)),
    ):
        with pytest.warns(dt.DROWarning, match="correction saturates"):
            model.predict(far.x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"linear": (np.ones((3, 3)), np.ones(3))}, r"shapes \(3, 6\) and \(3,\)"),
        ({"linear": (np.ones((3, 6)), np.ones(3)), "causal": True}, "read later ones"),
        ({"position_weight": 0.1}, "linear path needs each token to keep its position"),
    ],
)
def test_a_path_that_does_not_fit_is_refused(options, message):
    with pytest.raises(dt.InputError, match=message):
        problem_of(plant(0), **options)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_a_causal_model_runs_on_any_length(length, linear):
    model = problem_of(plant(0), causal=True, position=True, linear=linear).model((1, 2))
    x = np.random.default_rng(1).uniform(150, 250, (4, 7, 2))
    later = [model.predict(x[:, end - 3 : end])[:, -1:] for end in range(4, 8)]
    expected = np.concatenate([model.predict(x[:, :3]), *later], axis=1)[:, :length]
    assert model.predict(x[:, :length]) == pytest.approx(expected)
    torch = pytest.importorskip("torch")
    assert model.to_torch()(torch.tensor(x[:, :length])).detach().numpy() == pytest.approx(expected)


def test_a_saved_model_on_a_fine_grid_predicts_the_same_without_numba(tmp_path):
    data = plant(0)
    mixing = dt.ActionSet(V=[[[0.3, 0.2], [0.1, 0.7]]], position_bias=[[0.0, 1.0, 2.0]])
    model = problem_of(data, mixing, grid=dt.Grid(levels=65_535)).model((0, 0))
    model.save(tmp_path / "model.npz")
    assert np.array_equal(
        dt.Transformer.load(tmp_path / "model.npz").predict(data.x), model.predict(data.x)
    )
    script = (
        "import sys, numpy as np, dro_transformer as dt\n"
        "x = np.random.default_rng(0).uniform(150, 250, (200_000, 3, 2))\n"
        "dt.Transformer.load(sys.argv[1]).predict(x)\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.npz"], check=True)


def biased_model():
    """The model in ``model_format_3.npz``, but for its record of training and its calibration."""
    rng, W = np.random.default_rng(0), np.random.default_rng(1).uniform(-1, 1, (3, 2, 2, 2))
    actions = dt.ActionSet(Q=W, K=W, V=W / 2, position_bias=rng.normal(size=(3, 2, 3)))
    return problem_of(plant(0), actions + ZERO, causal=True).model((0, 2))


def test_the_position_bias_reaches_attention_and_the_torch_export():
    model, x = biased_model(), plant(0).x
    shares = model.attention(x)
    assert shares[..., 2, 1].all()
    assert not shares[..., 2, 0].any()  # two steps back is past the bias's reach
    torch = pytest.importorskip("torch")
    assert model.to_torch()(torch.tensor(x)).detach().numpy() == pytest.approx(model.predict(x))


def test_format_3_holds_the_path_the_bias_the_shift_the_note_and_the_calibration(tmp_path):
    kept, x = dt.Transformer.load(Path(__file__).with_name("model_format_3.npz")), plant(0).x
    kept.save(tmp_path / "again.npz")
    for model in kept, dt.Transformer.load(tmp_path / "again.npz"):
        assert model.predict(x) == pytest.approx(biased_model().predict(x))
        training = model.provenance.training
        assert (training.shift, training.note) == ([0.5, 2.0], "Kept for the test.")
        assert (model.calibration.shift.tolist(), model.calibration.widening.sum()) == ([0.5, 2], 3)
