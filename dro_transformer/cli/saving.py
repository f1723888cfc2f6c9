"""Saving a model with its hold-out set, also when the training is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from typer import Exit

from dro_transformer._support import MAX_FILE_BYTES, require_memory
from dro_transformer.cli.console import INTERRUPTED, note
from dro_transformer.cli.output import save_beside
from dro_transformer.control import Interrupted, finished_before
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.report.text import status_word
from dro_transformer.tables import write_dataset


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
