"""Getting a code from its name, or from a text, NumPy, SciPy or MATLAB file."""

import math
import os
import re
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from scipy import io, sparse

from dro_transformer._support import (
    MAX_FILE_BYTES,
    Array,
    InputError,
    PathLike,
    instance_of,
    read_arrays,
    readable_file,
    require_memory,
    whole_number,
)
from dro_transformer.ecct.codes import MAX_SIDE, Code, binary_matrix, require_size
from dro_transformer.ecct.families import named_code
from dro_transformer.ecct.text_formats import (
    BASE_MATRIX_HINT,
    Line,
    parse_matrix,
    parse_rows,
    read_lines,
)

_MAX_TEXT_BYTES = 2**26
_MAX_BASE_ENTRIES = 2**20
_MAGIC = {b"\x93NUMPY": ".npy", b"PK\x03\x04": ".npz", b"MATLAB ": ".mat"}
_WORKBOOKS = (".xls", ".xlsx", ".xlsm", ".xlsb", ".ods")
_DAMAGE = (
    OSError, EOFError, LookupError, OverflowError, SyntaxError, TokenError, TypeError, ValueError,
    UnboundLocalError, io.matlab.MatReadError, zlib.error,
)  # fmt: skip


def load_code(
    source: PathLike, *, block_size: int | None = None, transpose: bool | None = None
) -> Code:
    """Build a code by name, or read it from a file, without forming a dense matrix.

    Parameters
    ----------
    source : str or path
        A file as for `read_parity_check`, or a name: ``"Hamming(7,4)"``, ``"BCH(63,45)"``,
        ``"LDPC(49,24)"``, ``"CCSDS(128,64)"``, ``"WiMAX(1056,528)"``, or a WiMAX descendant such as
        ``"WiMAX(1012,484)"``. Case and punctuation are free: ``"bch-63-45"`` will do.
    block_size, transpose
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
        return _read_code(source, block_size, transpose)
    if block_size is not None or transpose:
        raise InputError(f"{source!r} is not a file. Leave out the block size and the transpose.")
    return named_code(source)


def read_parity_check(
    path: PathLike, *, block_size: int | None = None, transpose: bool | None = None
) -> Array:
    """Read a parity-check matrix. The content decides the format, not the file's name.

    Parameters
    ----------
    path : path
        An alist, dense text, a quasi-cyclic base matrix, a 5G base graph, or a ``.npy``, ``.npz``
        or ``.mat`` file.
    block_size : int, optional
        The z of a base matrix whose file does not give it. Entry s stands for the z x z block whose
        row i has its one in column (i + s) mod z, and -1 for a zero block.
    transpose : bool, optional
        True if the file has one row for each bit, or is an alist with the checks first. An alist
        that seems to have more checks than bits is refused until this says which way it is meant.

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
    code = _read_code(path, block_size, transpose)
    require_memory(code.checks * code.bits, f"{path} as a dense array", "Use load_code.")
    dense = np.zeros((code.checks, code.bits), np.uint8)
    dense[code.parity_check.nonzero()] = 1
    return dense


def _read_code(path: PathLike, block_size: int | None, transpose: bool | None) -> Code:
    """Read the code in a text or binary file."""
    file = readable_file(path)
    if block_size is not None:
        block_size = whole_number(block_size, "block_size", most=MAX_SIDE)
    if transpose is not None:
        instance_of(transpose, "transpose", bool)
    if kind := _binary_format(file):
        found = _expand_base_matrix(_read_binary(file, kind), file, block_size)
    else:
        lines = read_lines(readable_file(file, limit=_MAX_TEXT_BYTES))
        found = parse_matrix(lines, block_size, oriented=transpose is not None)
    matrix = binary_matrix(found, str(file))
    return Code(matrix.T if transpose else matrix, file.name)


def _expand_base_matrix(array: Any, file: Path, block_size: int | None) -> Any:
    """Expand an array of shifts if there is a block size. Without one, refuse such an array."""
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


def _binary_format(file: Path) -> str | None:
    """Return the usual suffix of the file's binary format, or None for text."""
    if file.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{file} is a workbook. Save the matrix's sheet as CSV.")
    with open(file, "rb") as stream:
        start = stream.read(8)
    # MATLAB 4 has no signature, but starts with small 32-bit numbers.
    unsigned = ".mat" if file.suffix.lower() == ".mat" and bytes(2) in start else None
    return next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), unsigned)


def _read_binary(file: Path, kind: str) -> Any:
    """Return the dense or sparse array in a file, without pickle."""
    try:
        if kind == ".npy":
            return np.load(file, mmap_mode="r")  # a map allocates nothing for a false size
        array = _read_npz(file) if kind == ".npz" else _read_mat(file)
        if hasattr(array, "check_format"):
            array.check_format()
        return array
    except InputError:
        raise
    except NotImplementedError:
        raise InputError(
            f"{file} is in a form that cannot be read. In MATLAB, save it with the option -v7."
        ) from None
    except _DAMAGE as error:
        raise InputError(
            f"{file} is damaged or is not a {kind} file of plain numbers ({error}). "
            "Restore it from a copy, or write it again."
        ) from None


def _read_npz(file: Path) -> Any:
    """Return the matrix in a file from ``scipy.sparse.save_npz`` or ``numpy.savez``."""
    arrays = read_arrays(file)
    if {"format", "shape", "data"} <= arrays.keys():
        return sparse.load_npz(file)
    return arrays[_matrix_variable(file, {name: array.shape for name, array in arrays.items()})]


def _read_mat(file: Path) -> Any:
    """Return the matrix in a MATLAB file, checking its declared size before it is unpacked."""
    with open(file, "rb") as stream:
        listed = {name: (shape, kind) for name, shape, kind in io.whosmat(stream)}
        name = _matrix_variable(file, {name: shape for name, (shape, _) in listed.items()})
        shape, kind = listed[name]
        require_size(shape[0], shape[1], 0, f"{name} in {file}")
        if kind not in ("sparse", "logical"):  # MATLAB lists a sparse logical matrix as logical
            size, remedy = 8 * math.prod(shape), "Save it as a sparse matrix."
            require_memory(size, f"{name} in {file}", remedy, limit=MAX_FILE_BYTES)
        return io.loadmat(stream, variable_names=[name], spmatrix=False)[name]


def _matrix_variable(file: Path, shapes: dict[str, tuple[int, ...]]) -> str:
    """Return the name of a file's matrix: ``H``, or else the only two-dimensional variable."""
    names = [name for name, shape in shapes.items() if len(shape) == 2 and math.prod(shape) > 1]
    if "H" in names:
        return "H"
    if len(names) != 1:
        raise InputError(
            f"{file} holds {len(names)} matrices among its variables ({', '.join(shapes)}). "
            "Save the parity-check matrix alone, or under the name H."
        )
    return names[0]
