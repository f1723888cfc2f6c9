"""`predict`: a saved model's outputs."""

import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from dro_transformer._support import InputError
from dro_transformer.cli import options as shared
from dro_transformer.cli.console import Json, Overwrite, note, print_json, printable
from dro_transformer.cli.options import TableOptions
from dro_transformer.cli.output import Destination
from dro_transformer.data import names_or_numbers
from dro_transformer.model import Transformer
from dro_transformer.report import text
from dro_transformer.studies import make_task, stamp
from dro_transformer.tables import (
    Inputs,
    csv_text,
    prediction_header,
    token_rows,
    write_predictions,
)
from dro_transformer.training import calibrate, predict_interval


def predict(
    file: shared.ModelFile,
    table: TableOptions,
    data: shared.DataFile = None,
    task: shared.TaskName = None,
    seed: shared.Seed = 0,
    base: Annotated[bool, Option("--base", help="Use the base model: round nothing.")] = False,
    coverage: Annotated[
        float | None, Option(help="Add intervals that hold this share of the targets, such as 0.9.")
    ] = None,
    calibration: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Unseen samples to size the intervals on.",
            show_default="the test data of training",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="CSV, .xlsx or .npz.", show_default="standard output"),
    ] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Predict, in the data's units, for a file of inputs or a task's test data."""
    shared.require_one_source(task, data)
    if coverage is None and calibration is not None:
        raise InputError("--calibration sizes intervals. Add --coverage 0.9, or leave it out.")
    if coverage is not None and base:
        raise InputError("The base model has no intervals. Leave out --base or --coverage.")
    model, sources = Transformer.load(file), (file, data, calibration)
    destination = None if out is None else Destination(out, overwrite, sources)
    if calibration is not None:
        model = calibrate(
            model,
            (TableOptions() if calibration.suffix == ".npz" else table).read(calibration, model),
        )
    if coverage is not None and model.calibration is None:
        raise InputError(
            f"{file} has no errors on unseen data to size intervals on. Train it with --holdout "
            "0.25, or give such samples as --calibration FILE."
        )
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
    record = stamp("predictions") | {"labels": inputs.labels, "columns": names, "y": outputs}
    ends = {}
    if coverage is not None:
        ends = dict(zip(("low", "high"), predict_interval(model, inputs.x, coverage), strict=True))
        record |= {"coverage": coverage, **ends}
        note(text.describe_intervals(model, coverage))
    own = names_or_numbers(names, "y", outputs.shape[2])
    columns = [*own, *(f"{name}_{end}" for end in ends for name in own)] if ends else names
    values = np.concatenate([outputs, *ends.values()], axis=2)
    if destination is not None:
        destination.save(lambda path: write_predictions(path, inputs, values, columns))
        note(f"Wrote the predictions for {text.counted(len(outputs), 'sequence')} to {out}.")
    if json:
        print_json(record | {"times": inputs.times})
    elif out is None:
        content = csv_text(prediction_header(inputs, values, columns), token_rows(inputs, values))
        sys.stdout.write(printable(content) if sys.stdout.isatty() else content)
