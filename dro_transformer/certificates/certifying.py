"""`certify`: from a trained model, ours or any other, to a certificate."""

import math
from dataclasses import asdict, replace

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    NOTHING,
    InputError,
    Options,
    ProgressCallback,
    instance_of,
    probability,
    real_number,
    seen_by,
)
from dro_transformer.certificates import routes
from dro_transformer.certificates.assumptions import (
    WINDOWS,
    TargetRange,
    check_empirical,
    check_holdout,
    check_training_data,
    empirical_search,
    holdout_obstacle,
    model_caveats,
    shift_caveats,
)
from dro_transformer.certificates.certificate import Certificate, Route
from dro_transformer.certificates.confidence import Evidence
from dro_transformer.certificates.constants import largest_model_loss
from dro_transformer.certificates.overlap import check_is_new
from dro_transformer.certificates.paper import (
    NO_LATTICE,
    Concentration,
    excess_bound,
    theorem_number,
)
from dro_transformer.certificates.routes import SAMPLED, Hypotheses, mean_route
from dro_transformer.certificates.shift import (
    SHIFT_ROUTES,
    base_shift_route,
    shift_routes,
    shifted_mse_route,
)
from dro_transformer.control import Solution
from dro_transformer.data import Dataset
from dro_transformer.model import (
    Predictor,
    Transformer,
    as_predictor,
    error_of_mean,
    scored_entries,
    setting_of,
    squared_errors,
)
from dro_transformer.robust import WassersteinBall
from dro_transformer.search import Run

_SUFFIXES = {True: "", False: "_base"}  # of a route's name, by whether its model is quantized
_LEAST_DELTA = 1e-300  # so that no share of it underflows


