"""Where results go: checked before the work, so that none is lost after it."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from typer import Exit

from dro_transformer._support import MAX_FILE_BYTES, InputError, require_memory
from dro_transformer.cli.console import INTERRUPTED, note, undisturbed
from dro_transformer.control import Interrupted, finished_before
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.report.text import status_word
from dro_transformer.tables import write_dataset

Files = Callable[[Path], list[Path]]  # those of a result that is put at a path, its main one first
Write = Callable[[Path], object]

_ANOTHERS = object()  # stands for what was found at a path that --out does not name


def _alone(path: Path) -> list[Path]:
    return [path]


def check_files(files: list[Path], overwrite: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse files of one folder that cannot be written, or that would be replaced unasked."""
    read = {path.resolve() for path in inputs if path is not None}
    try:
        for file in files:
            if file.is_dir():
                raise InputError(f"{file} is a folder. Give --out the name of a file.")
            if file.resolve() in read:
                raise InputError(f"{file} is also an input of this command. Choose another --out.")
            if file.exists() and not overwrite:
                raise InputError(f"{file} exists. Choose another --out, or add --overwrite.")
        nearest = next(path for path in files[0].absolute().parents if path.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as trial:
            trial.write(b"0")
    except OSError as error:
        raise InputError(
            f"{files[0]} cannot be written: {error.strerror}. Choose another --out."
        ) from None


class Destination:
    """The place that --out names, as it was before the work."""

    def __init__(
        self, path: Path, overwrite: bool, inputs: Iterable[Path | None] = (), files: Files = _alone
    ):
        self._path, self._files, self._found = path, files, _identity(files(path)[0])
        check_files(files(path), overwrite, inputs)

    @contextmanager
    def saved(self, write: Write) -> Iterator[Path | None]:
        """Save a result, and yield where. If that is not here, say why after the ``with`` block."""
        place = None
        try:
            with undisturbed():
                place, fault = _save(self._path, write, self._files, self._found)
            yield place
        except KeyboardInterrupt:
            if place is not None:
                note(f"Interrupted, with the result saved as {place}.")
            raise
        if place != self._path:
            instead = f"Saved {place} instead." if place else "No other place worked either."
            raise InputError(f"{fault or f'Another run has written {self._path}.'} {instead}")

    def save(self, write: Write) -> None:
        with self.saved(write):
            pass


def save_beside(path: Path, write: Write, files: Files = _alone) -> Path:
    """Save under a name like `path` that no file has yet, and return that name."""
    place, fault = _save(path, write, files, _ANOTHERS)
    if place is None:
        raise InputError(fault)
    return place


def _save(path: Path, write: Write, files: Files, found: object) -> tuple[Path | None, str | None]:
    """Try the folder of `path`, the current one and the temporary one. Return the first fault too.

    Only the file that was `found` at `path` may be replaced.
    """
    fault, name = None, path.resolve().name
    for folder in (None, Path.cwd, tempfile.gettempdir):
        try:
            if folder is None and found is not None and _identity(files(path)[0]) == found:
                write(path)
                return path, None
            for place in _numbered(path if folder is None else Path(folder(), name)):
                allowed = place == path and found is not _ANOTHERS  # checked before the work
                if allowed or not any(map(os.path.lexists, files(place))):
                    with suppress(_Taken), claimed(files(place)[0]):
                        write(place)
                        return place, fault
        except (InputError, OSError) as error:
            cause = error.__cause__ or error
            reason = cause.strerror if isinstance(cause, OSError) else None
            fault = fault or (f"{path} could not be written: {reason}." if reason else str(error))
    return None, fault


class _Taken(InputError):
    """Another run has just made the file."""


@contextmanager
def claimed(file: Path) -> Iterator[None]:
    """Make an empty file, as only one of several runs can. Remove it again if it stays empty."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.touch(exist_ok=False)
    except FileExistsError:
        raise _Taken(f"Another run is writing {file}. Choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if not file.stat().st_size:
                file.unlink()


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    named = path if path.name.strip(".") else path.resolve()
    yield from (named.with_stem(f"{named.stem}-{count}") for count in itertools.count(2))


def _identity(file: Path) -> object:
    """Return what changes when a file is replaced, or None if there is none."""
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_mtime_ns
    return None


@dataclass(frozen=True)
class ModelFiles:
    """A model's file and, beside it, that of the samples which its training set aside."""

    holdout: Dataset | None = None

    def __post_init__(self) -> None:
        if self.holdout is not None:
            size, remedy = self.holdout.x.nbytes + self.holdout.y.nbytes, "Lower --holdout."
            require_memory(size, "The hold-out's file", remedy, limit=MAX_FILE_BYTES)

    def at(self, path: Path) -> list[Path]:
        return [path] if self.holdout is None else [path, path.with_suffix(".holdout.npz")]

    def write(self, model: Transformer, path: Path) -> None:
        model.save(path)
        if self.holdout is not None:
            write_dataset(self.at(path)[1], self.holdout)

    def describe(self, path: Path) -> str:
        return ", and the hold-out as ".join(map(str, self.at(path)))


@contextmanager
def saving_on_interrupt(
    path: Path, holdout: Dataset | None = None, *, every_radius: bool = False
) -> Iterator[None]:
    """On Ctrl-C, save the best model so far under a name like `path` that no file has yet."""
    try:
        yield
    except Interrupted as interrupt:
        solution, files = interrupt.solution, ModelFiles(holdout)
        file = save_beside(path, partial(files.write, solution.model), files.at)
        lines = [
            f"Interrupted at radius {solution.radius:g}, with the least value in its sets between "
            f"{solution.lower_bound:.4g} and {solution.value:.4g}. Saved the best model as "
            f"{files.describe(file)}."
        ]
        finished = {each.radius: each for each in finished_before(interrupt) if every_radius}
        for radius, each in finished.items():
            name = save_beside(file.with_stem(f"{file.stem}-radius-{radius:.15g}"), each.model.save)
            lines.append(f"Saved the model of radius {radius:g} ({status_word(each)}) as {name}.")
        note("\n".join(lines))  # only now, since the terminal may be gone
        raise Exit(INTERRUPTED) from None
