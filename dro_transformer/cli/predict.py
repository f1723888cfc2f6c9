"""`predict`: a saved model's outputs."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from dro_transformer._support import InputError
from dro_transformer.cli import options as shared
from dro_transformer.cli.console import Json, Overwrite, note, print_json, printable
from dro_transformer.cli.options import TableOptions
from dro_transformer.cli.output import Destination
from dro_transformer.model import Transformer
from dro_transformer.report.text import counted
from dro_transformer.studies import make_task, stamp
from dro_transformer.tables import (
    Inputs,
    csv_text,
    prediction_header,
    token_rows,
    write_predictions,
)


def predict(
    file: shared.ModelFile,
    table: TableOptions,
    data: shared.DataFile = None,
    task: shared.TaskName = None,
    seed: shared.Seed = 0,
    base: Annotated[bool, Option("--base", help="Use the base model: round nothing.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="CSV, .xlsx or .npz.", show_default="standard output"),
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Predict, in the data's units, for a file of inputs or a task's test data."""
    shared.require_one_source(task, data)
    model = Transformer.load(file)
    destination = None if out is None else Destination(out, overwrite, [file, data])
    if data is not None:
        inputs = table.read_inputs(data, model)
    else:
        test = make_task(str(task), seed).test_sets["test"]
        inputs = Inputs(test.x, test.labels)
    try:
        outputs = model.predict(inputs.x, quantized=not base)
    except InputError as error:
        raise InputError(f"{data or task} does not fit {file}: {error}") from None
    names = model.target_names
    if destination is not None:
        destination.save(lambda path: write_predictions(path, inputs, outputs, names))
        note(f"Wrote the predictions for {counted(len(outputs), 'sequence')} to {out}.")
    if json:
        print_json(stamp("predictions") | {"labels": inputs.labels, "columns": names, "y": outputs})
    elif out is None:
        text = csv_text(prediction_header(inputs, outputs, names), token_rows(inputs, outputs))
        text = text.replace("\r\n", "\n")  # the stream adds its own line ends
        sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
