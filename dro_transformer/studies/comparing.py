"""Training empirical and robust models, and judging them beside the baselines."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from dro_transformer._support import (
    DEFAULT_MEMORY,
    Budget,
    InputError,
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
from dro_transformer.control import Outcome, Problem, Solution, keeping
from dro_transformer.data import Dataset, by_names, seen_by, split
from dro_transformer.model import Predictor, Transformer, having_seen, setting_of
from dro_transformer.robust import (
    WassersteinBall,
    WorstCase,
    checked_balls,
    solution_for,
    worst_cases,
)
from dro_transformer.robust.floor import Floor, transformer_floor
from dro_transformer.studies.baselines import fit_baselines
from dro_transformer.studies.comparison import (
    Comparison,
    Result,
    score,
    warn_of_clipping,
    worst_rmse,
)
from dro_transformer.training import (
    Trainer,
    best_ball,
    calibrated,
    held_out_risks,
    mark_chosen,
    train_by_gradient,
    train_certified,
    trains_on_bound,
    with_radius_zero,
)

TestSets = Mapping[str, Dataset] | Iterable[Dataset] | Dataset | None
Errors = dict[str, tuple[float, ...]]  # the RMSE of each scored target, by the name of the row

_VALIDATION_SHARE = 0.25
_LEAST_GAIN = 0.02  # by which a Transformer must beat the best baseline to be recommended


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
        They may differ only in radius. Radius 0 is added. With balls from
        `WassersteinBall.from_shift`, the models have a linear path and are trained on the quadratic
        bound, whatever the problem's actions. Every row then has a worst case, and one is
        recommended: by its worst case on validation data if there is one radius above 0, and else
        by its error there.
    test_sets : mapping of str to Dataset, optional
        One dataset, or a list of two, takes the names ``"test"`` and ``"shifted"``. The one named
        ``"test"`` is also the certificates' hold-out, so it should come from the training law.
    effort : float
        Above 0, `refine` proposes actions for each radius, and all radii are then solved over the
        pooled proposals. Where the worst case can only be bracketed, each keeps its refined model.
        At 0 they are solved over ``problem.actions``. For shifts, 0 counts as 1.
    baseline : bool
        Add a row for `train_by_gradient`, which needs the ``torch`` extra.
    references : mapping of str to callable, optional
        Further rows, such as `Task.references`. Each maps inputs to outputs in the user's units.
    choose : bool
        Also choose a radius without looking at the test sets, as `choose_radius` does.
    validation : Dataset, optional
        Choose on these samples. This implies `choose`. Without them, a recommendation sets a
        quarter of the training data aside (the latest windows of a series), and then trains on all.
    delta : float
        The probability with which each row's certificate may fail.
    rng : int or Generator
    time_limit, gap, start, threads, memory_limit, device, client, checkpoint, progress
        As in `solve`. The time limit is for the whole call. Each radius has its own checkpoint.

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
    budget = Budget(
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
    return compare_with(problem, balls, test_sets, rng, design, budget)


class Design(NamedTuple):
    """The arguments of `compare` that say what is trained and certified."""

    effort: float
    baseline: bool
    choose: bool
    validation: Dataset | None
    delta: float
    start: Sequence[int] | None = None
    references: Mapping[str, Predictor] | None = None
    assume_independent: bool = False


def compare_with(
    problem: Problem,
    balls: Iterable[WassersteinBall],
    test_sets: TestSets,
    rng: Seed,
    design: Design,
    budget: Budget,
) -> Comparison:
    """Do `compare` within a budget."""
    data = instance_of(problem, "problem", Problem).data
    path = with_radius_zero(checked_balls(balls))
    probability(design.delta, "delta")
    if design.baseline:
        require_extra("torch", "The gradient baseline")
    in_order = partial(by_names, input_names=data.input_names, target_names=data.target_names)
    tests = {name: in_order(each) for name, each in _named(test_sets).items()}
    unseen = dict(tests)
    if design.validation is not None:
        unseen["validation"] = in_order(instance_of(design.validation, "validation", Dataset))
        design = design._replace(validation=unseen["validation"], choose=True)
    for each in unseen.values():
        setting_of(problem).to_box(each, quiet=True)  # checks its shape before the training
    if path[0].shift is None:
        warn_of_clipping(setting_of(problem), unseen)
    return _Run(problem, path, tests, design, budget).comparison(generator(rng))


def unit_shift(subject: Problem | Transformer) -> WassersteinBall:
    """Return the shift whose multiples are radii in the units of the box, at order 2."""
    setting = setting_of(subject)
    if not (movable := setting.movable[: setting.input_dim]).any():
        raise InputError("No input is movable, so there is no shift. Make one movable.")
    return WassersteinBall.from_shift(setting.inputs.scale * movable / np.sqrt(movable.sum()))


def certify_on(
    subject: Solution | Transformer, test: Dataset | None, **options: Any
) -> Certificate:
    """Certify with the test set as the hold-out if it is one, without the routes under shift."""
    try:
        return certify(subject, holdout=test, ball=WassersteinBall(0.0), **options)
    except InputError as error:
        if test is None:
            raise
        warn(f"The test set is no hold-out, so the certificates do without it. {error}")
        return certify_on(subject, None, **options)


@dataclass(frozen=True)
class _Run:
    """The checked arguments of one comparison. `path` holds its balls by rising radius from 0."""

    problem: Problem
    path: list[WassersteinBall]
    tests: dict[str, Dataset]
    design: Design
    budget: Budget

    @property
    def shift(self) -> WassersteinBall | None:
        """The ball under which all rows are attacked: the middle one, if they are shifts."""
        return None if self.path[0].shift is None else self.path[len(self.path) // 2]

    def comparison(self, rng: Generator) -> Comparison:
        """Train, choose, and make the rows. Ctrl-C passes on the solutions that are finished."""
        training_rng, choice_rng, adam_rng = rng.spawn(3)
        design, budget, solutions = self.design, self.budget, list[Solution]()
        with keeping(solutions):
            if self.shift is None:
                errors, chosen = Errors(), self._search(solutions, training_rng, choice_rng)
            else:
                errors, chosen = self._train_for_shift(solutions, self.shift, training_rng), None
            others: dict[str, Transformer | Predictor] = {
                **fit_baselines(self.problem, self.shift or self.path[0], budget.share(0.3)),
                **(design.references or {}),
            }
            rows = self._rows(solutions, others, chosen)
            if design.baseline:
                limit, progress = budget.share(0.7).time_limit, budget.progress
                adam = train_by_gradient(
                    self.problem, rng=adam_rng, time_limit=limit, progress=progress
                )
                rows.append(self._row("Adam", adam))
        comparison = Comparison(
            problem=self.problem if self.shift else solutions[0].problem,
            rows=tuple(replace(row, validation_rmse=errors.get(row.name)) for row in rows),
            test_sets=self.tests,
            chosen_radius=chosen,
            shift=self.shift,
        )
        if self.shift is None:
            at_radius = (row for row in comparison.results if row.ball.radius == chosen)
            return replace(comparison, recommended=next(at_radius, None))
        if design.choose:
            chosen = min(comparison.results, key=comparison.validation_error).ball.radius
        return replace(comparison, chosen_radius=chosen, recommended=_best_row(comparison))

    def _search(
        self, solutions: list[Solution], training_rng: Generator, choice_rng: Generator
    ) -> float | None:
        """Add each radius's solution over one set of policies. Return the chosen radius, if any."""
        problem, path, design = self.problem, self.path, self.design
        # Under a time limit the attack, the floors and Adam each get as much time as a radius.
        choosing = len(path) if design.choose and design.validation is None else 0
        later = 2 + choosing + design.baseline
        budget = self.budget.share(len(path) / (len(path) + later))
        solutions += Trainer(design.effort, training_rng, budget, design.start).path(problem, path)
        if design.validation is not None:
            risks = held_out_risks(solutions, design.validation)
            return path[best_ball(problem, path, risks)].radius
        if not design.choose:
            return None
        chooser = Trainer(
            design.effort, choice_rng, self.budget.share(choosing / later), design.start
        )
        return chooser.choose(problem, path, None)

    def _train_for_shift(
        self, solutions: list[Solution], shift: WassersteinBall, rng: Generator
    ) -> Errors:
        """Add each radius's solution, and return every row's error on validation data.

        Without a validation set, one is split off the training data, and the Transformers that
        were trained on the rest go on to train on all of it.
        """
        problem, validation, path = self.problem, self.design.validation, self.path
        if refit := validation is None:
            kept, validation = split(problem.data, _VALIDATION_SHARE, rng)
            problem = problem.replace(data=kept)
        assert validation is not None
        train = partial(train_certified, effort=self.design.effort or 1.0, rng=rng)
        stated = shift if len(path) == 2 else None
        budget = self.budget.share(0.8)  # the rest is for the worst cases
        models = fit_baselines(problem, shift, budget.share(0.2))
        for place, ball in enumerate(path):
            budget.report(f"training the {self._name(ball)}", place / len(path))
            own = budget.share(1 / (len(path) - place))
            solution = train(problem, ball, budget=own.share(0.6), validation=validation)
            models[self._name(ball)] = solution.model
            if refit:
                solution = train(self.problem, ball, budget=own.share(), start=solution.model)
            solutions.append(solution)
        errors = {}
        for name, model in models.items():
            if stated is None:
                errors[name] = score(model, {"": validation}).rmse[""]
            else:
                worst = worst_cases(model, validation, [stated], self.budget.share(0.1))[0]
                errors[name] = tuple(worst_rmse(worst, model)[1])
        return errors

    def _rows(
        self,
        solutions: list[Solution],
        others: Mapping[str, Transformer | Predictor],
        chosen: float | None,
    ) -> list[Result]:
        """Return the rows of the solutions, with all that is proved of them, and of the others."""
        problem, path, empirical, rows = self.problem, self.path, solutions[0], []
        budget = self.budget.share(0.1 if self.shift else 0.4)  # a shift's rows need the rest
        attacks = worst_cases(empirical.model, problem.data, path, budget)
        # Training on the quadratic bound gives each row a class of its own, with a linear path.
        one_class = not (self.shift or (self.design.effort and trains_on_bound(problem, path[0])))
        for place, (ball, attack) in enumerate(zip(path, attacks, strict=True)):
            solution = solutions[place]
            floor = transformer_floor(solution.problem, ball, self.budget, 1 / (len(path) - place))
            if one_class:
                solution, attack = _tightened(solution, empirical, attack, floor)
            if ball.radius == chosen:
                solution = mark_chosen(solution, path, self.design.validation)
            row = self._row(self._name(ball), solution, empirical if one_class else None)
            rows.append(replace(row, ball=ball, empirical_worst=attack, floor=floor))
        return rows + [self._row(name, subject) for name, subject in others.items()]

    def _row(
        self,
        name: str,
        subject: Solution | Transformer | Predictor,
        empirical: Solution | None = None,
    ) -> Result:
        """Measure one model, and give it its worst case under the shift and its certificate."""
        design, shift, test = self.design, self.shift, self.tests.get("test")
        solution = subject if isinstance(subject, Solution) else None
        predictor = subject.model if isinstance(subject, Solution) else subject
        model = predictor if isinstance(predictor, Transformer) else None
        # Beside a search, a baseline's outputs are rounded to the grid of the Transformers.
        own_grid = solution or (shift and model)
        datasets = {"train": self.problem.data, **self.tests}
        scores = score(predictor, datasets, None if own_grid else setting_of(self.problem))
        worst, certificate = None, None
        if model and shift:
            self.budget.report(f"attacking {name}")
            centre = test or self.problem.data
            (worst,) = worst_cases(model, centre, [shift], self.budget.share(0.3))
            if design.validation is not None:
                model = having_seen(model, seen_by(design.validation))
        if model and own_grid:
            certificate = certify_on(
                replace(solution, model=model) if solution else model,
                test,
                delta=design.delta,
                empirical=empirical,
                assume_independent=design.assume_independent,
            )
            if shift and test and certificate.measured_on == "holdout":
                model = calibrated(model, test, shift if len(self.path) == 2 else None)
        return Result(
            name=name,
            model=model,
            ball=self.path[0],
            scores=scores,
            worst=worst,
            certificate=certificate,
            solution=replace(solution, model=model) if solution and model else None,
        )

    def _name(self, ball: WassersteinBall) -> str:
        """Return the name of the row that is trained against a ball."""
        if self.shift is None:
            return f"radius {ball.radius:g}" if ball.radius else "empirical"
        if not ball.radius:
            return "Transformer"
        return "robust Transformer" + (f" {ball.radius:.15g}" if len(self.path) > 2 else "")


