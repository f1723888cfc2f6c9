"""Matrices in NumPy's, SciPy's and MATLAB's binary files."""

import math
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from scipy import io, sparse

from dro_transformer._support import MAX_FILE_BYTES, InputError, read_arrays, require_memory
from dro_transformer.ecct.codes.matrix import require_size

_MAGIC = {b"\x93NUMPY": ".npy", b"PK\x03\x04": ".npz", b"MATLAB ": ".mat"}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_DAMAGE = (
    OSError, EOFError, LookupError, OverflowError, SyntaxError, TokenError, TypeError, ValueError,
    UnboundLocalError, io.matlab.MatReadError, zlib.error,
)  # fmt: skip
_TRIAL_READ = "import sys, scipy.io; scipy.io.loadmat(sys.argv[1], variable_names=sys.argv[2:])"


def binary_format(file: Path) -> str | None:
    """Return the usual suffix of the file's binary format, or None for text."""
    with open(file, "rb") as stream:
        start = stream.read(8)
    if start.startswith(_OLD_OFFICE) or _is_zipped_workbook(file):
        raise InputError(f"{file} is a workbook. Save the matrix's sheet as CSV.")
    # MATLAB 4 has no signature, but starts with small 32-bit numbers.
    unsigned = ".mat" if file.suffix.lower() == ".mat" and bytes(2) in start else None
    return next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), unsigned)


def _is_zipped_workbook(file: Path) -> bool:
    with suppress(*_DAMAGE, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return not _WORKBOOK_PARTS.isdisjoint(archive.namelist())
    return False


def read_binary(file: Path, kind: str) -> Any:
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
    arrays = read_arrays(file)
    if {"format", "shape", "data"} <= arrays.keys():
        return sparse.load_npz(file)
    return arrays[_choose(file, {name: array.shape for name, array in arrays.items()})]


def _read_mat(file: Path) -> Any:
    with open(file, "rb") as stream:
        listed = {name: (shape, kind) for name, shape, kind in io.whosmat(stream)}
        name = _choose(file, {name: shape for name, (shape, _) in listed.items()})
        shape, kind = listed[name]
        require_size(shape[0], shape[1], 0, f"{name} in {file}")
        if kind not in ("sparse", "logical"):  # MATLAB lists a sparse logical matrix as logical
            size, remedy = 8 * math.prod(shape), "Save it as a sparse matrix."
            require_memory(size, f"{name} in {file}", remedy, limit=MAX_FILE_BYTES)
        # A damaged type tag crashes SciPy's reader outright, so another process tries it first.
        trial = [sys.executable, "-P", "-c", _TRIAL_READ, str(file), name]
        if subprocess.run(trial, capture_output=True).returncode not in (0, 1):
            raise ValueError("it crashes SciPy's reader")
        return io.loadmat(stream, variable_names=[name])[name]


def _choose(file: Path, shapes: dict[str, tuple[int, ...]]) -> str:
    """Pick the variable called H, or else the only matrix."""
    names = [name for name, shape in shapes.items() if len(shape) == 2 and math.prod(shape) > 1]
    if "H" in names:
        return "H"
    if len(names) != 1:
        raise InputError(
            f"{file} holds {len(names)} matrices among its variables ({', '.join(shapes)}). "
            "Save the parity-check matrix alone, or under the name H."
        )
    return names[0]
