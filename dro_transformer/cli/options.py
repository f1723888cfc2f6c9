"""The options that say which data a command reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument

from dro_transformer._support import InputError
from dro_transformer.cli.flags import panel
from dro_transformer.data import Dataset, arrangement_of
from dro_transformer.data.tables import Layout, Trained, read_samples
from dro_transformer.model import Transformer, setting_of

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
        str | None, _table("Tells sequences apart.", metavar="NAME", show_default="sequence")
    ] = None
    position_column: Annotated[
        str | None,
        _table("Orders the rows; '' for none.", metavar="NAME", show_default="position, or a date"),
    ] = None
    decimal: Annotated[
        str | None, _table("The decimal mark, if the file leaves it open.", metavar=".|,")
    ] = None
    window: Annotated[int | None, _table("Cut one series into windows of so many steps.")] = None
    horizon: Annotated[
        int | None, _table("Steps from a window to its target.", show_default="--window")
    ] = None
    stride: Annotated[
        int | None, _table("Steps from a window to the next.", show_default="--window")
    ] = None

    @property
    def layout(self) -> Layout:
        return Layout(**vars(self))

    def read(self, path: Path, model: Transformer | None = None) -> Dataset:
        """Read a dataset. With a model, the options of its training file are the defaults."""
        data = read_samples(path, self.layout, None if model is None else trained_on(model))
        if model is not None:
            require_shape(data, path, model)
        return data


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
