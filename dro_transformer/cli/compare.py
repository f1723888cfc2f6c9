"""`compare`: empirical and robust Transformers beside the baselines."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from dro_transformer._support import whole_number
from dro_transformer.cli.console import (
    Json,
    Overwrite,
    Verbose,
    note,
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
from dro_transformer.cli.output import Destination, saving_on_interrupt
from dro_transformer.cli.study import HOLDOUT, DataOptions, Study
from dro_transformer.report import page, tables, text
from dro_transformer.studies import (
    TASKS,
    Comparison,
    Design,
    Repeats,
    Task,
    compare_with,
    repeats_with,
)


def compare(
    context: Context,
    source: DataOptions,
    table: TableOptions,
    model: ModelOptions,
    adversary: BallOptions,
    search: SearchOptions,
    radius: Annotated[
        list[str] | None,
        radius_option("In the box. Repeatable. auto also marks the best.", "0.01 0.03 0.1"),
    ] = None,
    baseline: Annotated[bool, Option("--baseline", help="Add Adam's row. Needs torch.")] = False,
    repeats: Annotated[int, Option(help="Seeds or resplits, for paired intervals.")] = 1,
    delta: Annotated[float, Option(help="The probability that a certificate fails.")] = 0.05,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the report, models, tables and figures.")
    ] = None,
    overwrite: Overwrite = False,
    brief: Annotated[bool, Option("--brief", help="Print only the first table.")] = False,
    verbose: Verbose = False,
    assume_independent: AssumeIndependent = False,
    json: Json = False,
) -> None:
    """Train Transformers and baselines, and say which to use. Runs a demo if given no data."""
    if source.task is None and source.data is None:
        source = replace(source, task=TASKS[0])
    if source.data is not None and source.test is None and source.holdout is None:
        source = replace(source, holdout=HOLDOUT)
    study = Study(source, table, model, adversary, search, *parse_radii(radius))
    seeds = range(source.seed, source.seed + whole_number(repeats, "repeats", most=10_000))
    task = study.task(source.seed)
    description = text.describe_problem(study.name, task.problem, task.test_sets)
    if search.dry_run:
        search.print_estimate(task.problem, description, json)
        return
    budget, validation = search.budget(), study.read(source.validation, task.problem)
    design = Design(study.effort, baseline, study.auto, validation, delta)
    design = design._replace(references=task.references, assume_independent=assume_independent)
    inputs = [*study.files, search.checkpoint]
    destination = None if out is None else Destination(out, overwrite, inputs, _report_files)
    command = shlex.join(["dro-transformer", *(context.obj or ["compare"])])
    overlap = _overlap(source, task) if repeats > 1 else 0.0

    def report(finished: dict[int, Comparison]) -> None:
        """Print the finished seeds, and save them even if the printing fails."""
        done, runs = zip(*sorted(finished.items()), strict=True)
        repeated = Repeats(seeds=done, comparisons=runs, confidence=0.95, overlap=overlap)
        results = runs[0], repeated if len(done) > 1 else None
        if len(done) < repeats:
            note(f"The results are those of the {len(done)} of {repeats} seeds that were finished.")
        try:
            if json:
                print_json(page.results_record(study.name, command, *results))
            else:
                _show(description, *results, brief=brief, verbose=verbose)
        finally:
            if destination is not None:
                destination.save(
                    lambda folder: page.write_report(folder, study.name, command, *results)
                )
                note(f"Wrote {out}/report.html, with the models, tables and figures beside it.")
            elif runs[0].shift and not json:
                note("Add --out DIR to keep the models, with a report.")

    finished: dict[int, Comparison] = {}
    unfinished = (out or Path()) / "interrupted.npz"
    try:
        with saving_on_interrupt(unfinished, every_radius=True), progress_bar() as progress:
            budget = budget.replace(progress=progress)
            if repeats == 1:
                finished[source.seed] = compare_with(
                    task.problem, task.balls, task.test_sets, source.seed, design, budget
                )
            else:
                repeats_with(study.task, seeds, design, budget, overlap, finished=finished)
    finally:
        if finished:
            report(finished)
    if budget.time_limit is not None:
        note(f"The command took {seconds_taken():.1f} s.")


def _report_files(folder: Path) -> list[Path]:
    """Return a report's main file, and the files that exist under the names of its others."""
    return [folder / "results.json", *page.earlier_results(folder)]


def _show(
    description: str, comparison: Comparison, repeats: Repeats | None, *, brief: bool, verbose: bool
) -> None:
    """Print the tables with their notes, and last the recommendation if there is one."""
    sections = []
    if comparison.shift is None or verbose:
        shown = tables.detail_tables(comparison)[: 1 if brief else None]
        sections.append((shown, tables.detail_notes(comparison, brief)))
    if repeats is not None:
        seed = f"The other tables are those of seed {repeats.seeds[0]}."
        sections.append(([tables.repeats_table(repeats)], [seed]))
    if comparison.shift is not None:
        notes = [*tables.answer_notes(comparison), "", *tables.recommendation(comparison)]
        sections.append((tables.answer_tables(comparison)[: 1 if brief else None], notes))
    print_text(description)
    for shown, notes in sections:
        for table in shown:
            print()
            print_table(table.columns, table.rows, table.title)
        print_text("", *notes)


def _overlap(source: DataOptions, task: Task) -> float:
    """Return the correction that the intervals need if repeats split the same data anew."""
    if source.holdout is not None and task.test is not None:
        return len(task.test) / len(task.problem.data)
    if source.data is not None or task.problem.data.windows:
        note("Every repeat has the same data, so the intervals show only the effect of the seed.")
    return 0.0
