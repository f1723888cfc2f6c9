import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dro_transformer as dt

pytestmark = pytest.mark.filterwarnings("always::dro_transformer.DROWarning")

SMALL = "--task fragile-feature --layers 1 --actions 1"
FARM = "--data farm.csv --sequence-column site --position-column year"
TRAIN_FARM = f"train {FARM} --columns heat,rain --targets crop"


def test_the_demo_shows_what_robustness_gains_and_costs(run):
    results = run("compare --json")["results"]
    assert [row["radius"] for row in results] == [0, 0.01, 0.03, 0.1]
    assert all(row["status"] == "optimal" and row["lower_bound"] == row["value"] for row in results)
    empirical, robust = results[0], results[2]
    assert robust["shifted_risk"] < empirical["shifted_risk"] / 2
    assert robust["test_risk"] > empirical["test_risk"]
    assert robust["value"] < robust["empirical_worst_case"]["lower"]


def test_the_tables_fit_a_terminal_and_name_the_set(run):
    text = run(f"compare {SMALL} --repeats 2 --radius 0.01 --radius auto")
    assert max(len(line.rstrip()) for line in text.splitlines()) <= 100
    for part in ("least squares", "'optimal' is proved among the 46 policies", "2/2", " *"):
        assert part in text


def test_results_keep_every_key_of_the_first_format(run):
    kept = json.loads((Path(__file__).parents[1] / "release/files/results.json").read_text())
    fresh = run(kept["command"].removeprefix("dro-transformer"))

    def check(old, new, key=""):
        if isinstance(old, dict):
            for name in old.keys() - {"versions", "written_by", "seconds", "attacked"}:
                check(old[name], new[name], name)
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                check(*pair, key)
        elif key == "risk_bound":  # a later release may prove more
            assert new <= old * 1.05
        else:
            assert new == pytest.approx(old), key

    check(kept, fresh)
    assert (kept["format_version"], kept["results"][-1]["radius"]) == (1, "inf")


def test_a_users_file_from_training_to_predictions(run):
    trained = run(f"{TRAIN_FARM} --layers 1 --holdout 0.25 --json")
    assert trained["train_rmse"][0] < 20  # the crop spans 800, so a step of the grid is 40
    assert trained["shifted_risk"] is None
    assert run("evaluate model.npz --data model.holdout.npz --json")["risk"] == trained["test_risk"]
    rows = [line.rsplit(";", 1) for line in Path("farm.csv").read_text().splitlines()]
    Path("farm.csv").write_text("\n".join(inputs for inputs, _ in rows))
    header, *lines = csv.reader(io.StringIO(run(f"predict model.npz {FARM}")))
    assert (header, lines[0][:2]) == (["Site", "Year", "crop"], ["'=24", "2001"])
    crop = [float(target.replace(",", ".")) for _, target in rows[1:]]
    assert np.median(abs(np.array([float(line[2]) for line in lines]) - crop)) < 20
    for name in ("out.csv", "out.npz"):
        run(f"predict model.npz {FARM} --out {name}")
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[1:] == lines
    assert np.load("out.npz")["y"].ravel().tolist() == [float(line[2]) for line in lines]


def test_prediction_counts_what_it_clips(run):
    run(f"{TRAIN_FARM} --effort 0 --actions 3")
    np.savez("far.npz", x=[[[20, 5], [99, 5]]])
    run("predict model.npz --data far.npz")
    assert "warning: 1 of 4 values of x lie outside" in run.err


def test_a_series_is_split_by_time_and_the_model_remembers_its_window(run):
    bounds = "--low 50 --high 150 --effort 0 --actions 5"
    record = run(f"train --data load.csv --window 3 --stride 1 --holdout 0.2 {bounds} --json")
    assert (record["problem"]["samples"], record["problem"]["position"]) == (55 - 11 - 2, True)
    assert record["problem"]["scaling"]["origin"] == "fixed"
    assert dt.read_dataset("model.holdout.npz").labels == tuple(map(str, range(44, 55)))
    assert run("predict model.npz --data load.csv --json")["labels"][-1] == "57"


