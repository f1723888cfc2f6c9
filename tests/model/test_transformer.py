import contextlib
import json
import zipfile
from pathlib import Path

import numpy as np
import oracles
import pytest

import dro_transformer as dt

IDENTITY = dt.ActionSet(W=[[[1, -1]]], A=[[[1], [-1]]])


def rich_problem():
    """A problem that uses every field of the model file."""
    x = np.linspace(10, 50, 36).reshape(6, 3, 2)
    data = dt.Dataset(
        x, x[..., :1] ** 2, range(1, 7), input_names="ab", target_names="c", windows=True
    )
    ramp = np.linspace(-1, 1, 9).reshape(1, 3, 3)
    listed = dt.ActionSet(W=ramp, A=ramp**2, b=ramp[:, 0], Q=ramp, K=-ramp, V=ramp[..., ::-1])
    mixed = listed + dt.ActionSet.product(
        listed, dt.ActionSet.lattice(2, 3, hidden=1, key_dim=1), listed
    )
    return dt.Problem(
        data,
        [listed, mixed],
        grid=dt.Grid([-1, 0, -1], [1, 3, 1], [41, 9, 3]),
        beta=2.0,
        activation="tanh",
        position_weight=0.5,
        resolution=4,
        scaling=dt.Scaling.fit(data),
        movable=[True, False],
        position=True,
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_risk_is_that_of_the_definition(seed):
    problem = oracles.random_problem(seed)
    policy, expected = next(iter(oracles.risks(problem).items()))
    assert dt.risk(problem.model(policy), problem.data) == pytest.approx(expected)


def test_the_base_model_rounds_neither_tokens_nor_masses():
    problem = oracles.random_problem(3).replace(layers=None, resolution=11)
    model, tokens = problem.model([0] * problem.layers), problem.data.x[0]
    for weights in model.weights:
        tokens = oracles.layer(problem, weights, tokens, [1] * len(tokens))
    assert model.predict(problem.data.x, quantized=False)[0] == pytest.approx(tokens)


def test_predictions_are_in_the_users_units_and_risks_in_those_of_the_box():
    data = dt.Dataset([[[0], [25], [100]]], [[[7], [8], [9]]])
    scaling = dt.Scaling(0, 100, target_low=7, target_high=9)
    model = dt.Problem(data, IDENTITY, scaling=scaling).model((0, 0))
    assert model.predict(data.x).ravel() == pytest.approx([7, 7.5, 9])
    assert dt.risk(model, data) == pytest.approx(0.5**2 / 3)
    with pytest.warns(dt.DROWarning, match="2 of 3 values of x") as caught:
        assert model.predict([[[-5], [50], [300]]]).ravel() == pytest.approx([7, 8, 9])
    assert caught[0].filename == __file__
    with pytest.raises(dt.InputError, match=r"shape \(samples, 3, 1\)"):
        model.predict(np.zeros((1, 4, 1)))


def test_provenance_follows_the_actions_and_the_scaling():
    data, sampled = dt.Dataset([[[0.5]]], [[[0.1]]]), dt.ActionSet.sample(2, 1, rng=0)
    origins = [
        (p.actions, p.scaling)
        for actions, scaling in [
            (sampled, dt.Scaling(0, 1)),
            (sampled + IDENTITY, dt.Scaling.fit(data)),
        ]
        for p in [dt.Problem(data, actions, scaling=scaling).model((0, 0)).provenance]
    ]
    assert origins == [("fixed", "fixed"), ("unknown", "chosen")]


def test_a_saved_model_comes_back_whole(tmp_path):
    problem = rich_problem()
    model = problem.model((0, 12345))
    model.save(tmp_path / "model")
    loaded = dt.Transformer.load(tmp_path / "model")
    assert np.array_equal(loaded.flow(problem.data.x), model.flow(problem.data.x))
    assert dt.risk(loaded, problem.data) == dt.risk(model, problem.data)
    assert repr(loaded.provenance) == repr(model.provenance)
    assert (loaded.input_names, loaded.movable.tolist()) == (("a", "b"), [True, False, False])


def test_format_1_still_loads():
    model, problem = (
        dt.Transformer.load(Path(__file__).parents[1] / "release/files/model_windows.npz"),
        rich_problem(),
    )
    assert model.predict(problem.data.x) == pytest.approx(
        problem.model((0, 12345)).predict(problem.data.x)
    )
    assert model.provenance.training.label_weight == np.inf


def rewritten(path, **changes):
    arrays = dict(np.load(path))
    header = json.loads(arrays["header"].tobytes()) | changes
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


def declare_a_huge_array(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("header.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: np.savez(path, x=[1]), "not a model file"),
        (lambda path: rewritten(path, format_version=99), "format 99"),
        (lambda path: rewritten(path, policy=[5, 0]), "damaged"),
        (declare_a_huge_array, "above the limit"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, spoil, message):
    path = tmp_path / "model.npz"
    rich_problem().model((0, 0)).save(path)
    spoil(path)
    with pytest.raises(dt.InputError, match=f"model.npz.*{message}"):
        dt.Transformer.load(path)


@pytest.mark.parametrize("seed", range(5))
def test_much_data_goes_through_the_kernel_to_the_same_outputs(seed, monkeypatch):
    problem = oracles.random_problem(seed)
    model = problem.model([len(actions) - 1 for actions in problem.actions])
    plain = model.predict(problem.data.x)
    monkeypatch.setattr("dro_transformer.model.network._KERNEL_NUMBERS", 0)
    monkeypatch.setattr("dro_transformer.model.network.compiling_for", contextlib.nullcontext)
    monkeypatch.setattr("dro_transformer.model.network.Network.flow", None)
    assert np.array_equal(model.predict(problem.data.x), plain)
