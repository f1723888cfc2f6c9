"""Files that release 0.1.0 saved open whole. ``released.py`` says how they were made."""

import json
import pickle
import shutil

import oracles
import pytest
import released
from released import FILES
from sklearn.base import clone

import dro_transformer as dt

SAID = json.loads((FILES / "answers.json").read_text(encoding="utf-8"))


def check(model, fresh, name):
    """Check the model's answers, and those of a copy that went through today's file format."""
    model.save("again.npz")
    for copy in (model, dt.Transformer.load("again.npz")):
        old, new = dict(SAID[name]), released.answers(copy, fresh)
        # A later release may prove more, or spread its confidence over more claims. With no loss
        # in 30 samples, the shares for the raw error and for other stakes cost a fifth.
        assert new["risk"] < new["risk_bound"] <= 1.2 * old.pop("risk_bound")
        for key, value in old.items():
            assert new[key] == pytest.approx(value), key


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["plain", "scaled", "sets"])
def test_a_model_gives_the_same_answers_and_knows_its_training_data(name):
    problem, _, fresh = released.models()[name]
    model = dt.Transformer.load(FILES / f"model_{name}.npz")
    check(model, fresh, f"model_{name}")
    assert dt.certify(model, data=problem.data, empirical=dt.solve(problem)).routes
    with pytest.raises(dt.InputError, match="was trained on"):
        dt.certify(model, data=fresh)


@pytest.mark.parametrize("name", ["empirical", "robust"])
def test_a_checkpoint_stopped_midway_resumes_to_the_same_answer(name):
    problem, ball = released.searches()[name]
    path, reports = shutil.copy(FILES / f"checkpoint_{name}.npz", "."), []
    solution = dt.solve(problem, ball, checkpoint=path, progress=reports.append)
    said = SAID[f"checkpoint_{name}"]
    assert (solution.status, list(solution.policy)) == ("optimal", said["policy"])
    assert solution.value == pytest.approx(said["value"])
    if ball is None:  # it had searched a quarter of the tree
        assert all(report.fraction > 0.25 for report in reports if report.fraction)
    else:  # it had proved this much
        path = shutil.copy(FILES / f"checkpoint_{name}.npz", ".")
        assert dt.solve(problem, ball, checkpoint=path, time_limit=0).lower_bound > 0.274


def test_a_finished_checkpoint_is_still_a_proof():
    problem, _, value, policy = next(oracles.reference_cases())
    path = shutil.copy(FILES / "checkpoint_finished.npz", ".")
    solution = dt.solve(problem, checkpoint=path, time_limit=0)
    assert (solution.status, solution.policy) == ("optimal", policy)
    assert solution.value == pytest.approx(value)


@pytest.mark.parametrize("name", ["empirical", "robust", "unfitted"])
def test_a_pickled_estimator_predicts_certifies_saves_clones_and_pickles(name):
    data, fresh = released.samples(12, 5), released.samples(30, 9, 0.8)
    estimator = pickle.loads((FILES / f"estimator_{name}.pickle").read_bytes())
    made = released.estimators()[name]  # the release's default was position=False
    assert repr(estimator) == repr(made.set_params(position=bool(made.position)))
    if name == "unfitted":
        estimator.fit(data.x, data.y)
    predictions = pytest.approx(SAID[f"estimator_{name}"]["predictions"])
    for copy in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert copy.predict(fresh.x[:4]).ravel() == predictions
        check(copy.model_, fresh, f"estimator_{name}")
    assert dt.certify(estimator.model_, data=data).routes
    solution = estimator.solution_
    ball = dt.WassersteinBall(solution.radius) if solution.radius else None
    assert dt.solve(solution.problem.replace(), ball).value == pytest.approx(solution.value)
    twin = clone(estimator).fit(data.x, data.y)
    assert twin.effort or twin.solution_.value == pytest.approx(solution.value)
