"""The checkpoint file: named sections of JSON and arrays, tied to one problem."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from dro_transformer._support import (
    Array,
    Floats,
    InputError,
    PathLike,
    open_archive,
    save_archive,
    to_json,
)
from dro_transformer.control import Problem, empirical_law
from dro_transformer.layers import Grid, from_levels, to_levels
from dro_transformer.measures import Law
from dro_transformer.model import describe_action_sets, describe_setting, setting_of

FORMAT_VERSION = 1

Section = tuple[dict[str, Any], dict[str, Array]]


class Checkpoint:
    """The saved state of one run. Opening it reads the file, or makes sure that it can be written.

    `objective` holds the numbers, strings and arrays that define the run beside its problem.
    """

    def __init__(self, path: PathLike, problem: Problem, *objective: Any):
        arrays: dict[str, Array] = {}
        sets = describe_action_sets(problem.actions, arrays, listed=True)
        setting = describe_setting(setting_of(problem))
        law = stored(empirical_law(problem), problem.grid)
        self._path = Path(path)
        self._owner = digest(setting, sets, *arrays.values(), *law, *objective)
        self._sections: dict[str, Section] = {}
        if not self._path.exists():
            self._write()
            return
        with open_archive(path, "checkpoint", FORMAT_VERSION) as (header, arrays):
            owner = header["problem"]
            for name, section in header["sections"].items():
                own = {key: arrays[f"{name}.{key}"] for key in section["arrays"]}
                self._sections[name] = section["record"], own
        if owner != self._owner:
            raise InputError(
                f"{path} is the checkpoint of another problem: its data, actions, settings or ball "
                "differ. Repeat the original command, or name a new checkpoint file."
            )

    def get(self, name: str) -> Section | None:
        return self._sections.get(name)

    def put(
        self, name: str, record: dict[str, Any], arrays: dict[str, Array] | None = None
    ) -> None:
        """Replace one section, and write the file atomically."""
        self._sections[name] = record, arrays or {}
        self._write()

    def _write(self) -> None:
        """Write all sections to the file, atomically."""
        sections, arrays = {}, {}
        for name, (record, own) in self._sections.items():
            sections[name] = {"record": record, "arrays": list(own)}
            arrays.update({f"{name}.{key}": array for key, array in own.items()})
        header = {"problem": self._owner, "sections": sections}
        save_archive(self._path, "checkpoint", FORMAT_VERSION, header, arrays)


def stored(law: Law, grid: Grid) -> tuple[Array, Array, Floats]:
    """Return a law as a checkpoint holds it: in levels where those lose nothing."""

    def side(values: Floats) -> Array:
        levels = to_levels(grid, values)
        return levels if np.array_equal(from_levels(grid, levels), values) else values

    return side(law.x), side(law.y), law.weights


def restored(x: Array, y: Array, weights: Floats, grid: Grid) -> Law:
    """Invert `stored`."""
    x, y = (from_levels(grid, side) if side.dtype == np.uint16 else side for side in (x, y))
    return Law(x, y, weights)


def digest(*parts: Any) -> str:
    """Return a hash of arrays and of values that JSON can hold."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.dtype.str}{part.shape}".encode() + part.tobytes())
        else:
            total.update(to_json(part, indent=None).encode())
    return total.hexdigest()
