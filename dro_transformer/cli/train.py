"""`train`: one model, empirical or robust."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from dro_transformer._support import Budget, InputError, generator, probability
from dro_transformer.cli.console import (
    Json,
    Overwrite,
    Verbose,
    print_json,
    print_table,
    print_text,
    progress_bar,
    seconds_taken,
)
from dro_transformer.cli.options import (
    AssumeIndependent,
    BallOptions,
    ModelOptions,
    SearchOptions,
    TableOptions,
    parse_radii,
    radius_option,
)
from dro_transformer.cli.output import Destination, ModelFiles, saving_on_interrupt
from dro_transformer.cli.study import DataOptions, Study
from dro_transformer.control import Solution, keeping
from dro_transformer.data import Dataset
from dro_transformer.model import setting_of
from dro_transformer.report import certificate as report
from dro_transformer.report import text
from dro_transformer.robust import ball_record, worst_cases
from dro_transformer.robust.floor import TIME_SHARE, transformer_floor
from dro_transformer.studies import (
    Task,
    certificate_record,
    certify_on,
    floor_record,
    problem_record,
    rmse_record,
    score,
    solution_record,
    stamp,
    warn_of_clipping,
)
from dro_transformer.training import Trainer, calibrated, train_certified, with_radius_zero


def train(
    source: DataOptions,
    table: TableOptions,
    model: ModelOptions,
    adversary: BallOptions,
    search: SearchOptions,
    radius: Annotated[
        list[str] | None,
        radius_option(
            "In the box, or auto: the best of 0 and 0.01 0.03 0.1, or of those given.", "0"
        ),
    ] = None,
    delta: Annotated[float, Option(help="The probability that the certificate fails.")] = 0.05,
    out: Annotated[Path, Option(metavar="FILE", help="The model's file.")] = Path("model.npz"),
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    assume_independent: AssumeIndependent = False,
    json: Json = False,
) -> None:
    """Train one model, and save it."""
    radii, auto = parse_radii(radius)
    if len(radii) > 1 and not auto:
        raise InputError("train makes one model. Give one --radius, add --radius auto, or compare.")
    radii = radii or ([] if auto or adversary.shift else [0.0])
    study = Study(source, table, model, adversary, search, radii, auto)
    task, delta = study.task(source.seed), probability(delta, "delta")
    problem = task.problem
    description = text.describe_problem(study.name, problem, task.test_sets)
    if search.dry_run:
        search.print_estimate(problem, description, json)
        return
    files = ModelFiles(None if source.holdout is None else task.test)
    destination = Destination(out, overwrite, [*study.files, search.checkpoint], files.at)
    validation = study.read(source.validation, problem)
    if not study.under_shift:
        warn_of_clipping(setting_of(problem), task.test_sets)
    # With a checkpoint, the same command must be able to run again.
    unfinished = out.with_stem(f"{out.stem}-interrupted") if search.checkpoint else out
    budget = search.budget()
    with saving_on_interrupt(unfinished, files.holdout), progress_bar() as progress:
        solution = _trained(study, task, validation, budget.replace(progress=progress))
        with keeping([solution]):
            certificate = certify_on(
                solution, task.test, delta=delta, assume_independent=assume_independent
            )
            if task.test and study.under_shift and certificate.measured_on == "holdout":
                solution = replace(solution, model=calibrated(solution.model, task.test, None))
    ball, trained = replace(task.balls[0], radius=solution.radius), solution.model
    with destination.saved(partial(files.write, trained)) as place:
        scores = score(trained, {"train": problem.data, **task.test_sets})
        floor, attacks = transformer_floor(solution.problem, ball, budget), []
        if study.under_shift and ball.radius:
            attacks = worst_cases(trained, task.test or problem.data, [ball], budget)
        solution = replace(solution, seconds=seconds_taken())
        if json:
            record = stamp("training") | {"model": None, "holdout": None}
            names = map(str, files.at(place) if place else ())
            record.update(zip(("model", "holdout"), names, strict=False))
            record |= {"problem": problem_record(solution.problem)} | ball_record(ball)
            record |= solution_record(solution) | scores.to_dict() | floor_record(floor, solution)
            record |= rmse_record(attacks[0] if attacks else None, trained)
            print_json(record | certificate_record(certificate))
            return
        print_text(description, *([f"Validation chose the radius {ball.radius:g}."] * auto))
        if verbose or not study.under_shift:
            print_text(*text.describe_outcome(solution, ball))
            print_text(*text.describe_distance_to_floor(floor, solution), "")
            print_table(*text.scores_table(scores))
        if study.under_shift:
            print_text(text.describe_kind(trained), "")
            print_table(*text.rmse_table(trained, scores, attacks))
        if attacks:
            print_text(
                "", f"The worst case is of the {'test' if task.test else 'training'} samples."
            )
        lines = [*report.certificate_summary(certificate), *certificate.caveats]
        if certificate.vacuous and task.test is None:
            lines = ["To learn the error on new data, set some aside with --holdout 0.25."]
        print_text("", *(lines[:1] if study.under_shift and not verbose else lines))
    print_text(f"Saved {files.describe(out)}.")


def _trained(study: Study, task: Task, validation: Dataset | None, budget: Budget) -> Solution:
    """Train against the task's ball, or the best of its balls, and leave time for the bounds."""
    ball, rng = task.balls[0], generator(study.source.seed).spawn(1)[0]
    budget = budget.share(1 - TIME_SHARE if study.auto or ball.radius else 1)
    trainer = Trainer(study.effort, rng, budget)
    if study.auto:
        return trainer.train_at_best_radius(task.problem, with_radius_zero(task.balls), validation)
    if study.under_shift:
        options = {"effort": study.effort, "rng": rng, "budget": budget, "validation": validation}
        return train_certified(task.problem, ball, **options)  # type: ignore[arg-type]
    return trainer.train(task.problem, ball)
