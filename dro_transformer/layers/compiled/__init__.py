"""The compiled forms of the layer. Importing this loads numba."""

from dro_transformer.layers.compiled.intervals import Scratch, enclose, new_scratch
from dro_transformer.layers.compiled.kernels import (
    COLUMNS,
    Workspace,
    advance,
    enclose_columns,
    move_columns,
    new_table,
    new_workspace,
)
from dro_transformer.layers.compiled.table import LastLayer, tabulate
