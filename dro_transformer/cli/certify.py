"""`certify`: proved bounds on the error of a saved model, or of one that is trained first."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from dro_transformer._support import Budget, InputError, probability
from dro_transformer.certificates import (
    Certificate,
    is_training_set,
    lipschitz_constants,
    quantization_errors,
)
from dro_transformer.certificates import certify as make_certificate
from dro_transformer.cli import options as shared
from dro_transformer.cli.console import Json, print_json, print_table, print_text, progress_bar
from dro_transformer.cli.flags import panel, with_flags
from dro_transformer.cli.options import (
    AssumeIndependent,
    BallOptions,
    ModelOptions,
    SearchOptions,
    TableOptions,
    Threads,
    TimeLimit,
    command_budget,
    data_option,
    flag,
    given_options,
    radius_option,
)
from dro_transformer.cli.output import saving_on_interrupt
from dro_transformer.cli.study import HOLDOUT, DataOptions, Study
from dro_transformer.control import Solution, keeping
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer
from dro_transformer.report import certificate as report
from dro_transformer.robust import WassersteinBall
from dro_transformer.studies import stamp
from dro_transformer.training import solve_with, training_ball

# Actions that ignore the data keep the training set's routes open.
_SAMPLED = SearchOptions(effort=0)
_FLAGS = ("holdout", "data", "target_range", "assume_fixed", "assume_independent", "empirical")

_option = panel("Certificate")


@dataclass(frozen=True)
class Samples:
    """Where the training samples and the hold-out set come from."""

    task: shared.TaskName = None
    data: shared.DataFile = None
    samples: Annotated[int | None, data_option("A task's number of training samples.")] = None
    holdout: Annotated[
        str | None,
        data_option(
            "Samples that training never saw, or the share of --data to keep from it.",
            "--holdout",
            "--test",
            metavar="FILE|SHARE",
            show_default="a task's test set; 0.25 of a file without --low and --high",
        ),
    ] = None
    seed: shared.Seed = 0

    @property
    def source(self) -> DataOptions:
        """The same as `train` takes it: --holdout is a share, or else a file of test data."""
        source = DataOptions(task=self.task, data=self.data, samples=self.samples, seed=self.seed)
        if self.holdout is None:
            return source
        try:
            return replace(source, holdout=float(self.holdout))
        except ValueError:
            return replace(source, test=Path(self.holdout))


def certify(
    samples: Samples,
    table: TableOptions,
    options: ModelOptions,
    adversary: BallOptions,
    model: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="A saved model. Without one, train first.")
    ] = None,
    radius: Annotated[
        float | None,
        radius_option("The shift to certify, and to train against.", "0, or the model's"),
    ] = None,
    delta: Annotated[float, _option("The probability that some bound fails.")] = 0.05,
    target_range: Annotated[
        tuple[float, float] | None,
        _option("No target lies outside.", metavar="LOW HIGH", show_default="the model's range"),
    ] = None,
    assume_fixed: Annotated[
        bool, _option("Vouch that actions given as arrays ignore the data.", "--assume-fixed")
    ] = False,
    empirical: Annotated[
        Path | None, _option("The model at radius 0, for a robust MODEL's excess.", metavar="FILE")
    ] = None,
    accuracy: Annotated[
        float | None,
        _option("The theorems say how many samples reach this.", show_default="the largest loss"),
    ] = None,
    time_limit: TimeLimit = None,
    threads: Threads = None,
    assume_independent: AssumeIndependent = False,
    json: Json = False,
) -> None:
    """Bound a model's error on new data by every route that is valid for it.

    With a MODEL, --data is either exactly its training samples, or a hold-out set.
    """
    probability(delta, "delta")
    trained: list[Solution] = []
    with saving_on_interrupt(Path("interrupted.npz")), keeping(trained), progress_bar() as progress:
        budget = command_budget(time_limit, threads, progress)
        if model is not None:
            subject = _saved(model, samples.source, table, options)
            subject["ball"] = _ball(subject["subject"], radius, adversary)
            subject["empirical"] = empirical and Transformer.load(empirical)
        elif empirical is not None:
            raise InputError("--empirical goes with a saved MODEL. Give one, or leave it out.")
        elif adversary.shift is not None:
            raise InputError("--shift goes with a saved MODEL. Run train first, or give --radius.")
        else:
            source = _with_holdout(samples.source, options)
            study = Study(source, table, options, adversary, _SAMPLED, [radius or 0.0])
            subject = _trained(study, budget, trained)
        certificate = make_certificate(
            **subject,
            delta=delta,
            target_range=target_range,
            assume_fixed=assume_fixed,
            assume_independent=assume_independent,
            accuracy=accuracy,
            time_limit=budget.share().time_limit,
            threads=threads,
            progress=progress,
        )
    _print(certificate, subject["subject"], subject["data"] or subject["holdout"], json)


def _with_holdout(source: DataOptions, options: ModelOptions) -> DataOptions:
    """Set samples aside if the range will be fitted to the data, which closes every other route."""
    if source.task is None and source.data is None:
        raise InputError(
            f"Give a saved MODEL, --data FILE or --task NAME. The tasks are {shared.TASK_HELP}"
        )
    if source.task or options.low or source.test or source.holdout is not None:
        return source
    return replace(source, holdout=HOLDOUT)


def _trained(study: Study, budget: Budget, found: list[Solution]) -> dict[str, Any]:
    """Train at radius 0, and then at the study's. Each solution is added to `found`."""
    task = study.task(study.source.seed)
    problem, ball = task.problem, task.balls[0]
    found.append(solve_with(problem, None, budget.share(1 / 3 if ball.radius else 1)))
    if ball.radius:  # the attack under shift has the other half
        found.append(solve_with(problem, ball, budget.share(1 / 2), found[0].policy))
    model, data = found[-1].model, problem.data
    return {"subject": model, "data": data, "holdout": task.test, "empirical": found[0]}


