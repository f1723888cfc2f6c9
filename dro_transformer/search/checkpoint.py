"""The checkpoint file: named sections of JSON and arrays, tied to one problem."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from dro_transformer._support import (
    Array,
    InputError,
    PathLike,
    open_archive,
    save_archive,
    to_json,
)
from dro_transformer.control import Problem
from dro_transformer.model import describe_action_sets, describe_setting

FORMAT_VERSION = 1

Section = tuple[dict[str, Any], dict[str, Array]]


class Checkpoint:
    """The saved state of one run. Opening it reads the file, or makes sure that it can be written.

    `objective` holds the numbers, strings and arrays that define the run beside its problem.
    """

    def __init__(self, path: PathLike, problem: Problem, *objective: Any):
        arrays: dict[str, Array] = {}
        sets = describe_action_sets(problem.actions, arrays)
        setting, law = describe_setting(problem._setting), problem._law
        self._path = Path(path)
        self._owner = digest(setting, sets, *arrays.values(), law.x, law.y, law.weights, *objective)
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
        sections, arrays = {}, {}
        for name, (record, own) in self._sections.items():
            sections[name] = {"record": record, "arrays": list(own)}
            arrays.update({f"{name}.{key}": array for key, array in own.items()})
        header = {"problem": self._owner, "sections": sections}
        save_archive(self._path, "checkpoint", FORMAT_VERSION, header, arrays)


def digest(*parts: Any) -> str:
    """Return a hash of arrays and of values that JSON can hold."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            total.update(f"{part.dtype.str}{part.shape}".encode() + part.tobytes())
        else:
            total.update(to_json(part, indent=None).encode())
    return total.hexdigest()
