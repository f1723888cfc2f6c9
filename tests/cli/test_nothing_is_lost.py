"""No signal, failed write or other run loses finished work, and the time limit is kept."""

import errno
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import dro_transformer as dt
from dro_transformer.cli import certify, compare, evaluate, output, train
from dro_transformer.search import exact
from dro_transformer.studies import comparing, repeats

pytestmark = [
    pytest.mark.filterwarnings("always::dro_transformer.DROWarning"),
    pytest.mark.usefixtures("floors"),
]

SMALL = "--task fragile-feature --layers 1 --actions 1"
LATER_STEPS = ("fit_baselines", "certify_on")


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


@pytest.mark.parametrize("step", LATER_STEPS)
def test_compare_saves_every_radius_that_is_done(run, monkeypatch, step):
    before_call(monkeypatch, comparing, step, press)
    run(f"compare {SMALL} --radius 0.01 --radius 0.1 --out out", 130)
    saved = [dt.Transformer.load(file).provenance.training for file in Path("out").iterdir()]
    assert sorted(training.radius for training in saved) == [0, 0.01, 0.1]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_overwrite_removes_only_what_an_earlier_report_lists_also_without_inodes(run, monkeypatch):
    def without_inode(path, real=os.stat, **options):
        return os.stat_result((real(path, **options)[0], 0, *real(path, **options)[2:]))

    monkeypatch.setattr(os, "stat", without_inode)
    Path("out").mkdir()
    own = {"repeats.csv": b"mine", "model-radius-best.npz": b"mine"}
    for name, content in own.items():
        Path("out", name).write_bytes(content)
    for radius in (0.01, 0.03):
        run(f"compare {SMALL} --radius {radius} --out out --overwrite")
    found = contents("out")
    assert found.keys() == {*own, *json.loads(found["results.json"])["files"]}
    assert own.items() <= found.items()
    assert {"report.html", "model-radius-0.03.npz"} <= found.keys() - {"model-radius-0.01.npz"}
    assert "model-radius-0.01.npz" not in found


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("compare --data results.csv --out .", "results.csv"),
        (f"compare {SMALL} --shifted worst-case.npz --out .", "worst-case.npz"),
        (f"train {SMALL} --radius 0.1 --support s.npz --out s.npz", "s.npz"),
        ("train --data m.holdout.npz --holdout 0.5 --out m.npz", "m.holdout.npz"),
        ("evaluate m.npz --data worst-case-1.csv --radius 1 --out .", "worst-case-1.csv"),
        ("predict m.npz --data new.csv --out sub/../new.csv", "new.csv"),
    ],
)
def test_no_command_writes_over_what_it_read(run, line, name):
    task = dt.make_task("fragile-feature", test_samples=8)
    task.problem.model([0, 0]).save("m.npz")
    dt.write_dataset(name, task.test)
    before = contents(".")
    assert "also an input" in run(f"{line} --overwrite", 2)
    assert contents(".") == before


@pytest.mark.parametrize(
    ("module", "step"), [(os, "fsync"), (train, "certify_on"), (train, "score")]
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


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("call", range(1, 5))
def test_a_failed_write_leaves_the_old_run_whole_and_keeps_the_new(run, monkeypatch, call):
    Path("spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("spare").resolve()))
    line = "train --data load.csv --window 2 --effort 0 --actions 2 --out a/m.npz --overwrite"
    run(f"{line} --holdout 0.2")
    before = contents("a")
    before_call(monkeypatch, output, "replace_file", disk_full, call)
    assert "a/m.npz could not be written: No space" in run(f"{line} --holdout 0.5", 2, quiet=False)
    assert "Status optimal" in run.out
    assert "Saved" not in run.out
    assert contents("a") == before
    (kept,) = Path("spare").resolve().iterdir()
    assert str(kept) in run.err
    assert dt.Transformer.load(kept / "m.npz").provenance.samples < 20


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_loses_no_model(run, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space" in run(f"train {SMALL}", 2)
    assert dt.Transformer.load("model.npz").provenance.training.status == "optimal"


@pytest.mark.parametrize(
    ("command", "step", "theirs", "ours"),
    [
        ("train --out m.npz", "progress_bar", "m.npz", "m-2.npz"),
        ("train --out m.npz --overwrite", "progress_bar", "m.npz", "m-2.npz"),
        ("evaluate old.npz --out m", "score", "m/evaluation.json", "m-2/evaluation.json"),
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
    monkeypatch.setattr(output, "MAX_FILE_BYTES", 99)
    assert "Lower --holdout" in run("train --data load.csv --window 2 --holdout 0.5", 2)


@pytest.mark.parametrize(
    "command",
    [
        "train --task attention --layers 6 --radius 0.1 --radius auto",
        "compare --task attention --layers 6 --radius 0.1 --repeats 2",
        "certify --task attention --layers 6 --radius 0.1",
        "compare --task wiener --samples 40 --effort 1000",
    ],
)
def test_no_time_at_all_still_gives_a_result(run, command):
    """Without the limit, each of these would run for many minutes."""
    assert run(f"{command} --time-limit 0 --json")["format_version"] == 1