def _saved(
    path: Path, source: DataOptions, table: TableOptions, options: ModelOptions
) -> dict[str, Any]:
    """Return the arguments of `certify` for a saved model: itself, its data and its hold-out."""
    if given := given_options(options):
        raise InputError(f"{path} is trained already. Leave out {flag(given[0])}.")
    model = Transformer.load(path)
    data, training = None, model.provenance.training
    # Under a shift, windows were read densely. Its baselines may have no record of training.
    dense = model.linear is not None if training is None else training.shift is not None
    holdout = None if source.test is None else table.read(source.test, model)
    if source.task is not None or source.holdout is not None:
        # The task or the split is made again, as train made it from the same options.
        if source.task is not None and source.samples is None:
            source = replace(source, samples=model.provenance.samples)
        search = SearchOptions() if dense else _SAMPLED
        study = Study(source, table, options, BallOptions(), search, [0.0], trained=model)
        task = study.task(source.seed)
        data, holdout = task.problem.data, task.test
        shared.require_shape(data, source.task or source.data, model)
        if not is_training_set(model, data):
            if source.holdout is not None:
                raise InputError(
                    f"This split of {source.data} is not the one that {path} was trained on. Give "
                    "the options and the --seed of train, or its hold-out file as --test."
                )
            data = None
    elif source.data is not None:
        data = table.read(source.data, model, dense=dense)
        if holdout is None and not is_training_set(model, data):
            data, holdout = None, data
    return {"subject": model, "data": data, "holdout": holdout}


def _ball(model: Transformer, radius: float | None, options: BallOptions) -> WassersteinBall | None:
    """Return the ball of training with the options that were given, or None if none were."""
    if radius is None and options == BallOptions():
        return None
    if options.scenario_file is not None:
        raise InputError("A list of scenarios certifies no shift. Give sequences or measures.")
    usual = training_ball(model) or WassersteinBall(0.0)
    if usual.shift is not None and radius is None and not (options.shift or options.of_search):
        return usual
    if model.linear is not None:
        usual = replace(WassersteinBall.from_shift(1.0), radius=0.0)
    radii = [radius] if radius is not None else [] if options.shift else [usual.radius]
    return options.balls(usual, radii, model)[0]


def _print(certificate: Certificate, model: Transformer, data: Dataset | None, json: bool) -> None:
    """Print a certificate and, for a model of the papers' kind, its quantization errors."""
    of_papers = model.linear is None
    errors = quantization_errors(model, data) if data and of_papers else {}
    routes = {
        name: replace(route, withheld=route.withheld and with_flags(route.withheld, _FLAGS))
        for name, route in certificate.routes.items()
    }
    caveats = tuple(with_flags(caveat, _FLAGS) for caveat in certificate.caveats)
    certificate = replace(certificate, routes=routes, caveats=caveats)
    if json:
        record = stamp("certificate") | certificate.to_dict()
        record["lipschitz_constants"] = asdict(lipschitz_constants(model)) if of_papers else None
        print_json(record | {"quantization_errors": {n: asdict(e) for n, e in errors.items()}})
        return
    print_text(*report.certificate_summary(certificate), "")
    print_table(*report.certificate_table(certificate))
    print_text("", *report.certificate_notes(certificate))
    if terms := report.certificate_terms(certificate):
        print_text("", *(f"{name}: {line}" for name, line in terms.items()))
    if errors:
        largest = max(certificate.largest_loss, certificate.largest_base_loss)
        vacuous = {name for name in ("loss", "action_loss") if errors[name].bound >= largest}
        rows = [
            [n, f"{e.measured:.4g}", "vacuous" if n in vacuous else report.format_bound(e.bound)]
            for n, e in errors.items()
        ]
        print()
        print_table(["quantization error", "measured", "bound"], rows)
