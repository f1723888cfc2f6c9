import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer.search import exact

RESUME = """
import sys
import dro_transformer as dt
from dro_transformer.search import exact

exact._SAVE_SECONDS = exact._REPORT_SECONDS = 0.0
problem = dt.make_task("attention", layers=4, actions=50).problem
show = lambda progress: print(progress.fraction, flush=True)
dt.solve(problem, checkpoint=sys.argv[1], threads=1, progress=show)
"""


def stop_at(fraction):
    def press(progress):
        if progress.fraction > fraction:
            raise KeyboardInterrupt

    return press


@pytest.fixture(scope="module")
def optimum():
    return dt.solve(dt.make_task("attention", layers=4, actions=50).problem)


@pytest.fixture(autouse=True)
def frequent_reports(monkeypatch):
    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)


def test_a_run_killed_at_random_moments_gives_the_uninterrupted_answer(optimum, tmp_path):
    path, rng = tmp_path / "run.npz", np.random.default_rng(0)
    for moment in np.sort(rng.uniform(0.05, 0.7, 3)):
        command = [sys.executable, "-c", RESUME, path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            next(line for line in process.stdout if float(line) > moment)
            time.sleep(rng.uniform(0, 0.005))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    reports = []
    resumed = dt.solve(optimum.problem, checkpoint=path, progress=reports.append)
    assert (resumed.status, resumed.policy, resumed.value) == (
        "optimal",
        optimum.policy,
        optimum.value,
    )
    assert min(report.fraction for report in reports if report.fraction) > 0.3
    assert dt.solve(optimum.problem, checkpoint=path, time_limit=0).status == "optimal"


def test_a_part_searched_with_a_gap_is_not_taken_as_proof(optimum, tmp_path):
    options = {"checkpoint": tmp_path / "run.npz"}
    assert dt.solve(optimum.problem, gap=0.07, **options).status == "gap_reached"
    assert dt.solve(optimum.problem, **options).policy == optimum.policy


def test_a_full_disk_leaves_the_last_checkpoint(optimum, tmp_path, monkeypatch):
    path = tmp_path / "run.npz"
    with pytest.raises(KeyboardInterrupt):
        dt.solve(optimum.problem, checkpoint=path, progress=stop_at(0.2))
    saved = path.read_bytes()

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(dt.InputError, match=r"run\.npz could not be written: No space"):
        dt.solve(optimum.problem, checkpoint=path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], saved)


def test_a_foreign_or_damaged_checkpoint_is_refused_and_kept(tmp_path):
    problem, path = oracles.random_problem(0), tmp_path / "run.npz"
    dt.solve(problem, checkpoint=path)
    with pytest.raises(dt.InputError, match="another problem"):
        dt.solve(problem.replace(beta=0.123), checkpoint=path)
    with pytest.raises(dt.InputError, match="another problem"):
        dt.solve(problem, dt.WassersteinBall(0.1), checkpoint=path)
    path.write_bytes(damaged := path.read_bytes()[:200])
    with pytest.raises(dt.InputError, match="damaged"):
        dt.solve(problem, checkpoint=path)
    assert path.read_bytes() == damaged
