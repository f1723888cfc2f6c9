import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer.model.setting import setting_of

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("seed", range(16))
def test_the_twin_has_the_base_models_risk(seed):
    from dro_transformer.training.gradient import base_risks

    problem = oracles.extended(oracles.random_problem(seed), seed * (seed % 3 > 0))
    problem, data = problem.replace(resolution=None), problem.data
    policies = [[0] * problem.layers, [len(actions) - 1 for actions in problem.actions]]
    models = [problem.model(policy).weights for policy in policies]
    weights = [
        torch.tensor(np.array([[getattr(layer, name) for layer in model] for model in models]))
        for name in "WAbQKV"
    ]
    weights[3] *= problem.beta
    risks = base_risks(
        setting_of(problem), weights, *map(torch.tensor, (data.x, data.y, data.weights))
    )
    for model, risk in zip(models, risks, strict=True):
        expected = 0.0
        for tokens, target, share in zip(data.x, data.y, data.weights, strict=True):
            for layer in model:
                tokens = oracles.layer(problem, layer, tokens, np.ones(len(tokens)))
            expected += share * oracles.loss(problem, tokens, target)
        assert risk.item() == pytest.approx(expected, abs=1e-10)


def test_adam_learns_and_says_that_it_saw_the_data():
    task = dt.make_task("attention", rng=0, samples=300)
    with torch.no_grad():
        model = dt.train_by_gradient(task.problem, starts=3, steps=150)
    assert dt.risk(model, task.test) < 0.02
    assert model.provenance.actions == "chosen"
    assert model.provenance.training is None


def test_a_seed_repeats():
    problem = oracles.random_problem(3)
    first, again, other = (
        dt.train_by_gradient(problem, steps=5, rng=s).weights[0].W for s in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_the_clock_alone_ends_a_run(seconds):
    reports = []
    dt.train_by_gradient(oracles.random_problem(0), time_limit=seconds, progress=reports.append)
    assert reports[-1].fraction == 1


@pytest.mark.parametrize(
    ("name", "value"), [("starts", 0), ("steps", 1.5), ("learning_rate", 0), ("time_limit", np.inf)]
)
def test_bad_options_are_named(name, value):
    with pytest.raises(dt.InputError, match=f"{name}="):
        dt.train_by_gradient(oracles.random_problem(0), **{name: value})
