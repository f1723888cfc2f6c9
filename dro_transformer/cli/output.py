"""Where results go: checked before the work, and put in place whole or not at all.

A result is one or more files of one folder. It is first written to a temporary folder, and then
takes the place of the earlier result. If that fails, the earlier result is put back, and the
message says where the new one lies.
"""

import itertools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from typer import Exit

from dro_transformer._support import (
    MAX_FILE_BYTES,
    InputError,
    atomic_write,
    replace_file,
    require_memory,
)
from dro_transformer.cli.console import INTERRUPTED, note, undisturbed
from dro_transformer.control import Interrupted, finished_before
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.report import text
from dro_transformer.tables import write_dataset

Files = Callable[[Path], list[Path]]  # those of a result that is put at a path, its main one first
Write = Callable[[Path], object]


def _alone(path: Path) -> list[Path]:
    """Return the files of a result that is a single file."""
    return [path]


def check_files(files: list[Path], overwrite: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse files of one folder that are inputs, exist unasked, or cannot be written."""
    try:
        for file, source in itertools.product(files, filter(None, inputs)):
            if _same_file(file, source):
                raise InputError(f"{file} is also an input of this command. Choose another --out.")
        for file in filter(Path.exists, files):
            if not file.is_file():
                kind = "a folder" if file.is_dir() else "no regular file"
                raise InputError(f"{file} is {kind}. Give --out the name of a file.")
            if not overwrite:
                raise InputError(f"{file} exists. Choose another --out, or add --overwrite.")
        nearest = next(path for path in files[0].absolute().parents if path.exists())
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, not a folder. Choose another --out.")
        with _hidden_folder(nearest) as trial:
            (trial / files[0].name).write_bytes(b"0")
    except OSError as error:
        raise InputError(
            f"{files[0]} cannot be written: {error.strerror}. Choose another --out."
        ) from None


class Destination:
    """The place that --out names, which must not be one of the command's `inputs`."""

    def __init__(
        self, path: Path, overwrite: bool, inputs: Iterable[Path | None] = (), files: Files = _alone
    ):
        check_files(files(path), overwrite, inputs)
        self._path, self._files, self._found = path, files, _version_of(files(path)[0])

    @contextmanager
    def saved(self, write: Write) -> Iterator[Path | None]:
        """Save a result and yield where it is. A failure is raised after the ``with`` block."""
        place, fault = None, None
        try:
            with undisturbed():
                try:
                    place = _save(self._path, write, self._files, self._free_place)
                except InputError as error:
                    fault = error
            yield place
        except KeyboardInterrupt:
            note(str(fault) if fault else f"Interrupted, with the result saved as {place}.")
            raise
        if place != self._path:
            raise fault or InputError(f"Another run has written {self._path}. Saved {place}.")

    def save(self, write: Write) -> None:
        """Save a result, or raise an `InputError` that says what became of it."""
        with self.saved(write):
            pass

    def _free_place(self) -> Path:
        """Return the path, or a numbered one if another run has written there meanwhile."""
        unchanged = _version_of(self._files(self._path)[0]) == self._found
        return self._path if unchanged else _unused(self._path, self._files)


@dataclass(frozen=True)
class ModelFiles:
    """A model's file and, beside it, that of the samples which its training set aside."""

    holdout: Dataset | None = None

    def __post_init__(self) -> None:
        if self.holdout is not None:
            size, remedy = self.holdout.x.nbytes + self.holdout.y.nbytes, "Lower --holdout."
            require_memory(size, "The hold-out's file", remedy, limit=MAX_FILE_BYTES)

    def at(self, path: Path) -> list[Path]:
        """Return the files for a model at `path`, the model's own first."""
        return [path] if self.holdout is None else [path, path.with_suffix(".holdout.npz")]

    def write(self, model: Transformer, path: Path) -> None:
        """Write the model, and the hold-out set if there is one."""
        model.save(path)
        if self.holdout is not None:
            write_dataset(self.at(path)[1], self.holdout)

    def describe(self, path: Path) -> str:
        """Name the files for a message."""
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
        file = _save_beside(path, partial(files.write, solution.model), files.at)
        lines = [
            f"Interrupted at radius {solution.radius:g}, with the least value in its sets between "
            f"{solution.lower_bound:.4g} and {solution.value:.4g}. Saved the best model as "
            f"{files.describe(file)}."
        ]
        finished = {each.radius: each for each in finished_before(interrupt) if every_radius}
        for radius, each in finished.items():
            name = file.with_stem(f"{file.stem}-radius-{radius:.15g}")
            name = _save_beside(name, each.model.save)
            lines.append(
                f"Saved the model of radius {radius:g} ({text.status_word(each)}) as {name}."
            )
        note(*lines)  # only now, since the terminal may be gone
        raise Exit(INTERRUPTED) from None


@contextmanager
def claimed(file: Path) -> Iterator[None]:
    """Make an empty file, as only one of several runs can. Remove it again if it stays empty."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        file.touch(exist_ok=False)
    except FileExistsError:
        raise InputError(f"Another run is writing {file}. Choose another --out.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if not file.stat().st_size:
                file.unlink()


def _save_beside(path: Path, write: Write, files: Files = _alone) -> Path:
    """Save under a name like `path` that no file has yet, and return that name."""
    return _save(path, write, files, partial(_unused, path, files))


def _save(path: Path, write: Write, files: Files, choose_place: Callable[[], Path]) -> Path:
    """Write a result to a temporary folder, move it to its place, and return that place."""
    with ExitStack() as cleanup:
        kept = ""
        try:
            staging = Path(tempfile.mkdtemp(prefix="dro-transformer-"))
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            staged = staging / (path.name if path.name.strip(".") else "result")
            write(staged)
            kept, place = f" The new result is in {staging}.", choose_place()
            if staged.is_dir():
                moves = {file: place / file.name for file in staged.iterdir()}
            else:
                moves = dict(zip(files(staged), files(place), strict=True))
            _replace_together(moves, files(place))
        except (InputError, OSError) as error:
            if kept:
                cleanup.pop_all()
            cause = error.__cause__ or error
            if not isinstance(cause, OSError):
                raise InputError(f"{error}{kept}") from None
            where = "" if kept else f" (in the temporary folder, {tempfile.gettempdir()})"
            raise InputError(
                f"{path} could not be written: {cause.strerror}{where}. What it held is intact."
                + kept
            ) from None
    return place


def _replace_together(moves: dict[Path, Path], earlier: list[Path]) -> None:
    """Copy files to their targets in one folder: all of them or, after any failure, none.

    Of the `earlier` files, those that the first of them lists as its own are removed.
    """
    main, listed = earlier[0], _listed_files(earlier[0])
    # The main file is the first to go and the last to come, so even a crash leaves no mixed result.
    stale = [file for file in earlier if file.name in listed]
    old = list(filter(os.path.lexists, dict.fromkeys([main, *moves.values(), *stale])))
    main.parent.mkdir(parents=True, exist_ok=True)
    with _hidden_folder(main.parent) as new:
        for source, target in moves.items():
            with source.open("rb") as stream, atomic_write(new / target.name) as copy:
                shutil.copyfileobj(stream, copy)
        # Outside the hidden folder, an old file survives even if it cannot be put back.
        aside = {file: file.with_name(f"{new.name}-{file.name[-50:]}") for file in old}
        arrivals = {new / file.name: file for file in sorted(moves.values(), key=main.__eq__)}
        with ExitStack() as undo:
            for source, target in (aside | arrivals).items():
                replace_file(source, target)
                undo.callback(os.rename, target, source)
            undo.pop_all()
    for file in aside.values():
        with suppress(OSError):
            file.unlink()


@contextmanager
def _hidden_folder(parent: Path) -> Iterator[Path]:
    """Make a folder for the ``with`` block. `tempfile` would retry for hours on Windows."""
    folder = parent / f".dro-transformer-{uuid.uuid4().hex[:8]}"
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _listed_files(main: Path) -> set[str]:
    """Return the names under the key ``files`` of a JSON result, if `main` is one."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return set(json.loads(main.read_bytes())["files"])
    return set()


def _unused(path: Path, files: Files) -> Path:
    """Return the first of `path`, ``path-2``, ``path-3``, ... at which no file exists."""
    named = path if path.name.strip(".") else path.resolve()
    numbered = (named.with_stem(f"{named.stem}-{count}") for count in itertools.count(2))
    places = itertools.chain([path], numbered)
    return next(place for place in places if not any(map(os.path.lexists, files(place))))


def _same_file(first: Path, second: Path) -> bool:
    """Compare paths, and inodes where the file system has them: some give 0 for every file."""
    if first.resolve() == second.resolve():
        return True
    if not (first.exists() and second.exists()):
        return False
    if not first.stat().st_ino:
        return str(first.resolve()).casefold() == str(second.resolve()).casefold()
    return first.samefile(second)


def _version_of(file: Path) -> object:
    """Return what changes when a file is replaced, or None if there is none."""
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
