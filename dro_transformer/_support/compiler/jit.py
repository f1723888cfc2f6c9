"""Compiling kernels, keeping their machine code on disk, and not waiting for it past a deadline.

This module loads numba, so import kernels inside the functions that use them. Kernels are serial
and release the GIL. Threads come from the budget's pool, because numba's own threading layers do
not survive forks or Dask's threaded workers.

numba's own cache is keyed by one source file, so it misses a change to a callee or a constant in
another. Here a file of machine code is named by a hash of everything that went into it.

A compilation cannot be interrupted. So under `Budget.in_time` another process does it and writes
the cache, while the caller waits only until its deadline. If the caller has exited by then, that
process ends after the kernel in hand, which the next run finds on disk.
"""

import hashlib
import importlib
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, registry, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable
from numba.misc.appdirs import user_cache_dir

from dro_transformer._support.budget import COMPILER_DEADLINE, OutOfTime
from dro_transformer._support.errors import InputError, warn
from dro_transformer._support.files import atomic_write

_F = TypeVar("_F", bound=Callable[..., Any])

_PACKAGE = "dro_transformer"
_IDLE_SECONDS = 10.0  # after which the compiling process ends


def kernel(function: _F) -> _F:
    """Compile a function on first use, and keep the machine code on disk where that is possible."""
    return cast(_F, _Kernel(function))


def inner(function: _F) -> _F:
    """Compile a kernel that allocates nothing, without numba's costly counting of references.

    numba has no public option for that. Its own `register_jitable` documents this one.
    """
    return cast(_F, _Kernel(function, _nrt=False))


def helper(function: _F) -> _F:
    """Compile an `inner` kernel that only other kernels call. Python must never call it.

    It gets no wrapper to unpack Python's arguments, which shortens the compilation.
    """
    return cast(_F, register_jitable(_nrt=False, error_model="numpy")(function))


def inlined(function: _F) -> _F:
    """Compile a `helper` into each of its callers, for the innermost loops."""
    return cast(_F, register_jitable(_nrt=False, error_model="numpy", forceinline=True)(function))


class _Kernel(registry.CPUDispatcher):  # type: ignore[misc]
    """A numba function that uses `_Cache`, and leaves compiling to another process if timed."""

    def __init__(self, function: Callable[..., Any], **options: bool):
        usual = {"nopython": True, "nogil": True, "error_model": "numpy"}
        super().__init__(function, targetoptions=usual | options)
        self._cache = _Cache(self)

    def compile(self, signature: Any) -> Any:
        """Load or compile the code for a tuple of argument types, or raise `OutOfTime`."""
        deadline = COMPILER_DEADLINE.get()
        # A kernel that another one calls is compiled with it, and holds the lock by then.
        if deadline is not None and not global_compiler_lock.is_locked():
            name = self._cache.file_name(signature)
            if _read(name) is None:
                done = _BACKGROUND.request(name, (self.__module__, self.__name__, signature))
                while not done.wait(min(max(deadline - time.monotonic(), 0.0), 0.1)):
                    if time.monotonic() >= deadline:
                        raise OutOfTime
        return super().compile(signature)


class _Cache(caching.NullCache, caching.CompileResultCacheImpl):  # type: ignore[misc]
    """One kernel's files of machine code, with the interface that numba expects of a cache."""

    def __init__(self, owner: _Kernel):
        self._owner, self._lineno = owner, 0

    def file_name(self, signature: Any) -> str:
        """Name the code for some argument types by a hash of all that it depends on."""
        machine = self._owner.targetctx.codegen().magic_tuple()
        tools = sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK, machine
        vectors = Path(__file__).with_name("lanes.py").read_bytes()
        parts = [tools, vectors, *_ingredients(self._owner, set()), *_layout(signature)]
        return f"{self._owner.__name__}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.bin"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        payload = _read(self.file_name(signature))
        return payload and self.rebuild(context, pickle.loads(payload))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self.check_cachable(compiled):
            return
        payload = serialize.dumps(self.reduce(compiled))
        for folder in _folders():
            with suppress(InputError):
                with atomic_write(folder / self.file_name(signature)) as stream:
                    stream.write(hashlib.sha256(payload).digest() + payload)
                return
        _warn_of_no_cache()