def test_repeats_on_a_file_split_it_anew(run):
    line = "compare --data load.csv --window 2 --effort 0 --actions 4 --radius 0.1 --levels 5"
    repeats = run(f"{line} --repeats 3 --json")["repeats"]
    assert repeats["overlap"] == 7 / 22
    assert len({runs[0]["train_risk"] for runs in repeats["runs"]}) == 3


def test_evaluate_writes_a_law_that_attains_the_worst_case(run):
    trained = run(f"train {SMALL} --radius 0.1 --json")
    line = "evaluate model.npz --task fragile-feature --radius 0.1 --out attack"
    (worst,) = run(f"{line} --json")["worst_cases"]
    assert (worst["upper"], worst["label_weight"]) == (pytest.approx(trained["value"]), "inf")
    for law in ("attack/worst-case-0.1.csv", "attack/worst-case-0.1.npz"):
        assert run(f"evaluate model.npz --data {law} --json")["risk"] == pytest.approx(
            worst["lower"]
        )
    assert Path("attack/worst-case-0.1.png").read_bytes().startswith(b"\x89PNG")
    run(line, 2)
    assert "--overwrite" in run.err


def test_the_radius_is_chosen_on_a_validation_file(run):
    dt.write_dataset("later.csv", dt.make_task("fragile-feature", 9, test_samples=50).shifted)
    assert run(f"train {SMALL} --radius auto --validation later.csv --json")["radius"] > 0
    assert dt.Transformer.load("model.npz").provenance.radius == "chosen"


def test_the_adversary_has_no_say_in_the_grid(run):
    def levels(options):
        line = f"train {options} --layers 1 --actions 2 --effort 0 --time-limit 0"
        return run(f"{line} --overwrite --json")["problem"]["grid"]["levels"]

    series = "--data load.csv --window 12"
    assert levels("--task attention --radius 0.01") == [21, 21]
    assert levels("--task attention --levels 9,4") == [9, 4]
    assert levels(f"{series} --radius 0.01") == levels(series)


def test_a_dry_run_trains_nothing(run):
    record = run("train --task attention --layers 3 --dry-run --json")
    assert (record["kind"], record["format_version"], record["policies"]) == ("estimate", 1, 100**3)
    assert not Path("model.npz").exists()


@pytest.mark.parametrize("command", ["train --overwrite", "compare"])
def test_each_radius_resumes_from_its_own_checkpoint(run, command):
    def lower_bounds(options):
        line = f"{command} --task denoise --actions 9 --levels 11 --radius 0.1 {options} --json"
        record = run(line)
        return np.array([row["lower_bound"] for row in record.get("results", [record])])

    # With no time to search, only a checkpoint can supply a proof.
    proved = lower_bounds("--checkpoint run.npz")
    assert all(lower_bounds("--time-limit 0") < proved / 2)
    assert lower_bounds("--checkpoint run.npz --time-limit 0") == pytest.approx(proved)
    assert len(list(Path().glob("run*"))) == len(proved)


