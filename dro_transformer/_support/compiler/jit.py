"""Compiling kernels. This module loads numba, so import kernels inside the functions using them.

Kernels are serial and release the GIL. Threads come from a pool, because numba's own threading
layers do not survive forks or Dask's threaded workers.
"""

import hashlib
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

from dro_transformer._support.errors import warn

_F = TypeVar("_F", bound=Callable[..., Any])


def kernel(function: _F) -> _F:
    """Compile a function on first use, and keep the machine code on disk where that is possible."""
    return _compile(function)


def inner(function: _F) -> _F:
    """Compile a kernel that allocates nothing, without numba's costly counting of references.

    numba has no public option for that. Its own `register_jitable` documents this one.
    """
    return _compile(function, _nrt=False)


def helper(function: _F) -> _F:
    """Compile an `inner` kernel that only other kernels call. Python must never call it.

    It gets no wrapper to unpack Python's arguments, which shortens the compilation.
    """
    return cast(_F, register_jitable(_nrt=False, error_model="numpy")(function))


def inlined(function: _F) -> _F:
    """Compile a `helper` into each of its callers, for the innermost loops."""
    return cast(_F, register_jitable(_nrt=False, error_model="numpy", forceinline=True)(function))


def _compile(function: _F, **options: bool) -> _F:
    # numba's cache misses an edit to a callee in another file. It names its files after the
    # function, so a name that changes with those files keeps stale code from running.
    function.__qualname__ += "_" + _compiled_sources_digest(function.__module__)
    jit = partial(numba.njit, function, nogil=True, error_model="numpy", **options)
    try:
        return cast(_F, jit(cache=True))
    except RuntimeError:
        _warn_of_no_cache()
        return cast(_F, jit())


@cache
def _warn_of_no_cache() -> None:
    warn(
        "No folder for compiled code is writable, so each run compiles its kernels again. Set the "
        "environment variable NUMBA_CACHE_DIR to a folder that is."
    )


@cache
def _compiled_sources_digest(module_name: str) -> str:
    """Digest a module's source, and that of the package's modules whose functions it imports."""
    module = sys.modules[module_name]
    digest = hashlib.sha256(Path(module.__file__ or "").read_bytes())
    imported = {
        value.__name__ if isinstance(value, ModuleType) else value.__module__
        for value in vars(module).values()
        if isinstance(value, ModuleType | FunctionType) or numba.extending.is_jitted(value)
    }
    for name in sorted(imported - {module_name}, key=str):
        if str(name).startswith("dro_transformer."):
            digest.update(_compiled_sources_digest(name).encode())
    return digest.hexdigest()[:8]
