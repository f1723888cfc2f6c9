"""Every option reaches the code that uses it."""

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget

pytestmark = [
    pytest.mark.filterwarnings("always::dro_transformer.DROWarning"),
    pytest.mark.usefixtures("floors"),
]

SMALL = "--task fragile-feature --layers 1 --actions 3 --levels 7 --samples 6"
LIMITS = "--threads 3 --time-limit 500"
SEARCH = f"{LIMITS} --gap 1e-6 --memory-limit 64MB"


@pytest.fixture
def used(monkeypatch):
    """Collect the budget of every step that looks at its clock, as all searches and attacks do."""
    seen, real = [], Budget.stop_reason
    monkeypatch.setattr(Budget, "stop_reason", lambda budget: seen.append(budget) or real(budget))
    return seen


def check_limits(used):
    assert {options.threads for options in used} == {3}
    assert all(0 < options.time_limit <= 500 for options in used)


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train --effort 0.01",
        "train --effort 0.01 --radius 0.1",
        "train --radius 0.1 --radius auto",
        "compare --radius 0",
        "compare --radius 0 --effort 0.01 --repeats 2",
    ],
)
def test_every_search_gets_the_limits(run, used, command):
    run(f"{command} {SMALL} {SEARCH}")
    check_limits(used)
    searches = [options for options in used if options.gap]
    assert searches
    assert {options.gap for options in searches} <= {1e-6, 5e-7}  # an adversary gets half
    assert {options.memory_limit for options in searches} == {64_000_000}


@pytest.mark.parametrize("command", ["train", "train --effort 0.01", "compare --radius 0"])
def test_the_last_search_runs_on_the_device(run, used, command):
    run(f"{command} {SMALL} --samples 40 --device numpy --gap 1e-9")
    assert [options.device for options in used if options.gap][-1] == "numpy"


@pytest.mark.parametrize(
    "command",
    [
        f"certify {SMALL}",
        "certify model.npz --task fragile-feature",
        "evaluate model.npz --task fragile-feature",
    ],
)
def test_every_attack_gets_the_limits(run, used, command):
    run(f"train {SMALL}")
    used.clear()
    run(f"{command} --radius 0.1 {LIMITS}")
    check_limits(used)


def test_a_dry_run_gets_the_threads(run):
    assert run(f"train {SMALL} --dry-run --threads 3 --json")["threads"] == 3


def test_the_model_has_what_the_flags_ask_for(run):
    record = run(
        "train --data farm.csv --sequence-column site --position-column year --columns heat,rain "
        "--targets crop,heat --layers 3 --actions 2 --levels 3,4,5 --low 0,1 --high 40,9 "
        "--target-low 2 --target-high 2000 --scored crop --movable heat --beta 2 --activation tanh "
        "--position-weight 99 --resolution 4 --radius 0.25 --label-weight inf --order 2 --effort 0 "
        "--position --holdout 0.5 --out mine.npz --json"
    )
    model = dt.Transformer.load("mine.npz")
    scaling, training = model.scaling, model.provenance.training
    assert (model.input_names, model.target_names) == (("heat", "rain"), ("crop", "heat"))
    assert [len(actions) for actions in model.provenance.action_sets] == [2, 2, 2]
    assert (model.grid.levels.tolist(), record["problem"]["position"]) == ([3, 4, 5], True)
    assert (scaling.low.tolist(), scaling.high.tolist()) == ([0, 1], [40, 9])
    assert (scaling.target_low.max(), scaling.target_high.max()) == (2, 2000)
    assert model.scored.tolist() == model.movable.tolist() == [True, False, False]
    assert (model.beta, model.activation) == (2, "tanh")
    assert (model.position_weight, model.resolution, model.provenance.samples) == (99, 4, 12)
    assert (training.radius, training.label_weight, training.order) == (0.25, float("inf"), 2)


@pytest.mark.parametrize(
    "source",
    [
        "--task denoise",
        "--data farm.csv --sequence-column site --position-column year --columns heat "
        "--targets crop",
    ],
)
def test_the_layer_has_what_the_flags_ask_for(run, source):
    layer = "--residual --causal --heads 3 --width 4 --hidden 5 --scored-tokens 1,last"
    run(f"train {source} {layer} --actions 2 --effort 0")
    model = dt.Transformer.load("model.npz")
    assert (model.residual, model.causal, model.weights[0].V.shape) == (True, True, (3, 4, 4))
    assert len(model.weights[0].b) == 5
    assert np.flatnonzero(model.scored_tokens).tolist() == [0, len(model.scored_tokens) - 1]


def test_a_task_s_known_optimum_is_a_row(run):
    record = run("compare --task filter --samples 100 --actions 2 --effort 0 --radius 0 --json")
    rows = {row["name"]: row["test_rmse"][0] for row in record["baselines"]}
    assert rows["Kalman filter"] < rows["least squares"] < rows["mean"]


@pytest.mark.parametrize(
    ("command", "flag", "key"),
    [
        (f"train {SMALL} --overwrite", "--delta 0.5", "risk_bound"),
        (f"train {SMALL} --overwrite", "--seed 1", "train_risk"),
        (f"train {SMALL} --overwrite", "--test other.npz", "test_risk"),
        (f"train {SMALL} --overwrite", "--shifted other.npz", "shifted_risk"),
        (f"train {SMALL} --overwrite --radius 0.1", "--support other.npz", "support"),
        (f"compare {SMALL} --radius 0", "--delta 0.5", "delta"),
        (f"certify {SMALL}", "--accuracy 0.01", "routes"),
        (f"certify {SMALL} --radius 0.1", "--label-weight 7", "routes"),
        ("predict model.npz --task fragile-feature", "--base", "y"),
        ("predict model.npz --task fragile-feature", "--seed 1", "y"),
        ("evaluate model.npz --task fragile-feature --radius 0.1", "--order 2", "worst_cases"),
    ],
)
def test_a_flag_changes_the_result(run, command, flag, key):
    task = dt.make_task("fragile-feature", 7, levels=7, test_samples=5)
    dt.write_dataset("other.npz", task.test)
    dt.solve(task.problem).model.save("model.npz")
    assert run(f"{command} --json")[key] != run(f"{command} {flag} --json")[key]
