"""A model's file is small, and still holds every set that the model was chosen from."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.layers import families, weights_at

DATA = dt.Dataset(*np.random.default_rng(0).uniform(-1, 1, (2, 9, 2, 2)))


def entries(weights):
    return np.hstack([weight.reshape(len(weight), -1) for weight in weights])


@pytest.mark.parametrize("held", [0, 2**22])
@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.Philox])
def test_a_sampled_set_is_what_numpy_draws(bits, held, monkeypatch):
    monkeypatch.setattr(families, "_HELD_ENTRIES", held)
    ours, theirs = np.random.Generator(bits(5)), np.random.Generator(bits(5))
    assert ours.integers(9, dtype=np.int32) == theirs.integers(9, dtype=np.int32)  # half a word
    actions = dt.ActionSet.sample(50, 2, rng=ours, scale=0.3)
    expected = theirs.uniform(-0.3, 0.3, (50, 32))
    assert ours.random(3, np.float32).tolist() == theirs.random(3, np.float32).tolist()
    order = np.array([7, 8, 9, 49, 0, 1, 1, 30, 3])
    for copy in (actions, pickle.loads(pickle.dumps(actions))):
        assert entries(weights_at(copy, order)) == pytest.approx(expected[order], abs=1e-16)
    for part in (slice(10, 20), slice(None, None, -3)):
        taken = weights_at(actions[part], np.arange(len(expected[part])))
        assert entries(taken) == pytest.approx(expected[part], abs=1e-16)


def test_the_constants_of_a_large_set_bound_those_of_its_actions(monkeypatch):
    def flow():
        problem = dt.Problem(DATA, dt.ActionSet.sample(500, 2, rng=0, scale=0.4))
        return dt.lipschitz_constants(problem).flow

    exact = flow()
    monkeypatch.setattr(families, "_HELD_ENTRIES", 0)
    assert exact < flow() < np.inf


def millions():
    actions = dt.ActionSet.structured(2)[:2] + dt.ActionSet.sample(4_400_000, 2, rng=3)
    return dt.Problem(DATA, actions).model((4_399_999, 12))


def test_millions_of_sampled_actions_take_a_few_kilobytes(tmp_path):
    millions().save(file := tmp_path / "model.npz")
    assert file.stat().st_size < 10_000
    for path in (file, Path(__file__).with_name("model_format_2.npz")):
        provenance = dt.Transformer.load(path).provenance
        assert (provenance.policy, len(provenance.action_sets[1])) == ((4_399_999, 12), 4_400_002)
        drawn = np.random.default_rng(3).uniform(-1, 1, (101, 32))
        assert provenance.action_sets[0][102].V.ravel().tolist() == drawn[100, -4:].tolist()


def test_a_seed_that_does_not_give_the_weights_is_damage(tmp_path):
    millions().save(file := tmp_path / "model.npz")
    arrays = dict(np.load(file))
    np.savez(file, **arrays | {"layer1_V": arrays["layer1_V"] + 1e-9})
    with pytest.raises(dt.InputError, match="not those of its policy"):
        dt.Transformer.load(file)


def test_a_refined_model_is_small_and_optimal_in_the_sets_that_it_keeps(tmp_path):
    solution = dt.refine(dt.make_task("attention", layers=1).problem, effort=0.3)
    solution.model.save(file := tmp_path / "model.npz")
    assert file.stat().st_size < 30_000
    kept = dt.Transformer.load(file).provenance
    again = dt.solve(solution.problem.replace(actions=kept.action_sets))
    assert (again.policy, again.value) == (kept.policy, pytest.approx(solution.value))
