"""Reading datasets, and inputs without targets, from tables and archives."""

import os
from dataclasses import asdict, dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

from dro_transformer._support import InputError, PathLike, readable_file
from dro_transformer.data.archive import is_archive, read_archive
from dro_transformer.data.dataset import Arrangement, Dataset
from dro_transformer.tables.layout import POSITION, SEQUENCE, Codes, Layout, Names, listed
from dro_transformer.tables.samples import Inputs, Reading, read_samples
from dro_transformer.tables.sources import MAX_TABLE_BYTES, read_table
from dro_transformer.tables.table import Table, plain

if TYPE_CHECKING:
    from pandas import DataFrame, Series


@dataclass(frozen=True)
class Trained:
    """What a model remembers of its training file. It fills in the options that are left out."""

    input_names: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    window: int | None = None
    arrangement: Arrangement = field(default_factory=Arrangement)


def read_dataset(
    path: "PathLike | IO[Any] | DataFrame | Series",
    *,
    columns: Names = None,
    targets: Names = None,
    sequence_column: str | None = None,
    position_column: str | None = None,
    decimal: str | None = None,
    window: int | None = None,
    horizon: int | None = None,
    stride: int | None = None,
    missing: Codes = None,
    date_order: str | None = None,
    sheet: str | None = None,
) -> Dataset:
    """Read a table, or an ``.npz`` file with ``x``, ``y`` and optionally ``weights``.

    A table has one row per token, with the columns ``sequence``, ``position``, ``x1``, ``x2``, ...,
    ``y1``, ``y2``, ... and optionally ``sample_weight``. Sequences are sorted by label, so the
    order of the rows does not matter. With `window`, it has a row per step of a series.

    The encoding, the separator, the decimal mark and the header's row are found from the file.
    Tables may have up to 256 MiB, and ``.npz`` files 1 GiB once unpacked.

    Parameters
    ----------
    path : path-like, open file, DataFrame or Series
        A table may be text, compressed text, a workbook or Parquet. An ``.npz`` needs its path.
    columns, targets : str or sequence of str, optional
        The columns of the inputs and of the targets. In a series the inputs default to every
        column of numbers but the time and identifiers, and the targets to the inputs.
    sequence_column : str, optional
        The column that names a row's sequence or, with `window`, its series. No window crosses
        from one series to the next.
    position_column : str, optional
        The column that orders the rows: numbers or dates. A series is ordered by its dates, or by
        columns with names like ``year`` or ``time``. With ``""`` the rows are taken as they come.
    decimal : {".", ","}, optional
        Needed only if every number can be read both ways, as ``1,234`` can.
    window, horizon, stride : int, optional
        As in `cut_windows`.
    missing : float, str or sequence of these, optional
        The codes that stand for a missing value; ``""`` if there are only empty cells. Samples that
        touch a code, an empty cell or a word like ``NaN`` are left out, and a warning counts them.
    date_order : {"dmy", "mdy", "ymd"}, optional
        Needed only if dates like ``01/02/03`` leave the order of the rows open.
    sheet : str, optional
        Needed only if several sheets of a workbook hold numbers.

    Returns
    -------
    Dataset
        With `x` of shape (samples, tokens, inputs) and `y` of shape (samples, tokens, targets).

    Examples
    --------
    >>> from io import StringIO
    >>> rows = "shop,day,sold\\nb,1,7\\nb,2,8\\na,2,4\\na,1,3"
    >>> data = read_dataset(StringIO(rows), window=1, sequence_column="shop")
    >>> data.series, data.x.ravel().tolist(), data.y.ravel().tolist()
    (('a', 'b'), [3.0, 7.0], [4.0, 8.0])
    """
    options = {name: value for name, value in locals().items() if name != "path"}
    return read_source(path, Layout(**options), Trained()).data


def read_source(source: Any, layout: Layout, trained: Trained, *, targeted: bool = True) -> Reading:
    """Do the work of `read_dataset`. Unless `targeted`, any targets are ignored."""
    if is_archive(source):
        if given := [name for name, value in vars(layout).items() if value is not None]:
            raise InputError(f"{given[0]}= is for tables, but {source} holds arrays. Leave it out.")
        data = read_archive(source, trained.input_names, trained.target_names, targeted=targeted)
        keys = ("series", "window_start", "step") if data.series else (SEQUENCE, POSITION)
        inputs = Inputs(data.x, data.labels, None, keys, data.series)
        return Reading(data, inputs, "")
    name = str(getattr(source, "name", "") if hasattr(source, "read") else "") or "The table"
    if isinstance(source, str | os.PathLike):
        name, source = str(source), readable_file(source, limit=MAX_TABLE_BYTES)
    usual = trained.arrangement
    options = (
        layout.columns, layout.targets, layout.sequence_column, layout.position_column,
        trained.input_names, trained.target_names, usual.sequence_column, usual.position_column,
        None if layout.window else (SEQUENCE, POSITION, "x1", "y1"),
    )  # fmt: skip
    names = {plain(n) for o in options for text in listed(o) for n in (text, *text.split(","))}
    try:
        table = read_table(source, name, layout, names - {""})
        return read_samples(replace(table, layout=_as_trained(table, trained)), targeted=targeted)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None


def _as_trained(table: Table, trained: Trained) -> Layout:
    """Complete the layout with what the model knows and the table has."""
    layout, usual = table.layout, asdict(trained.arrangement)
    for option in ("sequence_column", "position_column"):
        if (name := usual[option]) and not (table.has(name) or table.has(*name.split(","))):
            usual[option] = None
    # A model of windows also takes whole sequences, unless their column is that of its series.
    key = layout.sequence_column or usual["sequence_column"]
    if trained.window and (
        (key and trained.arrangement.sequence_column) or not table.has(key or SEQUENCE)
    ):
        usual["window"] = trained.window
    elif layout.window is None:
        usual.update(horizon=None, stride=None)
    sides = ("columns", trained.input_names, "x1"), ("targets", trained.target_names, "y1")
    for option, names, first in sides:
        if names and (table.has(*names) or not table.has(first)):
            usual[option] = names
    return replace(layout, **{name: usual[name] for name in usual if getattr(layout, name) is None})
