import numpy as np
import pytest

import dro_transformer as dt

SMALL = "--actions 5 --levels 5"
BOUNDS = "--low -10 --high 10"


@pytest.fixture(autouse=True)
def files(run):
    rng = np.random.default_rng(0)
    for name, shape in (("data", (200, 2, 1)), ("fresh", (90, 2, 1)), ("long", (9, 3, 1))):
        x = rng.uniform(-10, 10, shape)
        np.savez(f"{name}.npz", x=x, y=x / 2)


def samples_of(result, route):
    return result["routes"][route]["terms"].get("samples")


def test_a_task_gets_the_certificate_of_the_library(run):
    result = run(f"certify --task attention --samples 300 {SMALL} --delta 0.1 --json")
    task = dt.make_task("attention", samples=300, actions=5, levels=5)
    certificate = dt.certify(dt.solve(task.problem), delta=0.1, holdout=task.test)
    assert (result["kind"], result["format_version"]) == ("certificate", 1)
    assert result["risk_bound"] == certificate.risk_bound
    assert result["quantization_errors"]["state"]["bound"] == pytest.approx(2**0.5 / 4)


def test_a_file_without_bounds_is_certified_on_a_holdout(run):
    fitted = run(f"certify --data data.npz {SMALL} --json")
    assert (samples_of(fitted, "finite_class"), samples_of(fitted, "holdout")) == (None, 50)
    fixed = run(f"certify --data data.npz {SMALL} {BOUNDS} --radius 0.05 --json")
    assert [samples_of(fixed, name) for name in ("finite_class", "best_policy", "shift")] == [
        200
    ] * 3


def test_a_saved_model_tells_its_training_samples_from_new_ones(run):
    run(f"train --data data.npz {SMALL} {BOUNDS} --effort 0 --out plain.npz")
    run(f"train --data data.npz {SMALL} {BOUNDS} --effort 0 --radius 0.05")
    alone = run("certify model.npz --json")
    assert [samples_of(alone, name) for name in ("finite_class", "shift")] == [200, None]
    own = run("certify model.npz --data data.npz --empirical plain.npz --radius 0.2 --json")
    assert [samples_of(own, name) for name in ("holdout", "best_policy")] == [None, 200]
    assert own["routes"]["shift"]["terms"]["radius"] == 0.2
    assert samples_of(run("certify model.npz --data fresh.npz --json"), "holdout") == 90
    assert "no hold-out" in run("certify model.npz --holdout data.npz", status=2)
    assert "long.npz has 3 tokens" in run("certify model.npz --holdout long.npz", status=2)
    assert "Leave out --levels" in run("certify model.npz --levels 3", status=2)


def test_the_split_of_train_is_found_again(run):
    run(f"train --data data.npz {SMALL} --effort 0 --holdout 0.3 --seed 4")
    text = run("certify model.npz")
    assert text.startswith("Vacuous")
    assert "The data chose the scaling" in text
    saved = run("certify model.npz --holdout model.holdout.npz --json")
    again = run("certify model.npz --data data.npz --holdout 0.3 --seed 4 --json")
    assert saved["routes"] == again["routes"]
    assert saved["risk_bound"] < saved["largest_loss"]
    assert "not the one" in run("certify model.npz --data data.npz --holdout 0.3", status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("certify", "Give a saved MODEL"),
        ("certify --task attention --delta 1", "--delta"),
        ("certify missing.npz", "does not exist"),
        ("certify --task attention --empirical data.npz", "saved MODEL"),
    ],
)
def test_bad_input_gets_one_message(run, line, message):
    assert message in run(line, status=2)


@pytest.mark.filterwarnings("ignore:.*were clipped")
def test_the_range_of_the_targets_is_stated_or_called_a_guess(run):
    trained = run(f"train --data data.npz {SMALL} --effort 0 --holdout 0.3 --json")
    assert trained["measured_mse"] == pytest.approx(trained["test_rmse"][0] ** 2)
    assert trained["measured_mse"] < trained["mse_bound"]
    line = "certify model.npz --holdout fresh.npz"
    assert "a guess" in " ".join(run(line).split())
    assert run(f"{line} --target-range -5 5 --json")["target_range"] == [[-5], [5]]
    assert "--target-range" in run(f"{line} --target-range 0 5", status=2)
