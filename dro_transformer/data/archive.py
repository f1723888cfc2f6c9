"""Datasets as ``.npz`` files."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dro_transformer._support import InputError, PathLike, atomic_write, read_arrays, warn
from dro_transformer.data.dataset import Arrangement, Dataset, arranged, arrangement_of
from dro_transformer.data.timeline import overlap_evidently

_TEXTS = ("labels", "input_names", "target_names", "series")


def is_archive(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and str(path).lower().endswith(".npz")


def read_archive(
    path: PathLike, inputs: Sequence[str], targets: Sequence[str], *, targeted: bool
) -> Dataset:
    """Read a dataset, with its named coordinates in the order of `inputs` and `targets`.

    Unless `targeted`, the file needs only ``x``, which then stands for the targets too.
    """
    arrays: dict[str, Any] = read_arrays(path)
    if not targeted and "x" in arrays:
        arrays |= {"y": arrays["x"], "weights": None, "windows": False}
        arrays.pop("target_names", None)
    if missing := [name for name in "xy" if name not in arrays]:
        raise InputError(
            f"{path} has no array {missing[0]!r}, only {sorted(arrays)[:12]}. Write it with "
            "numpy.savez(path, x=x, y=y)."
        )
    fields: dict[str, Any] = {name: arrays.get(name) for name in ("x", "y", "weights", "starts")}
    fields |= {name: arrays[name].ravel().tolist() for name in _TEXTS if name in arrays}
    try:
        data = Dataset(**fields)
        arrangement = Arrangement(**json.loads(str(arrays.get("arrangement", "{}"))))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    for side, key, wanted in (("x", "input_names", inputs), ("y", "target_names", targets)):
        if (names := fields.get(key)) and wanted and names != list(wanted):
            if sorted(names) == sorted(set(wanted)):
                fields |= {side: arrays[side][..., list(map(names.index, wanted))], key: wanted}
            else:
                warn(f"{path} has the coordinates {names}, but the model's are {list(wanted)}.")
    if "windows" not in arrays and not data.windows and overlap_evidently(data):
        arrays["windows"] = True
        warn(
            f"The samples in {path} overlap, so they count as windows of a series, split by "
            "time. Save the array windows, True or False, beside x and y to say which they are."
        )
    return arranged(Dataset(**fields, windows=bool(np.any(arrays.get("windows", 0)))), arrangement)


def write_archive(path: PathLike, data: Dataset) -> None:
    names = "x", "y", "weights", "windows", "starts", *_TEXTS
    arrays = {name: getattr(data, name) for name in names}
    if data.one_target:
        arrays["y"] = data.y[:, -1:]
    write_arrays(path, **arrays, arrangement=json.dumps(asdict(arrangement_of(data))))


def write_arrays(path: PathLike, **arrays: Any) -> None:
    with atomic_write(path) as stream:
        np.savez(stream, **{name: array for name, array in arrays.items() if array is not None})
