"""The cache of machine code, and the deadline of a kernel that is not compiled yet."""

import importlib
import sys

import numba
import pytest

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer._support.compiler import jit

CALLEE = """
from collections import namedtuple
from dro_transformer._support.compiler import helper

Pair, SHIFT = namedtuple("Pair", "{fields}"), {shift}

@helper
def scaled(x):
    "{doc}"
    return {factor} * x
"""
CALLER = """
from dro_transformer._support.compiler import kernel
from trial_callee import SHIFT, Pair, scaled

@kernel
def total(pair):
    return scaled(pair.a) + SHIFT
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Return a function that writes a kernel and its callee, and imports them as a new run does."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "_BACKGROUND", jit._Background())
    monkeypatch.setattr(jit, "_IDLE_SECONDS", 0.0)

    def load(**changes):
        parts = {"fields": "a b", "shift": 1, "doc": "Scale.", "factor": 2} | changes
        (tmp_path / "trial_callee.py").write_text(CALLEE.format(**parts))
        (tmp_path / "trial_caller.py").write_text(CALLER)
        for name in ("trial_callee", "trial_caller"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        module = importlib.import_module("trial_caller")
        return module.total(module.Pair(10, 20)), bool(module.total.stats.cache_misses)

    return load


def test_a_change_in_another_file_compiles_again_and_a_docstring_does_not(fresh):
    assert fresh() == (21, True)
    assert fresh(doc="Multiply by two.") == (21, False)
    assert fresh(shift=5) == (25, True)
    assert fresh(factor=3) == (31, True)
    assert fresh(fields="b a") == (41, True)


def test_a_damaged_file_is_compiled_again(fresh, tmp_path):
    fresh()
    (file,) = tmp_path.rglob("*.bin")
    whole = file.read_bytes()
    for damaged in (b"", whole[:500], whole[:900] + bytes(50) + whole[950:]):
        file.write_bytes(damaged)
        assert fresh() == (21, True)
    assert fresh() == (21, False)


def test_a_cache_that_cannot_be_written_is_reported_once(fresh, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    jit._warn_of_no_cache.cache_clear()
    with pytest.warns(dt.DROWarning, match="NUMBA_CACHE_DIR") as caught:
        assert fresh() == fresh() == (21, True)
    assert len(caught) == 1


def test_under_a_deadline_another_process_compiles(fresh):
    with Budget(time_limit=0).in_time() as stopped:
        fresh()
    assert stopped.happened
    with Budget(time_limit=600).in_time() as stopped:
        assert fresh() == (21, False)
    assert not stopped.happened
