"""Ctrl-C keeps the work that is done, and --overwrite keeps the user's files."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import dro_transformer as dt
from dro_transformer.cli import compare, evaluate, train
from dro_transformer.search import exact
from dro_transformer.studies import comparing
from dro_transformer.training import path

pytestmark = pytest.mark.filterwarnings("always::dro_transformer.DROWarning")

SMALL = "--task fragile-feature --layers 1 --actions 1"


@pytest.fixture
def ctrl_c(monkeypatch):
    """Press Ctrl-C at the first report of progress that has bounds."""

    @contextmanager
    def interrupting():
        yield lambda progress: progress.upper is None or os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)
    for command in (train, evaluate, compare):
        monkeypatch.setattr(command, "progress_bar", interrupting)


def test_the_best_model_is_saved_beside_an_earlier_one(run, ctrl_c):
    Path("model.npz").write_text("earlier")
    run("train --task attention --layers 6 --time-limit 60 --overwrite", 130)
    assert dt.Transformer.load("model-2.npz").provenance.training.status == "interrupted"
    assert Path("model.npz").read_text() == "earlier"


def test_a_run_with_a_checkpoint_keeps_its_holdout_and_can_be_repeated(run, ctrl_c, monkeypatch):
    command = "train --data load.csv --window 3 --holdout 0.25 --checkpoint run.npz --json"
    run(command.removesuffix(" --json"), 130)
    assert "holdout" in run("certify model-interrupted.npz --data model-interrupted.holdout.npz")
    monkeypatch.setattr(exact, "_REPORT_SECONDS", 1e9)
    assert run(command)["status"] == "optimal"


def test_evaluate_reports_its_bounds_so_far(run, ctrl_c):
    dt.make_task("attention").problem.model([1, 2]).save("model.npz")
    (worst,) = run("evaluate model.npz --task attention --radius 0.1 --json", 130)["worst_cases"]
    assert (worst["status"], worst["lower"] < worst["upper"]) == ("interrupted", True)


@pytest.mark.parametrize(
    ("module", "step", "calls", "kept"),
    [(path, "minimax", 2, [0, 0.01]), (comparing, "worst_case_path", 0, [0, 0.01, 0.1])],
)
def test_compare_saves_every_radius_that_is_done(run, monkeypatch, module, step, calls, kept):
    real, left = getattr(module, step), iter(range(calls))

    def until_interrupted(*arguments, **options):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(module, step, until_interrupted)
    run(f"compare {SMALL} --radius 0.01 --radius 0.1 --out out", 130)
    saved = [dt.Transformer.load(file).provenance.training for file in Path("out").iterdir()]
    assert sorted(training.radius for training in saved) == kept


def test_overwrite_removes_only_what_an_earlier_report_lists(run):
    Path("out").mkdir()
    own = [Path("out", name) for name in ("repeats.csv", "model-radius-best.npz")]
    for file in own:
        file.write_text("mine")
    for radius in (0.01, 0.03):
        run(f"compare {SMALL} --radius {radius} --out out --overwrite")
    assert [file.read_text() for file in own] == ["mine", "mine"]
    assert not Path("out/model-radius-0.01.npz").exists()
