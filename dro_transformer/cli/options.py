"""The options that say which data a command reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument

from dro_transformer._support import InputError
from dro_transformer.cli.console import note
from dro_transformer.cli.flags import panel
from dro_transformer.data import Dataset, arrangement_of
from dro_transformer.model import Transformer, setting_of
from dro_transformer.tables import Inputs, Layout, Reading, Trained, read_source

TASK_HELP = "fragile-feature, attention, denoise, sunspots or teacher."


data_option, _table = panel("Data"), panel("Tables")

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file from train or compare.")]
TaskName = Annotated[str | None, data_option(TASK_HELP, metavar="NAME")]
DataFile = Annotated[Path | None, data_option("An .npz file or a table.", metavar="FILE")]
Seed = Annotated[int, data_option("Fixes everything random.")]


@dataclass(frozen=True)
class TableOptions:
    """How a table is read."""

    columns: Annotated[
        list[str] | None, _table("The input columns: a,b.", metavar="NAMES", show_default="x1,x2,…")
    ] = None
    targets: Annotated[
        list[str] | None,
        _table(
            "The target columns. In a series, the inputs.", metavar="NAMES", show_default="y1,…"
        ),
    ] = None
    sequence_column: Annotated[
        str | None,
        _table("Tells sequences, or series, apart.", metavar="NAME", show_default="sequence"),
    ] = None
    position_column: Annotated[
        str | None,
        _table("Orders the rows; '' for none.", metavar="NAME", show_default="position, or a date"),
    ] = None
    decimal: Annotated[
        str | None, _table("The decimal mark, if the file leaves it open.", metavar=".|,")
    ] = None
    window: Annotated[int | None, _table("Cut each series into windows of so many steps.")] = None
    horizon: Annotated[
        int | None, _table("Steps from a window to its target.", show_default="--window")
    ] = None
    stride: Annotated[
        int | None, _table("Steps from a window to the next.", show_default="--window")
    ] = None
    missing: Annotated[
        list[str] | None,
        _table("Leave out samples with this code or an empty cell: -999, or ''.", metavar="CODES"),
    ] = None
    date_order: Annotated[
        str | None, _table("How dates run, if the file leaves it open.", metavar="dmy|mdy|ymd")
    ] = None
    sheet: Annotated[str | None, _table("A workbook's sheet.", metavar="NAME")] = None

    def read(self, path: Path, model: Transformer | None = None) -> Dataset:
        """Read a dataset. With a model, the options of its training file are the defaults."""
        data = self._read(path, model, targeted=True).data
        if model is not None:
            require_shape(data, path, model)
        return data

    def read_inputs(self, path: Path, model: Transformer) -> Inputs:
        """Read sequences in the file's order, ignoring any targets."""
        return self._read(path, model, targeted=False).inputs

    def _read(self, path: Path, model: Transformer | None, *, targeted: bool) -> Reading:
        trained = Trained() if model is None else trained_on(model)
        reading = read_source(path, Layout(**vars(self)), trained, targeted=targeted)
        if reading.line:
            note(reading.line)
        return reading


def trained_on(model: Transformer) -> Trained:
    window = setting_of(model).tokens if model.provenance.windows else None
    names = model.input_names or (), model.target_names or ()
    return Trained(*names, window, arrangement_of(model.provenance))


def require_shape(data: Dataset, source: object, model: Transformer) -> None:
    """Refuse data that the model does not take, naming where it came from."""
    setting = setting_of(model)
    wanted = setting.tokens, setting.input_dim, setting.target_dim
    if (found := (*data.x.shape[1:], data.y.shape[2])) != wanted:
        shape = "{} tokens with {} input and {} target coordinates".format
        raise InputError(
            f"{source} has {shape(*found)}, but the model takes {shape(*wanted)}. Give data shaped "
            "like the training data."
        )


def require_one_source(task: str | None, data: Path | None) -> None:
    if (task is None) == (data is None):
        raise InputError(f"Give either --data FILE or --task NAME. The tasks are {TASK_HELP}")
