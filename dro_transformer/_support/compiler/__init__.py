"""Helpers for writing kernels. Importing this loads numba."""

from dro_transformer._support.compiler.jit import helper, inlined, inner, kernel
from dro_transformer._support.compiler.lanes import (
    WIDTH,
    Lanes,
    absolute,
    floor,
    full,
    load,
    maximum,
    minimum,
    power_of_two,
    store,
)
