"""`evaluate`: a saved model's risk, and its worst case."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dro_transformer._support import InputError, to_json, warn, write_text
from dro_transformer.certificates import is_training_set
from dro_transformer.cli import options as shared
from dro_transformer.cli.console import (
    INTERRUPTED,
    Json,
    Overwrite,
    Verbose,
    note,
    print_json,
    print_table,
    print_text,
    progress_bar,
)
from dro_transformer.cli.options import (
    BallOptions,
    TableOptions,
    Threads,
    TimeLimit,
    command_budget,
    parse_radii,
    radius_option,
)
from dro_transformer.cli.output import Destination
from dro_transformer.data import Dataset, names_or_numbers
from dro_transformer.model import Transformer, setting_of
from dro_transformer.report import figures, text
from dro_transformer.robust import (
    AttackInterrupted,
    WassersteinBall,
    WorstCase,
    ball_record,
    worst_cases,
)
from dro_transformer.studies import (
    Scores,
    Task,
    make_task,
    rmse_record,
    score,
    stamp,
    warn_of_clipping,
    worst_case_record,
)
from dro_transformer.tables import write_csv, write_dataset

_RESULTS = "evaluation.json"


def evaluate(
    file: shared.ModelFile,
    table: TableOptions,
    adversary: BallOptions,
    data: shared.DataFile = None,
    task: shared.TaskName = None,
    seed: shared.Seed = 0,
    radius: Annotated[
        list[str] | None, radius_option("Find the worst case within it. Repeatable.", "none")
    ] = None,
    base: Annotated[
        bool, Option("--base", help="Attack the base model. It needs --support continuous.")
    ] = False,
    time_limit: TimeLimit = None,
    threads: Threads = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the worst-case laws and their figures.")
    ] = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    json: Json = False,
) -> None:
    """Report a saved model's error and, with --shift or --radius, its worst case around the data.

    With --task, that is around the task's training data. The kind of ball is by default that of
    training.
    """
    shared.require_one_source(task, data)
    radii, auto = parse_radii(radius)
    if auto:
        raise InputError("--radius auto is for training. Give a number such as 0.03.")
    model = Transformer.load(file)
    usual = WassersteinBall(0.0)
    if (training := model.provenance.training) is not None:
        usual = replace(usual, label_weight=training.label_weight, order=training.order)
    if data is not None:
        datasets = {"data": table.read(data, model)}
    else:
        drawn = _task_of(model, str(task), seed)
        datasets = {"train": drawn.problem.data, **drawn.test_sets}
        if training is None or not training.radius:
            usual = drawn.balls[0]
    centre = next(iter(datasets.values()))
    scenarios = adversary.scenario_file
    if under_shift := adversary.shift is not None or model.linear is not None:
        usual = WassersteinBall.from_shift(1.0)
    listed = None if scenarios is None else table.read(scenarios, model)
    balls = adversary.balls(usual, radii, model, listed)
    under_shift &= not adversary.of_search
    inputs = file, data, scenarios
    destination = None if out is None else Destination(out, overwrite, inputs, _result_files)
    # An attack warns about its own centre.
    warn_of_clipping(setting_of(model), dict(list(datasets.items())[bool(balls) :]))
    scores, first = score(model, datasets), next(iter(datasets))
    attacks, interrupted = [], False
    with progress_bar() as progress:
        budget = command_budget(time_limit, threads, progress)
        try:
            if balls:
                attacks = worst_cases(model, centre, balls, budget, quantized=not base)
        except AttackInterrupted as interrupt:
            attacks, interrupted = interrupt.worst_cases, True
    record = stamp("evaluation") | {"risk": scores.risk[first], "rmse": scores.rmse[first]}
    record |= scores.to_dict() if data is None else {}
    record["worst_cases"] = [
        ball_record(worst.ball) | worst_case_record(worst) | rmse_record(worst, model)
        for worst in attacks
    ]
    record |= {"worst_cases_of": "base model"} if base else {}

    def write(folder: Path) -> None:
        for worst in attacks:
            _write_law(folder / f"worst-case-{worst.ball.radius:.15g}", model, centre, worst)
        files = {"files": sorted({_RESULTS, *(path.name for path in folder.glob("*"))})}
        write_text(folder / _RESULTS, to_json(record | files) + "\n")

    with nullcontext() if destination is None else destination.saved(write):
        if json:
            print_json(record)
        else:
            print_text(f"{file} on {data or task}: {text.describe_data(centre)}.")
            _show(model, scores, attacks, in_units=under_shift, in_box=verbose or not under_shift)
    if destination is not None:
        note(f"Wrote {_RESULTS} to {out}, with each worst-case law and a figure of its moves.")
    elif attacks and not json:
        note("Add --out DIR to write each law, and a figure of which samples moved where.")
    if interrupted:
        raise Exit(INTERRUPTED)


def _show(
    model: Transformer, scores: Scores, attacks: list[WorstCase], *, in_units: bool, in_box: bool
) -> None:
    """Print the errors and the worst cases: in the targets' units, as risks in the box, or both."""
    centre = next(iter(scores.risk))
    tables = [text.scores_table(scores), text.worst_case_table(centre, attacks)] if in_box else []
    if in_units:
        tables.append(text.rmse_table(model, scores, attacks))
    for columns, rows in tables:
        if rows:
            print()
            print_table(columns, rows)
    if attacks:
        whose = "model" if attacks[-1].quantized else "base model"
        around = f"The worst case is the {whose}'s, around '{centre}'."
        print_text("", f"{text.describe_ball(attacks[-1].ball, model)} {around}")


def _task_of(model: Transformer, name: str, seed: int) -> Task:
    """Draw the task as it was drawn for the model's training, if it was."""
    task = make_task(name, seed)
    if is_training_set(model, task.problem.data):
        return task
    with suppress(InputError):  # a series may have too few windows
        resized = make_task(name, seed, samples=model.provenance.samples)
        if is_training_set(model, resized.problem.data):
            return resized
    shared.require_shape(task.problem.data, f"The task {name}", model)
    warn(f"'train' is {name} with --seed {seed}, which is not what the model was trained on.")
    return task


def _result_files(folder: Path) -> list[Path]:
    """Return an evaluation's main file, and the files that exist under the names of its laws."""
    return [folder / _RESULTS, *sorted(folder.glob("worst-case-*"))]


def _write_law(stem: Path, model: Transformer, data: Dataset, worst: WorstCase) -> None:
    """Write a worst-case law as data, with a table and a figure of its moves."""
    if not isinstance(law := worst.law, Dataset):
        note("A law of measures fits no data file. In Python, dt.worst_case returns it.")
        return
    labels = names_or_numbers(data.labels, "", len(data))
    origins = [labels[origin] for origin in worst.origins]
    moves = zip(
        range(1, len(law) + 1), origins, law.weights.tolist(), worst.distances.tolist(), strict=True
    )
    for suffix in (".npz", ".csv"):
        write_dataset(f"{stem}{suffix}", law)
    write_csv(f"{stem}-moves.csv", ["sequence", "origin", "weight", "distance"], moves)
    figures.save_figure(figures.plot_worst_case(model, data, worst), stem)
