import json
import os
import signal
import socket

import numpy as np
import oracles
import pytest
from distributed import Client, LocalCluster
from distributed.comm import CommClosedError

import dro_transformer as dt
from dro_transformer._support import budget
from dro_transformer.search import exact, jobs


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        LocalCluster(**options, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_a_cluster_gives_the_reference_answers(client):
    for problem, ball, value, policy in oracles.reference_cases():
        solution = dt.solve(problem, ball and dt.WassersteinBall(**ball), client=client)
        assert (solution.status, solution.policy) == ("optimal", policy)
        assert solution.value == pytest.approx(value, abs=1e-9)


def test_a_cluster_breaks_ties_as_one_machine_does(client):
    for seed in range(4):
        problem = oracles.random_problem(seed, whole=True)
        solution = dt.solve(problem, client=client.scheduler.address)
        assert solution.policy == oracles.brute_force(problem)[1]


def test_a_cluster_shares_out_a_lattice_and_its_rows(client, monkeypatch):
    monkeypatch.setattr(jobs, "_rows_are_cheap", lambda *_: True)
    lattice = dt.ActionSet.lattice(3, 2, hidden=2, key_dim=1)
    problem = dt.make_task("teacher", samples=6, layers=1).problem.replace(actions=lattice)
    assert dt.solve(problem, client=client).policy == dt.solve(problem).policy


def test_losing_a_worker_changes_nothing(client, monkeypatch):
    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)
    problem = dt.make_task("attention", layers=4, actions=40).problem
    expected, victims = dt.solve(problem), [min(client.run(os.getpid).values())]

    def kill_one(progress):
        if progress.fraction > 0.2 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    solution = dt.solve(problem, client=client, progress=kill_one)
    assert not victims
    assert (solution.status, solution.policy, solution.value) == (
        "optimal",
        expected.policy,
        expected.value,
    )


def test_an_unreachable_scheduler_is_reported(monkeypatch):
    monkeypatch.setattr(budget, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(dt.InputError, match="No Dask scheduler answers"):
            dt.solve(oracles.random_problem(0), client=f"tcp://127.0.0.1:{unused.getsockname()[1]}")


def test_a_dying_scheduler_is_reported_after_the_last_checkpoint(client, monkeypatch, tmp_path):
    monkeypatch.setattr(exact, "_REPORT_SECONDS", 0.0)
    monkeypatch.setattr(exact, "_SAVE_SECONDS", 1e9)
    problem, path = dt.make_task("attention", layers=4, actions=12).problem, tmp_path / "run.npz"

    def closed(*_, **__):
        raise CommClosedError

    def die(progress):
        if progress.fraction:
            for name in ("submit", "nthreads", "cancel"):
                monkeypatch.setattr(client, name, closed)

    with pytest.raises(dt.InputError, match="lost its scheduler"):
        dt.solve(problem, client=client, progress=die, checkpoint=path, device="numpy")
    sections = json.loads(np.load(path)["header"].tobytes())["sections"]
    assert sections["search"]["record"]["sweep"]["done"]
