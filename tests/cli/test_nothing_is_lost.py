"""No signal, failed write or other run loses finished work, and the time limit is kept."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import dro_transformer as dt
from dro_transformer.cli import certify, compare, evaluate, saving, train
from dro_transformer.control import solution as _solution
from dro_transformer.search import Run, exact
from dro_transformer.studies import comparing, repeats
from dro_transformer.training import path

pytestmark = [
    pytest.mark.filterwarnings("always::dro_transformer.DROWarning"),
    pytest.mark.usefixtures("floors"),
]

SMALL = "--task fragile-feature --layers 1 --actions 1"
LATER_STEPS = ("fit_mean", "worst_case_path", "certify_all", "score_model")


@pytest.fixture
def ctrl_c(monkeypatch):
    """Send a signal, the last in the returned list, at each report of progress that has bounds."""
    signals = [signal.SIGINT]

    @contextmanager
    def interrupting():
        yield lambda progress: progress.upper is None or signal.raise_signal(signals[-1])

    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)
    for command in (train, evaluate, compare):
        monkeypatch.setattr(command, "progress_bar", interrupting)
    return signals


def before_call(monkeypatch, owner, name, action, call=1):
    """Do something just before the given call of a function."""
    real, calls = getattr(owner, name), []

    def wrapped(*arguments, **options):
        calls.append(name)
        if len(calls) == call:
            action()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapped)


def press():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_best_model_is_saved_beside_an_earlier_one(run, ctrl_c, number):
    ctrl_c.append(number)
    usual = signal.getsignal(number)
    Path("model.npz").write_text("earlier")
    run("train --task attention --layers 6 --time-limit 3600 --overwrite", 128 + number)
    assert signal.getsignal(number) is usual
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
    ("module", "step", "call", "kept"),
    [
        (path, "minimax", 3, [0, 0.01]),
        *((comparing, step, 1, [0, 0.01, 0.1]) for step in LATER_STEPS),
    ],
)
def test_compare_saves_every_radius_that_is_done(run, monkeypatch, module, step, call, kept):
    before_call(monkeypatch, module, step, press, call)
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


@pytest.mark.parametrize(
    ("module", "step"), [(_solution, "Training"), (os, "fsync"), (train, "certify_all")]
)
def test_ctrl_c_after_the_search_keeps_its_model(run, monkeypatch, module, step):
    before_call(monkeypatch, module, step, press)
    run(f"train {SMALL}", 130)
    assert dt.Transformer.load("model.npz").provenance.training.status == "optimal"
    assert "as model.npz" in run.err


def test_ctrl_c_while_certifying_keeps_the_model_that_was_trained(run, monkeypatch):
    before_call(monkeypatch, certify, "make_certificate", press)
    run(f"certify {SMALL} --radius 0.1", 130)
    assert dt.Transformer.load("interrupted.npz").provenance.training.radius == 0.1


@pytest.mark.parametrize("done", [1, 2])
def test_finished_seeds_are_reported(run, monkeypatch, done):
    line = f"compare {SMALL} --radius 0.1 --json --repeats"
    whole = run(f"{line} {done}")
    before_call(monkeypatch, repeats, "compare_with", press, done + 1)
    part = run(f"{line} 5", 130)
    assert part["results"][1]["test_risk"] == whole["results"][1]["test_risk"]
    assert (part["repeats"] or {}).get("means") == (whole["repeats"] or {}).get("means")
    assert f"{done} of 5 seeds" in run.err


def test_a_program_gets_the_finished_seeds():
    def make(seed):
        if seed == 9:
            raise KeyboardInterrupt
        return dt.make_task("denoise", seed, layers=1, actions=2, levels=3, test_samples=5)

    with pytest.raises(dt.Interrupted) as caught:
        dt.compare_repeats(make, [4, 9])
    assert caught.value.comparisons[4].results[0].solution.status == "optimal"


@pytest.mark.parametrize("start", [["-m", "dro_transformer"], ["dro-transformer"]])
def test_ctrl_c_during_the_first_imports_is_quiet(tmp_path, start):
    (tmp_path / "numpy.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    (tmp_path / "dro-transformer").write_text("from dro_transformer.cli.app import main\nmain()")
    done = subprocess.run(
        [sys.executable, *start, "train", "--task", "denoise"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(dt.__file__).parents[1])},
        capture_output=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr) == (130, b"")


def fail_in(monkeypatch, *folders):
    real = os.replace

    def replace(source, target):
        if Path(target).resolve().parent in [Path(folder).resolve() for folder in folders]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize(("full", "place"), [("a", "."), ("a .", "spare"), ("a . spare", None)])
def test_a_failed_write_shows_the_result_and_tries_elsewhere(run, monkeypatch, full, place):
    monkeypatch.setattr(tempfile, "tempdir", str(Path("spare").resolve()))
    fail_in(monkeypatch, *full.split())
    line = "train --data load.csv --window 2 --holdout 0.2 --effort 0 --out a/m.npz"
    assert "a/m.npz could not be written: No space" in run(line, 2, quiet=False)
    assert "Status optimal" in run.out
    assert "Saved" not in run.out
    expected = [] if place is None else [Path(place, "m.holdout.npz"), Path(place, "m.npz")]
    assert sorted(Path().rglob("m.*")) == expected
    assert (f"{expected[1].resolve()} instead" if place else "No other place") in run.err


@pytest.mark.parametrize(
    ("command", "step", "theirs", "ours"),
    [
        ("train --out m.npz", "progress_bar", "m.npz", "m-2.npz"),
        ("train --out m.npz --overwrite", "progress_bar", "m.npz", "m-2.npz"),
        ("evaluate old.npz --out m", "score_model", "m/evaluation.json", "m-2/evaluation.json"),
        ("compare --radius 0 --out m", "compare_with", "m/results.json", "m-2/results.json"),
    ],
)
def test_of_two_runs_with_one_out_neither_is_lost(run, monkeypatch, command, step, theirs, ours):
    def finish_first():
        Path(theirs).parent.mkdir(exist_ok=True)
        Path(theirs).write_text("the other run's")

    dt.make_task("fragile-feature").problem.model([0, 0]).save("old.npz")
    if "--overwrite" in command:
        Path(theirs).write_text("old")
    name = command.split()[0]
    before_call(monkeypatch, sys.modules[f"dro_transformer.cli.{name}"], step, finish_first)
    task = "--task fragile-feature" if name == "evaluate" else SMALL
    assert "Another run has written" in run(f"{command} {task}", 2, quiet=False)
    assert (Path(theirs).read_text(), Path(ours).stat().st_size > 0) == ("the other run's", True)


def test_what_cannot_be_saved_is_refused_before_the_work(run, monkeypatch):
    monkeypatch.setattr(train, "Trainer", None)
    assert "cannot be written" in run(f"train {SMALL} --out {'m' * 300}.npz", 2)
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 99)
    assert "Lower --holdout" in run("train --data load.csv --window 2 --holdout 0.5", 2)


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train --radius 0.1 --radius auto",
        "train --radius 0.1 --radius auto --effort 0.01 --device numpy",
        "compare --radius 0.1 --radius auto --repeats 2",
        "compare --radius 0.1 --effort 0.01",
        "compare --radius 0.1 --checkpoint run.npz",
        "certify --radius 0.1",
    ],
)
def test_the_time_limit_covers_the_whole_command(run, monkeypatch, floors, command):
    """On this clock, reading the data takes 400 s, and each search or attack all that it may."""
    now, limits, real = [0.0], [], Run.__init__

    def start(self, options, *arguments, **more):
        real(self, options, *arguments, **more)
        if not arguments and not more and "refinement" not in sys._getframe(1).f_code.co_filename:
            limits.append(options.time_limit)
            now[0] += options.time_limit or 0

    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(Run, "__init__", start)
    before_call(monkeypatch, train.Study, "task", lambda: now.__setitem__(0, 400.0))
    record = run(f"{command} {SMALL} --levels 5 --samples 10 --time-limit 1000 --json")
    assert 800 < now[0] <= 1000.001
    assert all(0 < limit <= 200 for limit in floors)
    assert min(limit for limit in limits if limit is not None) > 1
    assert record.get("seconds", now[0]) == now[0]
