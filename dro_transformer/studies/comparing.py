"""Robust against empirical training, in one table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dro_transformer._support import (
    DEFAULT_MEMORY,
    InputError,
    Options,
    PathLike,
    ProgressCallback,
    Seed,
    at_most,
    generator,
    instance_of,
    probability,
    require_extra,
    warn,
)
from dro_transformer.certificates import Certificate, certify
from dro_transformer.control import Outcome, Problem, Solution, interrupted_after
from dro_transformer.data import Dataset
from dro_transformer.model import setting_of
from dro_transformer.robust import (
    WassersteinBall,
    WorstCase,
    checked_balls,
    solution_for,
    worst_case_path,
)
from dro_transformer.robust.floor import Floor, transformer_floor
from dro_transformer.studies.comparison import Comparison, Result
from dro_transformer.studies.scores import (
    Predictor,
    fit_least_squares,
    fit_mean,
    score,
    score_model,
    warn_of_clipping,
)
from dro_transformer.training import (
    Trainer,
    best_ball,
    held_out_risks,
    mark_chosen,
    train_by_gradient,
    with_radius_zero,
)

TestSets = Mapping[str, Dataset] | Iterable[Dataset] | Dataset | None


def compare(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    test_sets: TestSets = None,
    *,
    effort: float = 0.0,
    baseline: bool = False,
    references: Mapping[str, Predictor] | None = None,
    choose: bool = False,
    validation: Dataset | None = None,
    delta: float = 0.05,
    rng: Seed = 0,
    time_limit: float | None = None,
    gap: float = 0.0,
    start: Sequence[int] | None = None,
    threads: int | None = None,
    memory_limit: int = DEFAULT_MEMORY,
    device: str | None = None,
    client: Any = None,
    checkpoint: PathLike | None = None,
    progress: ProgressCallback | None = None,
) -> Comparison:
    """Train the empirical minimizer and a robust one for each ball, and score them side by side.

    Parameters
    ----------
    problem : Problem
    balls : iterable of WassersteinBall
        They may differ only in radius. Radius 0 is added.
    test_sets : mapping of str to Dataset, optional
        One dataset, or a list of two, takes the names ``"test"`` and ``"shifted"``. The one named
        ``"test"`` is also the certificates' hold-out, so it should come from the training law.
    effort : float
        Above 0, `refine` proposes actions for each radius, and all radii are then solved over the
        pooled proposals. Where the worst case can only be bracketed, each keeps its refined model.
        At 0 they are solved over ``problem.actions``.
    baseline : bool
        Add a row for `train_by_gradient`, which needs the ``torch`` extra.
    references : mapping of str to callable, optional
        Further rows, such as `Task.references`. Each maps inputs to outputs in the user's units.
    choose : bool
        Also choose a radius without looking at the test sets, as `choose_radius` does.
    validation : Dataset, optional
        Choose it on these samples. This implies `choose`.
    delta : float
        The probability with which each row's certificate may fail.
    rng : int or Generator
    time_limit, gap, start, threads, memory_limit, device, client, checkpoint, progress
        As in `solve`. A time limit holds for each radius, and each has its own checkpoint file.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> from dro_transformer import make_task
    >>> task = make_task("fragile-feature", layers=1)
    >>> empirical, *robust = compare(task.problem, task.balls, task.test_sets).results
    >>> robust[1].scores.risk["shifted"] < empirical.scores.risk["shifted"]
    True
    """
    options = Options(
        time_limit=time_limit,
        gap=gap,
        threads=threads,
        memory_limit=memory_limit,
        device=device,
        client=client,
        checkpoint=checkpoint,
        progress=progress,
    )
    design = Design(effort, baseline, choose, validation, delta, start, references)
    return compare_with(problem, balls, test_sets, rng, design, options)


class Design(NamedTuple):
    """The arguments of `compare` that say what is trained and certified."""

    effort: float
    baseline: bool
    choose: bool
    validation: Dataset | None
    delta: float
    start: Sequence[int] | None = None
    references: Mapping[str, Predictor] | None = None


def compare_with(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    test_sets: TestSets,
    rng: Seed,
    design: Design,
    options: Options,
) -> Comparison:
    effort, baseline, choose, validation, delta, start, references = design
    setting = setting_of(instance_of(problem, "problem", Problem))
    path, tests = with_radius_zero(checked_balls(balls)), _named(test_sets)
    delta = probability(delta, "delta")
    if baseline:
        require_extra("torch", "The gradient baseline")
    datasets = {"train": problem.data, **tests}
    warn_of_clipping(setting, tests)
    if validation is not None:
        warn_of_clipping(setting, {"validation": instance_of(validation, "validation", Dataset)})
    given = {name: score(f, setting, datasets) for name, f in (references or {}).items()}
    training_rng, choice_rng, baseline_rng = generator(rng).spawn(3)
    # Under a deadline the attack, the floors and the baseline each get as much time as a radius.
    choosing = len(path) if choose and validation is None else 0
    later = 2 + choosing + baseline
    own = options.stage(len(path) / (len(path) + later))
    solutions = Trainer(effort, training_rng, own, start).path(problem, path)
    chosen, empirical, progress = None, solutions[0], options.progress
    try:
        baselines = {
            "mean": score(fit_mean(problem.data), setting, datasets),
            "least squares": score(
                fit_least_squares(problem.data, problem.causal), setting, datasets
            ),
            **given,
        }
        limit = options.stage(1 / later).time_limit
        attacks = worst_case_path(
            empirical.model, problem.data, path, limit, threads=options.threads, progress=progress
        )
        own = options.stage(1 / (later - 1))
        floors = [
            transformer_floor(problem, ball, own, 1 / (len(path) - place))
            for place, ball in enumerate(path)
        ]
        solutions = list(map(partial(_sharpened, empirical), solutions, attacks, floors))
        if validation is not None:
            chosen = path[best_ball(problem, path, held_out_risks(solutions, validation))].radius
        elif choose:
            own = options.stage(choosing / (choosing + baseline))
            chosen = Trainer(effort, choice_rng, own, start).choose(problem, path, None)
        if baseline:
            limit = options.stage().time_limit
            adam = train_by_gradient(problem, rng=baseline_rng, time_limit=limit, progress=progress)
            baselines["Adam"] = score_model(adam, datasets)
        solutions = [
            mark_chosen(s, path, validation) if s.radius == chosen else s for s in solutions
        ]
        certificates = certify_all(solutions, tests.get("test"), delta)
        scores = [score_model(solution.model, datasets) for solution in solutions]
    except KeyboardInterrupt:
        raise interrupted_after(solutions) from None
    rows = zip(path, solutions, attacks, certificates, floors, scores, strict=True)
    return Comparison(
        problem=solutions[0].problem,
        results=tuple(
            Result(
                ball=ball,
                solution=solution,
                scores=errors,
                empirical_worst=attack,
                certificate=certificate,
                floor=floor,
            )
            for ball, solution, attack, certificate, floor, errors in rows
        ),
        baselines=baselines,
        test_sets=tests,
        chosen_radius=chosen,
    )


def _sharpened(
    empirical: Solution, robust: Solution, attack: WorstCase, floor: Floor | None
) -> Solution:
    """Give an unproved row the floor, and the empirical policy if that is proved to less."""
    if robust.status == "optimal" or not robust.radius:
        return robust
    policy, value, own = robust.policy, robust.value, robust.own_lower_bound
    if attack.upper < value:  # both are in one class
        policy, value, own = empirical.policy, attack.upper, attack.lower
    least = max(robust.lower_bound, floor.value if floor else 0.0)
    if (value, least) == (robust.value, robust.lower_bound):
        return robust  # a new solution would pass over the training data again
    least = at_most(least, value, 1e3 * setting_of(robust.problem).tolerance)
    outcome = Outcome(policy, value, least, robust.status, own)
    return solution_for(robust.problem, attack.ball, outcome, robust.seconds, robust.attacked)


def _named(test_sets: TestSets) -> dict[str, Dataset]:
    if isinstance(test_sets, Mapping):
        named = dict(test_sets)
    else:
        given = [test_sets] if isinstance(test_sets, Dataset) else list(test_sets or ())
        if len(given) > 2:
            raise InputError(f"test_sets lists {len(given)} datasets. Name them in a dictionary.")
        named = dict(zip(("test", "shifted"), given, strict=False))
    if "train" in named:
        raise InputError("A test set is named 'train', as the training data is. Rename it.")
    return {
        str(name): instance_of(data, f"test set {name!r}", Dataset) for name, data in named.items()
    }


def certify_all(
    solutions: list[Solution], holdout: Dataset | None, delta: float
) -> list[Certificate]:
    """Certify each solution, but for the route under shift, which would cost a further attack."""
    empirical = None if solutions[0].radius else solutions[0]
    each = partial(certify, delta=delta, ball=WassersteinBall(0.0), empirical=empirical)
    try:
        return [each(solution, holdout=holdout) for solution in solutions]
    except InputError as error:
        if holdout is None:
            raise
        warn(f"The test set is no hold-out, so the certificates do without it. {error}")
        return [each(solution) for solution in solutions]