def certify(
    subject: object,
    *,
    delta: float = 0.05,
    assume_fixed: bool = False,
    holdout: Dataset | None = None,
    target_range: tuple[ArrayLike, ArrayLike] | None = None,
    ball: WassersteinBall | None = None,
    data: Dataset | None = None,
    empirical: Solution | Transformer | None = None,
    accuracy: float | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Certificate:
    """Bound a model's error on new data by every route whose assumptions it meets.

    The routes that apply share `delta`, so that all hold together with probability ``1 - delta``.

    Parameters
    ----------
    subject : Solution, Transformer, function, torch module or scikit-learn estimator
        A `Transformer` may have been saved and loaded. Any other model maps inputs of shape
        (samples, tokens, dim) to outputs, each sample by itself. It needs `holdout`, and is
        certified with its outputs clipped to `target_range`.
    delta : float
        The probability, over the draw of the samples, that some bound fails.
    assume_fixed : bool
        Vouch that actions given as arrays were fixed without the data.
    holdout : Dataset, optional
        Independent samples that played no part in making the model. They certify any model.
    target_range : (low, high), optional
        Numbers, or arrays of shape (dim,), between which every possible target lies. A bound on
        the mean squared error is true only if they do. By default a `Transformer`'s own range,
        with a margin if that was fitted to the data.
    ball : WassersteinBall, optional
        The shifts of the true law to certify. By default the ball of training; radius 0 skips this
        route, which costs one attack. All but its radius must be fixed without the samples.
    data : Dataset, optional
        The training samples, which a solution holds. A model alone needs them for the route under
        shift, and gets a tighter finite-class bound from them. For a model of any other kind, the
        hold-out set is checked against them.
    empirical : Solution or Transformer, optional
        The same problem solved at radius 0. The excess risk of any other model needs it.
    accuracy : float, optional
        The excess risk for which the theorems report the samples that they would need. By default
        the largest loss, below which they start to say something.
    time_limit : float, optional
        Seconds for the attack under shift. Less time gives a looser bound that is still true.
    threads : int, optional
        For that attack. By default, one per core.
    progress : callable, optional
        Receives a `Progress` now and then.

    Returns
    -------
    Certificate
        Its ``mse_bound`` is on ``mean((predict(x) - y)**2)``, in the user's units.

    Raises
    ------
    InputError
        If `holdout` has another shape than the model takes, or holds copies of samples that it saw,
        or if a target lies outside `target_range`.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> task = dt.make_task("attention", samples=1000, actions=10)
    >>> ours = dt.certify(dt.solve(task.problem), holdout=task.test)
    >>> ours.measured_mse < ours.mse_bound, ours.routes["theorem_3.5"].vacuous
    (True, True)
    >>> dt.certify(lambda x: -x, holdout=task.test, target_range=(-1, 1)).informative
    False
    """
    delta = probability(delta, "delta")
    if delta < _LEAST_DELTA:
        raise InputError(f"delta={delta!r} is too small to split. Give at least {_LEAST_DELTA:g}.")
    if accuracy is not None:
        accuracy = real_number(accuracy, "accuracy", positive=True)
    run = Run(Options(time_limit=time_limit, threads=threads, progress=progress))
    holdout = None if holdout is None else instance_of(holdout, "holdout", Dataset)
    data = None if data is None else instance_of(data, "data", Dataset)
    ball = None if ball is None else instance_of(ball, "ball", WassersteinBall)
    if isinstance(fitted := getattr(subject, "solution_", None), Solution):  # our own estimator
        subject = fitted
    if not isinstance(subject, Solution | Transformer):
        predict = as_predictor(subject)
        if (ball and ball.radius) or empirical is not None:
            raise InputError(
                "Only a Transformer has the routes that ball= and empirical= are for. Leave them "
                "out. For any model's worst case over a list of scenarios, call worst_case."
            )
        return certify_predictor(predict, holdout, data, target_range, delta)

    model = searched = _model_of(subject, "subject")
    if data is not None:
        check_training_data(model, data)
    if isinstance(subject, Solution):
        data = subject.problem.data
    if empirical is not None:
        check_empirical(model, searched := _model_of(empirical, "empirical"))
    caveats = [] if holdout is None else check_holdout(model, holdout)
    if target_range is None:
        targets = TargetRange.of_model(model, holdout)
    else:
        samples = {"hold-out set": holdout, "training data": data}
        targets = TargetRange.stated(target_range, scored_entries(setting_of(model)), samples)
    known = Hypotheses(
        model=model,
        data=data,
        holdout=holdout,
        ball=ball,
        empirical=empirical_search(searched),
        targets=targets,
        assume_fixed=bool(assume_fixed),
    )
    caveats[:0] = model_caveats(model.provenance, holdout, targets, known.assume_fixed)
    return _assemble(known, delta, accuracy, caveats, run)


def _assemble(
    known: Hypotheses, delta: float, accuracy: float | None, caveats: list[str], run: Run
) -> Certificate:
    model, targets, shares = known.model, known.targets, known.shares(delta)
    losses = {quantized: largest_model_loss(model, quantized) for quantized in _SUFFIXES}
    errors = {
        quantized: math.inf if known.refutation else targets.largest_model_error(model, quantized)
        for quantized in _SUFFIXES
    }
    ball = None if known.obstacles["shift"] else known.shift_ball
    paper = _paper_routes(known, shares, losses, accuracy)
    sampled = _sampled_routes(known, shares, {"risk": losses, "mse": errors})
    certificate = Certificate(
        delta=delta,
        largest_loss=losses[True],
        largest_base_loss=losses[False],
        largest_mse=errors[True],
        largest_base_mse=errors[False],
        target_range=None if known.refutation else targets.ends,
        ball=ball,
        routes=sampled | paper,
        caveats=(*caveats, *(shift_caveats(model, ball) if ball else ())),
        **known.measurements(),
    )
    excess, shift = _excess_routes(known, shares, certificate), _shift_routes(known, shares, run)
    return replace(certificate, routes=sampled | excess | shift | paper)


def _model_of(subject: object, name: str) -> Transformer:
    if isinstance(subject, Solution):
        return subject.model
    if isinstance(subject, Transformer):
        return subject
    raise TypeError(
        f"{name} must be a Solution or a Transformer, but it is a {type(subject).__name__}."
    )


def _sampled_routes(
    known: Hypotheses, shares: dict[str, float], largest: dict[str, dict[bool, float]]
) -> dict[str, Route]:
    found: dict[str, Route] = {}
    for name, (kind, quantity, quantized) in SAMPLED.items():
        if obstacle := (known.refutation if quantity == "mse" else None) or known.obstacles[name]:
            found[name] = Route(quantity=quantity, quantized=quantized, withheld=obstacle)
            continue
        evidence = known.on_holdout if kind == "holdout" else known.on_training
        losses = known.losses(evidence.data, quantity, quantized)
        delta = shares[name] * (known.targets.share if quantity == "mse" else 1.0)
        ceiling = largest[quantity][quantized]
        found[name] = routes.mean_route(quantity, quantized, evidence, losses, ceiling, delta)
    return found


def _excess_routes(
    known: Hypotheses, shares: dict[str, float], risks: Certificate
) -> dict[str, Route]:
    found: dict[str, Route] = {}
    for quantized, suffix in _SUFFIXES.items():
        if obstacle := known.obstacles["best_policy"]:
            best = Route(quantity="best_risk", quantized=quantized, withheld=obstacle)
            excess = replace(best, quantity="excess_risk")
        else:
            assert known.empirical is not None
            optimum, delta = known.empirical.lower_bound, shares["best_policy"]
            best = routes.best_policy_route(known.model, optimum, quantized, delta)
            if quantized:
                excess = routes.excess_route(risks.risk_bound, best, risks.largest_loss)
            else:
                excess = routes.excess_route(risks.base_risk_bound, best, risks.largest_base_loss)
        found |= {f"best_policy{suffix}": best, f"excess{suffix}": excess}
    return found


def _shift_routes(known: Hypotheses, shares: dict[str, float], run: Run) -> dict[str, Route]:
    if obstacle := known.obstacles["shift"]:
        return {
            name: Route(quantity=quantity, quantized=quantized, withheld=obstacle)
            for name, (quantity, quantized) in SHIFT_ROUTES.items()
        }
    model, ball, delta = known.model, known.shift_ball, shares["shift"]
    assert ball is not None
    evidence, base_delta = known.shift_evidence(delta), shares.get("shift_base")
    halved = (
        run.until(run.seconds + run.seconds_left / 2) if run.options.time_limit else replace(run)
    )
    shifts = shift_routes(model, ball, evidence, delta, halved if base_delta else run)
    if base_delta:
        routes = shifts["raw_shift_base"], base_shift_route(model, ball, evidence, base_delta, run)
        shifts["raw_shift_base"] = min(routes, key=lambda route: route.bound or 0.0)
    if known.refutation:
        error = Route(quantity="shifted_mse", quantized=True, withheld=known.refutation)
    else:
        error = shifted_mse_route(model, ball, shifts, known.targets)
    return {"shift_mse": error} | shifts


def _paper_routes(
    known: Hypotheses, shares: dict[str, float], largest: dict[bool, float], accuracy: float | None
) -> dict[str, Route]:
    model, obstacle = known.model, known.obstacles["concentration"]
    training, sets = model.provenance.training, model.provenance.action_sets
    radius = 0.0 if training is None else training.radius
    names = {quantized: f"theorem_{theorem_number(radius, quantized)}" for quantized in _SUFFIXES}
    theorems = [
        (names[True], True, False),
        (names[False], False, False),
        (f"{names[False]}_all_weights", False, True),
    ]
    found = {"concentration": Route(quantity="risk", quantized=True, withheld=obstacle)}
    for name, quantized, _ in theorems:
        withheld = obstacle or NO_LATTICE
        found[name] = Route(quantity="excess_risk", quantized=quantized, withheld=withheld)
    if obstacle or training is None:
        return found
    concentration = Concentration.of(model, shares["concentration"], asdict(training))
    found["concentration"] = routes.concentration_route(
        model, training.value, concentration, largest[True]
    )
    gap = max(training.value - training.lower_bound, 0.0)
    for name, quantized, all_weights in theorems:
        if not all_weights or all(actions.covering_radius for actions in sets):
            samples = model.provenance.samples
            bound = excess_bound(model, concentration, samples, quantized, all_weights, gap)
            found[name] = routes.theorem_route(
                bound, quantized, largest[quantized], concentration.delta, accuracy
            )
    return found


_NO_RANGE = (
    "No sample can bound the mean of an unbounded error. Give target_range=, or read the bounds on "
    "quantiles."
)


def certify_predictor(
    predict: Predictor,
    holdout: Dataset | None,
    data: Dataset | None,
    target_range: tuple[ArrayLike, ArrayLike] | None,
    delta: float,
) -> Certificate:
    """Take the hold-out route, with all of ``δ``. `data` is what the model was trained on."""
    if holdout is None:
        raise InputError("Only samples that this model never saw can certify it. Give holdout=.")
    shapes = holdout.x.shape[1:], holdout.y.shape[1:]
    if data is not None and (data.x.shape[1:], data.y.shape[1:]) != shapes:
        raise InputError(f"data is {data!r}, but holdout is {holdout!r}. Give sequences alike.")
    if data is None:
        caveats = [
            "Nothing records what this model saw. The bounds are void if the hold-out set played "
            "any part in making or choosing it."
        ]
    else:
        caveats = check_is_new(holdout, seen_by(data), NOTHING)
    if holdout.windows:
        caveats.append(WINDOWS)
    if (outputs := predict(holdout.x)).shape != holdout.y.shape:
        raise InputError(
            f"The model's output has shape {outputs.shape}, but the hold-out's targets have "
            f"{holdout.y.shape}. Give data that the model was made for."
        )
    scored, ends, largest = np.ones(shapes[1], bool), None, math.inf
    scored[:-1] = not holdout.one_target  # then only the last token counts, as in a `Problem`
    if target_range is not None:
        known = {"hold-out set": holdout, "training data": data}
        targets = TargetRange.stated(target_range, scored, known)
        ends, largest = targets.ends, targets.largest_error(targets.low, targets.high)
        clipped = np.clip(outputs, targets.low, targets.high)
        changed = (clipped != outputs)[:, scored]
        caveats.append(
            "Every figure is about the model with its outputs clipped to the targets' range, which "
            f"changed {changed.sum():,} of its {changed.size:,} values on the hold-out set. "
            "Clip them when you use it."
        )
        outputs = clipped
    errors, weighted = squared_errors(outputs, holdout.y, scored), holdout_obstacle(holdout)
    if obstacle := weighted or (_NO_RANGE if ends is None else None):
        route = Route(quantity="mse", quantized=True, withheld=obstacle)
    else:
        evidence = Evidence(samples=len(holdout), log_policies=0.0, data=holdout)
        route = mean_route("mse", True, evidence, errors, largest, delta)
    return Certificate(
        delta=delta,
        largest_loss=math.inf,
        largest_base_loss=math.inf,
        routes={"holdout_mse": route},
        caveats=tuple(caveats),
        target_range=ends,
        measured_mse=float(holdout.weights @ errors),
        mean_mse=error_of_mean(holdout, scored),
        measured_on="holdout",
        largest_mse=largest,
        _errors=errors[:0] if weighted else errors,
    )
