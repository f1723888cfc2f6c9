"""Files that the releases saved open whole. ``released.py`` says how they were made."""

import json
import pickle
import pickletools
import shutil

import oracles
import pytest
import released
from released import FILES, FOLDERS
from sklearn.base import clone

import dro_transformer as dt

SAID = {
    release: json.loads((folder / "answers.json").read_text(encoding="utf-8"))
    for release, folder in FOLDERS.items()
}


def each(kind):
    """Run a test on every file of this kind, from every release."""
    keys = [(release, key.partition("_")) for release in SAID for key in SAID[release]]
    cases = [(release, name) for release, (start, _, name) in keys if start == kind]
    return pytest.mark.parametrize(("release", "name"), cases)


def check(model, fresh, said):
    """Check the model's answers, and those of a copy that went through today's file format."""
    model.save("again.npz")
    for copy in (model, dt.Transformer.load("again.npz")):
        # The releases certified windows of a series as if they were independent.
        old, new = dict(said), released.answers(copy, fresh, assume_independent=True)
        # A later release may prove more, or spread its confidence over more claims. With no loss
        # in 30 samples, the shares for the raw error and for other stakes cost a fifth.
        assert new["risk"] < new["risk_bound"] <= 1.2 * old.pop("risk_bound")
        for key, value in old.items():
            assert new[key] == pytest.approx(value), key


def modules_named(value):
    """Return this package's modules that a pickle of the value names."""
    opcodes = pickletools.genops(pickle.dumps(value, protocol=3))
    named = {argument.split()[0] for code, argument, _ in opcodes if code.name == "GLOBAL"}
    return {module for module in named if module.startswith("dro_transformer")}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each("model")
def test_a_model_gives_the_same_answers_and_knows_its_training_data(release, name):
    problem, _, fresh = released.models(release)[name]
    model = dt.Transformer.load(FOLDERS[release] / f"model_{name}.npz")
    check(model, fresh, SAID[release][f"model_{name}"])
    assert dt.certify(
        model, data=problem.data, empirical=dt.solve(problem), assume_independent=True
    ).routes
    with pytest.raises(dt.InputError, match="was trained on"):
        dt.certify(model, data=fresh)


@each("checkpoint")
def test_a_checkpoint_stopped_midway_resumes_to_the_same_answer(release, name):
    problem, ball = released.searches(release)[name]
    path, reports = shutil.copy(FOLDERS[release] / f"checkpoint_{name}.npz", "."), []
    solution = dt.solve(problem, ball, checkpoint=path, progress=reports.append)
    said = SAID[release][f"checkpoint_{name}"]
    assert (solution.status, list(solution.policy)) == ("optimal", said["policy"])
    assert solution.value == pytest.approx(said["value"])
    if name == "empirical":  # it had searched a quarter of the tree
        assert all(report.fraction > 0.25 for report in reports if report.fraction)
    elif name == "robust":  # it had proved this much
        path = shutil.copy(FOLDERS[release] / f"checkpoint_{name}.npz", ".")
        assert dt.solve(problem, ball, checkpoint=path, time_limit=0).lower_bound > 0.274


def test_a_finished_checkpoint_is_still_a_proof():
    problem, _, value, policy = next(oracles.reference_cases())
    path = shutil.copy(FILES / "checkpoint_finished.npz", ".")
    solution = dt.solve(problem, checkpoint=path, time_limit=0)
    assert (solution.status, solution.policy) == ("optimal", policy)
    assert solution.value == pytest.approx(value)


@each("estimator")
def test_a_pickled_estimator_predicts_certifies_saves_clones_and_pickles(release, name):
    data, fresh = released.samples(12, 5), released.samples(30, 9, 0.8)
    estimator = pickle.loads((FOLDERS[release] / f"estimator_{name}.pickle").read_bytes())
    made = released.estimators(release)[name]
    # The pickle keeps the release's defaults, and gains parameters that change nothing.
    made.set_params(
        label_weight=1.0, order=1, causal=bool(made.causal), linear=False, calibration=0.0
    )
    if release == "0.1.0":
        made.set_params(position=bool(made.position))
    assert repr(estimator) == repr(made)
    if name == "unfitted":
        estimator.fit(data.x, data.y)
    assert modules_named(estimator) == {"dro_transformer"}
    predictions = pytest.approx(SAID[release][f"estimator_{name}"]["predictions"])
    for copy in (estimator, pickle.loads(pickle.dumps(estimator))):
        assert copy.predict(fresh.x[:4]).ravel() == predictions
        check(copy.model_, fresh, SAID[release][f"estimator_{name}"])
    assert dt.certify(estimator.model_, data=data).routes
    solution = estimator.solution_
    ball = dt.WassersteinBall(solution.radius) if solution.radius else None
    assert dt.solve(solution.problem.replace(), ball).value == pytest.approx(solution.value)
    twin = clone(estimator).fit(data.x, data.y)
    assert twin.effort or twin.solution_.value == pytest.approx(solution.value)


def test_a_pickled_solution_opens_with_its_problem_and_pickles_under_public_names():
    old = pickle.loads((FOLDERS["0.2.0"] / "solution.pickle").read_bytes())
    made, _, fresh = released.models("0.2.0")["options"]
    assert modules_named([old, dt.bellman(made), dt.Scaling.fit(fresh), made.actions[0][0]]) == {
        "dro_transformer"
    }
    for solution, ball in old, pickle.loads(pickle.dumps(old)):
        check(solution.model, fresh, SAID["0.2.0"]["model_options"])
        assert (solution.model.input_names, ball) == (("u",), released.BALL)
        assert dt.solve(solution.problem.replace(beta=0.5)).policy == solution.policy


def test_a_decoder_stopped_midway_decodes_and_resumes_as_before():
    pytest.importorskip("torch")
    path, said = shutil.copy(FOLDERS["0.2.0"] / "decoder.npz", "."), SAID["0.2.0"]["decoder"]
    pickled = pickle.loads((FOLDERS["0.2.0"] / "decoder.pickle").read_bytes())
    others = dt.ecct.certify(pickled, words=9), dt.ecct.BeliefPropagation(pickled.code)
    assert modules_named([pickled, *others]) == {"dro_transformer"}
    assert pickle.loads(pickle.dumps(others))[0].ber_bound == others[0].ber_bound
    for decoder in dt.ecct.Decoder.load(path), pickled, pickle.loads(pickle.dumps(pickled)):
        assert released.decode(decoder) == pytest.approx(said["logits"], abs=1e-5)
    ended = released.train_decoder(path, resume=True)
    assert released.decode(ended) == pytest.approx(said["resumed"], abs=1e-4)
