"""Atomic writes, strict JSON, and versioned archives of arrays."""

import io
import json
import math
import os
import sys
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from dro_transformer._migrations import upgrade_header
from dro_transformer._support.arrays import Array
from dro_transformer._support.errors import (
    MAX_FILE_BYTES,
    InputError,
    LimitError,
    above_limit,
    require_memory,
)
from dro_transformer._version import __version__

PathLike = str | os.PathLike[str]

_HEADER = "header"
# Among all code pages, the few letters of a table of numbers often suggest a wrong one.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_REPLACE_SECONDS = 5.0  # how long a reader may hold a file that is to be replaced
_DAMAGE = (
    OSError, EOFError, ValueError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile,
    zlib.error,
)  # fmt: skip


def readable_file(path: PathLike, *, limit: int = MAX_FILE_BYTES) -> Path:
    """Return `path` if it is a file that can be read and is within the size limit."""
    file = Path(path)
    if not file.exists():
        raise InputError(f"{file} does not exist. Check the path.")
    if not file.is_file():
        raise InputError(f"{file} is not a regular file. Give the path of a file.")
    if not os.access(file, os.R_OK):
        raise InputError(f"{file} may not be read. Check its permissions.")
    if (size := file.stat().st_size) > limit:
        raise LimitError(f"{file} has {above_limit(size, limit)}. Give a smaller file.")
    return file


def decode_text(content: bytes, source: object) -> tuple[str, str]:
    """Return the text in `content`, and its encoding: ``"ascii"``, ``"cp1252"`` or a UTF."""
    import chardet

    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"
    try:
        return content.decode(encoding).rstrip("\x1a"), encoding
    except UnicodeDecodeError:
        raise InputError(
            f"{source} is damaged or is not text, or its encoding is unknown. Save it as UTF-8."
        ) from None


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` only once it is whole and on disk."""
    target = Path(path)
    temporary = target.parent / f".{target.name[:50]}.{uuid.uuid4().hex[:8]}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(temporary, "wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            replace_file(temporary, target)
        finally:
            with suppress(OSError):  # so that the first error is the one reported
                temporary.unlink()
    except OSError as error:
        raise InputError(
            f"{target} could not be written: {error.strerror or error}. Any earlier version of it "
            "is intact. Free some space or choose another path."
        ) from error


def replace_file(source: PathLike, target: PathLike) -> None:
    """Rename a file or folder over `target`. Windows refuses that while either is open, so wait."""
    deadline = time.monotonic() + _REPLACE_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.05)
    return os.replace(source, target)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as stream:
        stream.write(text.encode())


def to_json(value: Any, *, indent: int | None = 2) -> str:
    """Write strict JSON. Infinity becomes ``"inf"``, which `float` reads back; NaN is an error."""
    return json.dumps(_json_ready(value), indent=indent, allow_nan=False)


def _json_ready(value: Any) -> Any:
    """Turn arrays into lists and infinities into strings, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_ready(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return value


def read_arrays(path: PathLike | io.BytesIO) -> dict[str, Array]:
    """Read an ``.npz`` file without pickle, checking its size before anything is unpacked."""
    file = path if isinstance(path, io.BytesIO) else readable_file(path)
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            size = sum(
                max(member.file_size, _declared_bytes(archive, member)) for member in members
            )
            require_memory(size, f"Unpacking {file}", "Give a smaller file.", limit=MAX_FILE_BYTES)
            arrays = {}
            for member in members:
                with archive.open(member) as stream:
                    arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(stream)
            return arrays
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{file} is damaged or is not an .npz file of plain arrays ({error}). "
            "Restore it from a copy, or write it again."
        ) from None


def _declared_bytes(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Return the size that a member's header declares, which NumPy allocates before reading it."""
    npy = np.lib.format
    with archive.open(member) as stream:
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    return int(math.prod(shape) * dtype.itemsize)


def save_archive(
    path: PathLike | io.BytesIO,
    kind: str,
    version: int,
    header: Mapping[str, Any],
    arrays: Mapping[str, Array],
) -> None:
    """Write arrays and a JSON header as one ``.npz`` file that names its kind and format."""
    stamp = {"kind": kind, "format_version": version, "written_by": __version__}
    text = np.frombuffer(to_json({**stamp, **header}, indent=None).encode(), dtype=np.uint8)
    members: dict[str, Any] = {_HEADER: text, **arrays}
    size = sum(array.nbytes for array in members.values())
    require_memory(size, f"{path}", "It could not be read back.", limit=MAX_FILE_BYTES - 2**20)
    with nullcontext(path) if isinstance(path, io.BytesIO) else atomic_write(path) as stream:
        np.savez(stream, **members)


@contextmanager
def open_archive(
    path: PathLike | io.BytesIO, kind: str, version: int
) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
    """Yield the header and arrays of a `save_archive` file of format `version` or older.

    A missing or malformed field that the ``with`` block meets is reported as damage to the file.
    """
    arrays = read_arrays(path)
    try:
        header = json.loads(arrays.pop(_HEADER).tobytes())
        found, found_version = header["kind"], int(header["format_version"])
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{path} is not a {kind} file of dro-transformer. Give a saved {kind}."
        ) from None
    if found != kind:
        raise InputError(f"{path} holds a {found}, not a {kind}. Give a saved {kind}.")
    if found_version > version:
        raise InputError(
            f"{path} has {kind} format {found_version}, but this release reads up to format "
            f"{version}. Upgrade dro-transformer."
        )
    try:
        upgrade_header(header)
        yield header, arrays
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{path} is a damaged {kind} file ({fault}). Restore it from a copy, or write it again."
        ) from None