def test_the_gradient_baseline(run):
    pytest.importorskip("torch")
    mean, _, adam = run(f"compare {SMALL} --radius 0 --baseline --json")["baselines"]
    assert (adam["name"], adam["test_risk"] < mean["test_risk"] / 2) == ("Adam", True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "either --data FILE or --task"),
        ("train --task mnist", "'mnist' is unknown"),
        ("train --data missing.csv", "missing.csv does not exist"),
        ("compare --radius -1", "radius=-1.0"),
        ("compare --radius big", "--radius big"),
        ("compare --levels 1", "--levels"),
        ("compare --levels a", "--levels a"),
        ("compare --repeats 0", "--repeats"),
        ("compare --memory-limit 5", "--memory-limit 5"),
        ("compare --order 3", "--order"),
        ("compare --seed -1", "-1"),
        ("compare --time-limit -1", "--time-limit"),
        ("compare --hidden 200000", "from 1 to 4,096"),
        ("compare --shift 1 --radius 0.1", "--shift and --radius"),
        ("compare --shift 1 --lattice 3", "--lattice is for the exact search"),
        ("compare --shift x9=1", "'x1', 'x2'"),
        ("compare --shift x1=big", "--shift big"),
        ("compare --support grid", "--support grid"),
        ("compare --movable x9", "Choose from x1, x2"),
        ("compare --holdout 0.5", "its own test data"),
        ("compare --window 3", "--window is for"),
        ("compare --validation farm.csv", "--radius auto"),
        ("compare --out farm.csv/report", "is a file"),
        ("compare --repeats 2 --checkpoint c.npz", "not repeats"),
        ("compare --effort 1 --time-limit 9 --checkpoint c.npz", "cannot be resumed"),
        ("train --task denoise --radius 0.1 --radius 0.2", "one model"),
        (f"{TRAIN_FARM} --low 0", "both or neither"),
        (f"{TRAIN_FARM} --low 0 --high 1", "must lie inside"),
        (f"{TRAIN_FARM} --low 0,0 --high 40,9", "--target-low"),
        (f"{TRAIN_FARM} --holdout 1.5", "--holdout"),
        (f"{TRAIN_FARM} --out load.csv", "--overwrite"),
        (f"{TRAIN_FARM} --out farm.csv --overwrite", "also an input"),
        ("predict farm.csv --task denoise", "farm.csv is damaged"),
        ("predict saved.npz --task attention", "does not fit saved.npz"),
        ("evaluate saved.npz --data load.csv --window 2", "load.csv has 2 tokens"),
        ("evaluate saved.npz --task denoise --radius auto", "for training"),
    ],
)
def test_bad_input_gives_one_message(run, line, message):
    dt.make_task("denoise", test_samples=1).problem.model([0, 0]).save("saved.npz")
    assert message in run(line, 2)
    assert sum(not text.startswith("Read ") for text in run.err.splitlines()) == 1


def test_help_and_version_load_nothing_heavy():
    script = """
import sys
from dro_transformer.cli.app import app
for line in ("--version", "--help", "compare --help"):
    app(line.split(), standalone_mode=False)
assert not {"torch", "numba", "pandas", "matplotlib", "ot", "cvxpy", "sklearn"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"dro-transformer {dt.__version__}\n")


def test_names_cannot_steer_the_terminal_and_tables_keep_their_width(run, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setenv("FORCE_COLOR", "1")
    Path("odd.csv").write_text(Path("load.csv").read_text().replace("load", "\x1b[2Jload"))
    text = run("compare --data odd.csv --window 2 --effort 0 --actions 2 --levels 5 --radius 0.1")
    assert "\x1b[2J" not in text + run.err
    assert "…" not in text
    assert any(line.startswith("radius 0.1") and "optimal" in line for line in text.splitlines())


def test_redirected_predictions_are_utf8_whatever_the_code_page(run, monkeypatch):
    text = Path("load.csv").read_text().replace("load", "負荷")
    Path("load.csv").write_text(text, encoding="utf-8")
    run("train --data load.csv --window 2 --effort 0 --actions 2")
    with open("out.csv", "w", encoding="cp1252") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        run("predict model.npz --data load.csv")
    assert "負荷" in Path("out.csv").read_text(encoding="utf-8")


def test_a_lattice_takes_the_place_of_sampled_actions(run):
    assert "19,683 policies" in run("train --task denoise --lattice 3 --out model.npz")
    problem = dt.make_task("denoise", layers=1).problem.replace(actions=dt.ActionSet.lattice(3, 1))
    assert dt.Transformer.load("model.npz").provenance.policy == dt.solve(problem).policy
    for wrong in ("1", "3 --actions 5", "5000"):
        assert "--lattice" in run(f"train --task denoise --dry-run --lattice {wrong}", status=2)


def test_evaluate_attacks_the_base_model_and_says_so(run):
    dt.make_task("fragile-feature", layers=1).problem.model([20]).save("model.npz")
    line = "evaluate model.npz --task fragile-feature --radius 0.1 --base"
    assert "--support" in run(line, status=2)
    assert "base model's worst" in run(f"{line} --support continuous --time-limit 0.5 --out attack")
    assert Path("attack/worst-case-0.1.png").exists()


def test_a_model_with_a_linear_path_gets_no_floor_of_the_grid(run):
    """That floor is 0.157 here, and the model's worst case 0.009."""
    ball = "--radius 0.02 --order 2 --label-weight inf --support continuous"
    record = run(f"train --task denoise --samples 20 --levels 3 {ball} --effort 0.05 --json")
    assert record["value"] < 0.1
    assert record["floor"] is None
