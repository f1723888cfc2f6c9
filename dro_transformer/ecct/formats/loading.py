"""Getting a code from its name or from a file."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dro_transformer._support import (
    Array,
    InputError,
    PathLike,
    readable_file,
    require_memory,
    whole_number,
)
from dro_transformer.ecct.codes.code import Code
from dro_transformer.ecct.codes.families import named_code
from dro_transformer.ecct.codes.matrix import MAX_SIDE, binary_matrix
from dro_transformer.ecct.formats.binary import binary_format, read_binary
from dro_transformer.ecct.formats.lines import Line, read_lines
from dro_transformer.ecct.formats.text import BASE_MATRIX_HINT, parse_matrix, parse_rows

_MAX_TEXT_BYTES = 2**26
_MAX_BASE_ENTRIES = 2**20


def load_code(source: PathLike, *, block_size: int | None = None) -> Code:
    """Build a code by name, or read it from a file, without forming a dense matrix.

    Parameters
    ----------
    source : str or path
        A file as for `read_parity_check`, or a name: ``"Hamming(7,4)"``, ``"BCH(63,45)"``,
        ``"LDPC(49,24)"``, ``"CCSDS(128,64)"``, ``"WiMAX(1056,528)"``, or a WiMAX descendant such as
        ``"WiMAX(1012,484)"``. Case and punctuation are free: ``"bch-63-45"`` will do.
    block_size : int, optional
        As for `read_parity_check`.

    Returns
    -------
    Code

    Examples
    --------
    >>> load_code("CCSDS(128,64)").sparsity
    41
    """
    if not isinstance(source, str) or os.path.isfile(source) or re.search(r"[/\\]|\.\w+$", source):
        return _read_code(source, block_size)
    if block_size is not None:
        raise InputError(f"{source!r} is not a file, so it has no block size. Leave that out.")
    return named_code(source)


def read_parity_check(path: PathLike, *, block_size: int | None = None) -> Array:
    """Read a parity-check matrix. The content decides the format, not the file's name.

    Parameters
    ----------
    path : path
        An alist, dense text, a quasi-cyclic base matrix, a 5G base graph, or a ``.npy``, ``.npz``
        or ``.mat`` file.
    block_size : int, optional
        The z of a base matrix whose file does not give it. Entry s stands for the z x z block whose
        row i has its one in column (i + s) mod z, and -1 for a zero block.

    Returns
    -------
    ndarray of uint8, shape (checks, bits)
        For long codes prefer `load_code`, which keeps the matrix sparse.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = (path := Path(folder, "base.txt")).write_text("0 -1 2 1")
    ...     read_parity_check(path, block_size=3).shape
    (3, 12)
    """
    code = _read_code(path, block_size)
    require_memory(code.checks * code.bits, f"{path} as a dense array", "Use load_code.")
    dense = np.zeros((code.checks, code.bits), np.uint8)
    dense[code.parity_check.nonzero()] = 1
    return dense


def _read_code(path: PathLike, block_size: int | None) -> Code:
    file = readable_file(path)
    if block_size is not None:
        block_size = whole_number(block_size, "block_size", most=MAX_SIDE)
    if kind := binary_format(file):
        matrix = _expand(read_binary(file, kind), file, block_size)
    else:
        matrix = parse_matrix(read_lines(readable_file(file, limit=_MAX_TEXT_BYTES)), block_size)
    return Code(binary_matrix(matrix, str(file)), file.name)


def _expand(array: Any, file: Path, block_size: int | None) -> Any:
    """Expand an array that is a base matrix, and refuse one that only looks like it."""
    plain = not sparse.issparse(array) and array.ndim == 2 and array.dtype.kind in "iuf"
    if block_size is None:
        if plain and array.size and (array.min() < 0 or array.max() > 1):
            raise InputError(
                f"{file} holds values from {array.min()} to {array.max()}, not only 0 and 1. "
                + BASE_MATRIX_HINT
            )
        return array
    if not plain or not 0 < array.size <= _MAX_BASE_ENTRIES:
        raise InputError(
            f"{file} is not a base matrix: a dense table of at most {_MAX_BASE_ENTRIES:,} shifts. "
            "Leave the block size out."
        )
    rows = [Line(file, i, list(map(str, row))) for i, row in enumerate(array.tolist(), start=1)]
    return parse_rows(rows, block_size)
