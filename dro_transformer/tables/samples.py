"""From a table to its samples: whole sequences, or the windows of one or more series."""

from dataclasses import dataclass, replace
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Array, Floats, InputError, Ints
from dro_transformer.data.dataset import Arrangement, Dataset, arranged
from dro_transformer.data.windows import window_steps
from dro_transformer.tables.columns import Columns, choose_columns
from dro_transformer.tables.layout import POSITION, SEQUENCE, WEIGHT
from dro_transformer.tables.numbers import read_numbers
from dro_transformer.tables.table import Table
from dro_transformer.tables.times import sorted_rows


@dataclass(frozen=True, eq=False)
class Inputs:
    """Sequences without targets, and how their file named them."""

    x: Floats
    labels: tuple[str, ...] | None = None
    positions: Array | None = None  # the text of each, of shape (samples, tokens)
    key_names: tuple[str, ...] = (SEQUENCE, POSITION)
    series: tuple[str, ...] | None = None  # if given, the first key


class Reading(NamedTuple):
    """The samples, their inputs as the source names them, and a line on how it was read."""

    data: Dataset
    inputs: Inputs
    line: str


def read_samples(table: Table, *, targeted: bool) -> Reading:
    """Unless `targeted`, the targets are the inputs, and sequences stay in the table's order."""
    layout, columns = table.layout, choose_columns(table, targeted)
    keys, labels, owners, time, inputs, targets = columns
    cut, codes = layout.window is not None, layout.codes
    if cut and table.blanks and not time.columns and not keys:
        if codes is not None:
            frame = table.frame.reindex(table.frame.index.union(table.blanks), fill_value="")
            return read_samples(replace(table, frame=frame, blanks=()), targeted=targeted)
        table.warn(f"row {table.blanks[0]} is blank. If a value is missing there, give missing=''.")
    weight = [table.column(WEIGHT)] if targeted and not cut and table.has(WEIGHT) else []
    values = read_numbers(table, inputs + targets + weight)
    x, y, masses = np.split(values, [len(inputs), len(inputs + targets)], axis=1)
    order = sorted_rows(table, owners, time)
    steps, horizon = _steps(table, columns, layout.horizon if targeted else 0)
    rows, later, noun = order[steps], order[steps + horizon], "windows" if cut else "sequences"
    absent = [np.isnan(side).sum(axis=1) > 0 for side in (np.hstack([x, masses]), y)]
    whole = (absent[0][rows] | absent[1][later]).sum(axis=1) == 0
    count = f"{(~whole).sum():,} of the {len(whole):,} {noun} touch a missing value"
    if not whole.any():
        raise InputError(f"{count}. Choose other columns=, or use shorter {noun}.")
    if not whole.all():
        table.warn(f"{count}, and are left out.")
    rows, later, heads = rows[whole], later[whole], rows[whole, 0]
    if (wrong := ((masses[rows] != masses[heads, None]) | (masses[rows] < 0)).any(axis=2)).any():
        raise table.fault(rows[wrong].min(), weight[0], "give a sequence one weight of at least 0.")
    starts = steps[whole, 0] - np.searchsorted(owners[order], owners[heads])
    names = series = [labels[owner] for owner in owners[heads]]
    if cut and time.columns:
        names = table.joined(keys + time.columns, " ", heads)
    elif cut:
        names = [f"{name} {start + 1}".strip() for name, start in zip(series, starts, strict=True)]
    data = Dataset(
        x[rows],
        y[later],
        masses[heads, 0] if weight else None,
        labels=names,
        input_names=table.titles(inputs),
        target_names=table.titles(targets),
        series=series if cut and keys else None,
        starts=starts if cut else None,
    )
    options: dict[str, Any] = vars(layout) | {"missing": codes}
    arranged(data, Arrangement(**{name: options[name] for name in vars(Arrangement())}))
    key, place = ",".join(table.titles(keys)), ",".join(table.titles(time.columns))
    positions = table.text(time.columns[0])[rows] if place and not cut else None
    key_names = (*[key] * bool(keys), "window_start", "step") if cut else (key, place or POSITION)
    line = f"Read {table.source} as {len(data):,} {noun}: {_describe(table, columns, targeted)}."
    return Reading(data, Inputs(data.x, data.labels, positions, key_names, data.series), line)


def _steps(table: Table, columns: Columns, horizon: int | None) -> tuple[Ints, int]:
    """Return each sample's places among the sorted rows, and how much later its targets lie."""
    window, stride, labels = table.layout.window, table.layout.stride, columns.labels
    lengths, width = np.bincount(columns.owners), len(columns.inputs + columns.targets)
    if window is not None:
        steps, horizon, _ = window_steps(lengths, window, horizon, stride, width)
        if short := [labels[index] for index in np.flatnonzero(lengths < window + horizon)]:
            table.warn(f"{len(short):,} of the series, such as {short[0]!r}, are too short to use.")
        return steps, horizon
    if len(odd := np.flatnonzero(lengths != (usual := mode(lengths.tolist())))):
        text = (
            f"sequence {labels[odd[0]]!r} has {lengths[odd[0]]} rows, but "
            f"{labels[np.argmax(lengths == usual)]!r} has {usual}. Give all sequences the same "
            "length, or cut them with window=, and check the spelling of their labels."
        )
        raise table.fault(np.argmax(columns.owners == odd[0]), columns.keys[0], text)
    return np.arange(lengths.sum()).reshape(len(labels), usual), 0


def _describe(table: Table, columns: Columns, targeted: bool) -> str:
    keys, labels, _, time, inputs, targets = columns
    parts = ["rows in their order", "one series", f"inputs {table.listing(inputs)}"]
    if time.columns:
        first, last = table.joined(time.columns, " ", np.lexsort(time.keys[::-1])[[0, -1]])
        parts[0] = f"time {table.listing(time.columns)} from {first} to {last}"
    if keys:
        count = f"{len(labels):,} series" if table.layout.window else "told apart"
        parts[1] = f"{count} by {table.listing(keys)}"
    return "; ".join(parts + [f"targets {table.listing(targets)}"] * targeted)