def _best_row(comparison: Comparison) -> Result:
    """Return the row of least error on validation data. A near tie goes to a baseline."""
    error, tolerance = comparison.validation_error, setting_of(comparison.problem).tolerance
    baselines = [row for row in comparison.rows if not row.solution]
    least = min(map(error, baselines)) + tolerance
    baseline = next(row for row in baselines if error(row) <= least)
    trained = min(comparison.results, key=error)
    return trained if error(trained) + tolerance < (1 - _LEAST_GAIN) * error(baseline) else baseline


def _tightened(
    solution: Solution, empirical: Solution, attack: WorstCase, floor: Floor | None
) -> tuple[Solution, WorstCase]:
    """Share what is proved between a robust solution and the attack on the empirical model.

    The floor raises the solution's lower bound. If the empirical model has the smaller proved worst
    case, the solution takes that model. If both are the same model, they get the same upper bound.
    """
    policy, value, own = solution.policy, solution.value, solution.own_lower_bound
    if policy == empirical.policy and value < attack.upper:
        attack = replace(attack, upper=max(value, attack.lower))
    if solution.status == "optimal" or not solution.radius:
        return solution, attack
    if policy == empirical.policy:
        value, own = attack.upper, max(own, attack.lower)
    elif attack.upper < value:  # both are in one class
        policy, value, own = empirical.policy, attack.upper, attack.lower
    least = max(solution.lower_bound, floor.value if floor else 0.0)
    least = at_most(least, value, 1e3 * setting_of(solution.problem).tolerance)
    outcome = Outcome(policy, value, least, solution.status, min(own, value))
    spent = solution.seconds, solution.attacked
    return solution_for(solution.problem, attack.ball, outcome, *spent), attack


def _named(test_sets: TestSets) -> dict[str, Dataset]:
    """Return test sets by name. Those of a list are called ``"test"`` and ``"shifted"``."""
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
