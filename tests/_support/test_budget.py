import math
import os
import pickle
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from threadpoolctl import threadpool_limits

import dro_transformer as dt
from dro_transformer._support import Budget, budget


def test_a_step_gets_its_share_of_the_time_that_is_left():
    whole = Budget(time_limit=5000, started=time.monotonic() - 1000)
    assert whole.share(0.25).time_limit == pytest.approx(1000, rel=0.05)
    assert whole.share(0.25, seconds=7).time_limit == 7
    assert pickle.loads(pickle.dumps(whole)).seconds_left == pytest.approx(4000, rel=0.05)
    assert Budget(time_limit=0).share(0.5).stop_reason() == "time_limit"
    assert Budget().share(0.5, seconds=7).seconds_left == math.inf


def test_a_step_stops_at_its_own_work_and_charges_the_call():
    whole = Budget()
    step = whole.share(work=10)
    step.replace(gap=0.5).share().spend(12)
    assert (step.stop_reason(), whole.stop_reason(), whole.work) == ("work_limit", None, 12)


def test_map_keeps_the_order_and_does_not_outwait_the_deadline():
    assert Budget(threads=3).map([lambda k=k: k for k in range(20)]) == list(range(20))
    release = threading.Event()
    assert Budget(time_limit=0.1).map([release.wait, lambda: 1]) == []
    release.set()


def test_the_default_threads_obey_the_environment_and_threadpoolctl(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for limit in (1, 2):
        with threadpool_limits(limit):
            assert (Budget().thread_count, Budget(threads=5).thread_count) == (limit, 5)
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    with threadpool_limits(2):
        assert Budget().thread_count == 1


def test_a_cluster_without_workers_is_not_awaited_for_ever(monkeypatch):
    monkeypatch.setattr(budget, "_LOST_SECONDS", 0.0)
    client = SimpleNamespace(status="running", nthreads=dict)
    with pytest.raises(dt.InputError, match="lost its scheduler or all its workers"):
        Budget(client=client).result(Future(), grace=math.inf)
