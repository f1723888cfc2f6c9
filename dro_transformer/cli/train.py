"""`train`: one model, empirical or robust."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from dro_transformer._support import InputError, generator, probability
from dro_transformer.certificates import Certificate
from dro_transformer.cli.console import (
    Json,
    Overwrite,
    print_json,
    print_table,
    print_text,
    progress_bar,
    seconds_taken,
)
from dro_transformer.cli.options import (
    BallOptions,
    ModelOptions,
    SearchOptions,
    TableOptions,
    parse_radii,
    radius_option,
)
from dro_transformer.cli.output import Destination, ModelFiles, saving_on_interrupt
from dro_transformer.cli.study import DataOptions, Study
from dro_transformer.model import setting_of
from dro_transformer.report.certificate import certificate_summary
from dro_transformer.report.text import describe_distance_to_floor, describe_outcome, scores_table
from dro_transformer.report.text import describe_problem as problem_in_words
from dro_transformer.robust import ball_record
from dro_transformer.robust.floor import TIME_SHARE, transformer_floor
from dro_transformer.studies import (
    certify_all,
    describe_certificate,
    describe_floor,
    describe_problem,
    describe_solution,
    score_model,
    stamp,
    warn_of_clipping,
)
from dro_transformer.training import Trainer, with_radius_zero


def train(
    source: DataOptions,
    table: TableOptions,
    model: ModelOptions,
    adversary: BallOptions,
    search: SearchOptions,
    radius: Annotated[
        list[str] | None,
        radius_option(
            "A number, or auto: the best of 0 and 0.01 0.03 0.1, or of those given.", "0"
        ),
    ] = None,
    delta: Annotated[float, Option(help="The probability that the certificate fails.")] = 0.05,
    out: Annotated[Path, Option(metavar="FILE", help="The model's file.")] = Path("model.npz"),
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train one model, the best in its sets of actions, and save it."""
    radii, auto = parse_radii(radius)
    if len(radii) > 1 and not auto:
        raise InputError("train makes one model. Give one --radius, add --radius auto, or compare.")
    study = Study(source, table, model, adversary, radii or ([] if auto else [0.0]), auto)
    effort = search.effort_for(study.has_actions)
    study = replace(study, refined=effort > 0)
    task, delta = study.task(source.seed), probability(delta, "delta")
    problem, ball = task.problem, task.balls[0]
    description = problem_in_words(study.name, problem, task.test_sets)
    if search.dry_run:
        search.print_estimate(problem, description, json)
        return
    files = ModelFiles(None if source.holdout is None else task.test)
    destination = Destination(out, overwrite, [*study.files, search.checkpoint], files.at)
    validation = study.read(source.validation, problem)
    warn_of_clipping(setting_of(problem), task.test_sets)
    # With a checkpoint, the same command must be able to run again.
    unfinished = out.with_stem(f"{out.stem}-interrupted") if search.checkpoint else out
    with saving_on_interrupt(unfinished, files.holdout), progress_bar() as progress:
        options = search.options(progress)
        own = options.stage(1 - TIME_SHARE if auto or ball.radius else 1)  # the floor has the rest
        trainer = Trainer(effort, generator(source.seed).spawn(1)[0], own)
        if auto:
            balls = with_radius_zero(task.balls)
            solution = trainer.train_at_best_radius(problem, balls, validation)
        else:
            solution = trainer.train(problem, ball)
    ball = replace(ball, radius=solution.radius)
    with destination.saved(partial(files.write, solution.model)) as place:
        scores = score_model(solution.model, {"train": problem.data, **task.test_sets})
        (certificate,) = certify_all([solution], task.test, delta)
        floor = transformer_floor(problem, ball, options)
        solution = replace(solution, seconds=seconds_taken())
        if json:
            record = stamp("training") | {"model": None, "holdout": None}
            names = map(str, files.at(place) if place else ())
            record.update(zip(("model", "holdout"), names, strict=False))
            record |= {"problem": describe_problem(solution.problem)} | ball_record(ball)
            record |= describe_solution(solution) | scores.to_dict()
            record |= describe_certificate(certificate)
            print_json(record | describe_floor(floor, solution))
            return
        chosen = [f"Validation chose the radius {ball.radius:g}."] if auto else []
        print_text(description, *chosen, *describe_outcome(solution, ball))
        print_text(*describe_distance_to_floor(floor, solution), "")
        print_table(*scores_table(scores))
        print_text("", *_guarantee(certificate, task.test is not None))
    print_text(f"Saved {files.describe(out)}.")


def _guarantee(certificate: Certificate, tested: bool) -> list[str]:
    if certificate.vacuous and not tested:
        return ["To get a test error and a certificate, set data aside with --holdout 0.25."]
    return [*certificate_summary(certificate), *certificate.caveats]