def _folders() -> list[Path]:
    """Return where machine code is kept: in the first of these that can be written."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, _PACKAGE)]
    return [Path(__file__).with_name("__pycache__"), Path(user_cache_dir("numba", False), _PACKAGE)]


def _read(name: str) -> bytes | None:
    """Return what a file of the cache holds, or None if it is missing or fails its checksum."""
    for folder in _folders():
        with suppress(OSError):
            content = (folder / name).read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return content[32:]
    return None


@cache
def _warn_of_no_cache() -> None:
    warn(
        "Compiled code could not be saved, so each run compiles its kernels again, whatever its "
        "time limit. Set the environment variable NUMBA_CACHE_DIR to a folder that can be written."
    )


def _ingredients(value: Any, seen: set[int]) -> Iterator[object]:
    """Describe a value that a kernel uses: for a function, its bytecode and all that it names.

    Docstrings, comments and line numbers are left out, so that editing them compiles nothing.
    """
    if isinstance(value, registry.CPUDispatcher):
        yield value.targetoptions
        value = value.py_func
    module = getattr(value, "__module__", None) or ""
    if isinstance(value, FunctionType) and module.split(".")[0] not in ("numba", "numpy"):
        yield module, value.__qualname__
        if id(value) not in seen:
            seen.add(id(value))
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            for used in (*closure, value.__defaults__, *_named_by(value, value.__code__)):
                yield from _ingredients(used, seen)
    elif isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        for item in value:
            yield from _ingredients(item, seen)
    elif isinstance(value, np.ndarray):
        yield value.dtype.str, value.shape, value.tobytes()
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, ModuleType) or callable(value):  # a library's, a class or an intrinsic
        yield module, getattr(value, "__name__", None), getattr(value, "_fields", None)
        if module.startswith(_PACKAGE) and not isinstance(value, type):
            yield Path(sys.modules[module].__file__ or "").read_bytes()
    else:
        yield value


def _named_by(function: FunctionType, code: CodeType) -> Iterator[object]:
    """Yield the bytecode of a function or of one nested in it, its constants and its globals."""
    yield code.co_code, code.co_names, code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_by(function, constant)
        elif constant != function.__doc__:
            yield constant
    for name in code.co_names:
        yield (value := function.__globals__.get(name))
        if isinstance(value, ModuleType) and value.__name__.split(".")[0] not in ("numba", "numpy"):
            yield from (vars(value).get(attribute) for attribute in code.co_names)


def _layout(types: Any) -> Iterator[object]:
    """Describe argument types, with the order of a named tuple's fields, which numba leaves out."""
    for kind in types:
        yield str(kind)
        if isinstance(kind, numba.types.BaseNamedTuple):
            yield kind.instance_class.__module__, kind.fields
        if isinstance(kind, numba.types.BaseTuple):
            yield from _layout(kind)


class _Background:
    """Hands kernels, one at a time, to a process that compiles them into the cache."""

    def __init__(self) -> None:
        self._queue = queue.SimpleQueue[tuple[bytes, threading.Event]]()
        self._requested: dict[str, threading.Event] = {}
        self._lock, self._thread = threading.Lock(), threading.Thread()

    def request(self, name: str, job: tuple[str, str, Any]) -> threading.Event:
        """Ask for a file of the cache. The event is set once that has been tried, even in vain."""
        with self._lock:
            if not self._thread.is_alive():  # at first, and after a fork
                self._requested.clear()
                self._thread = threading.Thread(target=self._feed, daemon=True)
                self._thread.start()
            if name not in self._requested:
                self._requested[name] = threading.Event()
                self._queue.put((pickle.dumps(job), self._requested[name]))
            return self._requested[name]

    def _feed(self) -> None:
        """Start a process when there is a request, and keep it while more follow."""
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        while True:
            job, done = self._queue.get()
            paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            with (
                suppress(OSError, TypeError, queue.Empty),
                subprocess.Popen(
                    command, stderr=subprocess.DEVNULL, env=os.environ | paths, **pipes
                ) as process,
            ):
                jobs, answers = cast(Any, (process.stdin, process.stdout))
                while jobs.write(job) and answers.read(1):
                    done.set()
                    job, done = self._queue.get(timeout=_IDLE_SECONDS)
            done.set()  # after a failure the caller compiles, and sees any error


_BACKGROUND = _Background()


def serve() -> None:
    """Compile the kernels that arrive on standard input, and answer each with one byte."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError):
        while True:
            module, name, signature = pickle.load(sys.stdin.buffer)
            getattr(importlib.import_module(module), name).compile(signature)
            answers.write(b".")
            answers.flush()
