"""`evaluate`: a saved model's risk, and its worst case."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dro_transformer._support import InputError, Options, to_json, warn, write_text
from dro_transformer.certificates import is_training_set
from dro_transformer.cli import options as shared
from dro_transformer.cli.console import (
    INTERRUPTED,
    Json,
    Overwrite,
    for_the_whole_command,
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
    parse_radii,
    radius_option,
)
from dro_transformer.cli.output import Destination
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer, setting_of
from dro_transformer.report.figures import plot_worst_case, save_figure
from dro_transformer.report.text import (
    describe_adversary,
    describe_data,
    scores_table,
    worst_case_table,
)
from dro_transformer.robust import (
    AttackInterrupted,
    WassersteinBall,
    WorstCase,
    ball_record,
    worst_case_path,
)
from dro_transformer.studies import (
    Task,
    describe_worst_case,
    make_task,
    score_model,
    stamp,
    warn_of_clipping,
)
from dro_transformer.tables import names_or_numbers, write_csv, write_dataset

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
    json: Json = False,
) -> None:
    """Report a saved model's risk and, with --radius, its worst case around the data.

    With --task, that is around the task's training data. The label weight and the order are by
    default those of training.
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
    ball = adversary.ball(usual, None if scenarios is None else table.read(scenarios, model))
    balls = [replace(ball, radius=each) for each in dict.fromkeys(radii)]
    inputs = file, data, scenarios
    destination = None if out is None else Destination(out, overwrite, inputs, _result_files)
    options = for_the_whole_command(Options(time_limit=time_limit))
    # An attack warns about its own centre.
    warn_of_clipping(setting_of(model), dict(list(datasets.items())[bool(balls) :]))
    scores = score_model(model, datasets)
    attacks, interrupted = [], False
    if balls:
        with progress_bar() as progress:
            try:
                attacks = worst_case_path(
                    model,
                    centre,
                    balls,
                    options.stage().time_limit,
                    quantized=not base,
                    threads=threads,
                    progress=progress,
                )
            except AttackInterrupted as interrupt:
                attacks, interrupted = interrupt.worst_cases, True
    rows = list(zip(balls, attacks, strict=True))
    first = next(iter(datasets))
    record = stamp("evaluation") | {"risk": scores.risk[first], "rmse": scores.rmse[first]}
    record |= scores.to_dict() if data is None else {}
    record["worst_cases"] = [ball_record(ball) | describe_worst_case(worst) for ball, worst in rows]
    record |= {"worst_cases_of": "base model"} if base else {}
    if json:
        print_json(record)
    else:
        print_text(f"{file} on {data or task}: {describe_data(centre)}.", "")
        print_table(*scores_table(scores))
        if rows:
            print()
            print_table(*worst_case_table(first, rows))
            print_text("", describe_adversary(model, ball))

    def write(folder: Path) -> None:
        for ball, worst in rows:
            _write_law(folder / _stem(ball), model, centre, worst)
        listed = {"files": sorted({_RESULTS, *(path.name for path in folder.glob("*"))})}
        write_text(folder / _RESULTS, to_json(record | listed) + "\n")

    if destination is not None:
        destination.save(write)
        note(f"Wrote {_RESULTS} to {out}, with each worst-case law and a figure of its moves.")
    elif rows and not json:
        note("Add --out DIR to write each law, and a figure of which samples moved where.")
    if interrupted:
        raise Exit(INTERRUPTED)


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
    return [folder / _RESULTS, *sorted(folder.glob("worst-case-*"))]


def _stem(ball: WassersteinBall) -> str:
    return f"worst-case-{ball.radius:.15g}"


def _write_law(stem: Path, model: Transformer, data: Dataset, worst: WorstCase) -> None:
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
    save_figure(plot_worst_case(model, data, worst), stem)
