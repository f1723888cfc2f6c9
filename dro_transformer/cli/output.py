"""Where results go: checked before the work, so that none is lost after it."""

import os
from collections.abc import Iterable
from pathlib import Path

from dro_transformer._support import InputError


def prepare_folder(folder: Path, results: Iterable[Path], overwrite: bool) -> None:
    """Refuse a folder that cannot be written, or in which `results` would be replaced unasked."""
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} may not be written to. Choose another --out.")
    for path in results:
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Choose another --out, or add --overwrite.")


def prepare_files(files: list[Path], overwrite: bool, inputs: Iterable[Path | None]) -> None:
    """Do the same for files in one folder. Not even --overwrite replaces one of the `inputs`."""
    read = {path.resolve() for path in inputs if path is not None}
    for file in files:
        if file.is_dir():
            raise InputError(f"{file} is a folder. Give --out the name of a file.")
        if file.resolve() in read:
            raise InputError(f"{file} is also an input of this command. Choose another --out.")
    prepare_folder(files[0].parent, files, overwrite)
