"""From a trained model to a certificate."""

from dataclasses import asdict, replace

import numpy as np

from dro_transformer._support import (
    InputError,
    Options,
    ProgressCallback,
    instance_of,
    probability,
    real_number,
)
from dro_transformer.bounds.certificates import routes
from dro_transformer.bounds.certificates.assumptions import (
    check_empirical,
    check_holdout,
    check_training_data,
    empirical_search,
    model_caveats,
)
from dro_transformer.bounds.certificates.certificate import Certificate, Route
from dro_transformer.bounds.certificates.hypotheses import Hypotheses
from dro_transformer.bounds.certificates.shift import SHIFT_ROUTES, shift_routes
from dro_transformer.bounds.constants.loss_range import largest_model_loss
from dro_transformer.bounds.constants.paper import (
    NO_LATTICE,
    Concentration,
    excess_bound,
    theorem_number,
)
from dro_transformer.control import Solution
from dro_transformer.data import Dataset
from dro_transformer.model import Transformer, setting_of
from dro_transformer.robust import WassersteinBall
from dro_transformer.search import Run

_SUFFIXES = {True: "", False: "_base"}  # of a route's name, by whether its model is quantized
_LEAST_DELTA = 1e-300  # so that no share of it underflows


def certify(
    subject: Solution | Transformer,
    *,
    delta: float = 0.05,
    assume_fixed: bool = False,
    holdout: Dataset | None = None,
    ball: WassersteinBall | None = None,
    data: Dataset | None = None,
    empirical: Solution | Transformer | None = None,
    accuracy: float | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> Certificate:
    """Bound a model's risk on new data by every route whose assumptions its provenance meets.

    All bounds hold together with probability ``1 - delta``. Half of `delta` goes in equal shares to
    the finite-class and hold-out routes that are open, and a tenth to each of five other events.

    Parameters
    ----------
    subject : Solution or Transformer
        A model may have been saved and loaded.
    delta : float
        The probability, over the draw of the samples, that some bound fails.
    assume_fixed : bool
        Vouch that actions given as arrays were fixed without the data.
    holdout : Dataset, optional
        Independent samples that played no part in making the model. They certify any model.
    ball : WassersteinBall, optional
        The shifts of the true law to certify. By default the ball of training; radius 0 skips this
        route, which costs one attack. All but its radius must be fixed without the samples.
    data : Dataset, optional
        The training samples, which a model alone needs for the route under shift, or if no search
        chose it. A solution holds them.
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

    Raises
    ------
    InputError
        If `holdout` has another shape than the model takes, or holds copies of samples that it saw.

    Examples
    --------
    >>> import dro_transformer as dt
    >>> task = dt.make_task("attention", samples=1000, actions=10)
    >>> certificate = dt.certify(dt.solve(task.problem))
    >>> certificate.vacuous, certificate.routes["theorem_3.5"].vacuous
    (False, True)
    """
    delta = probability(delta, "delta")
    if delta < _LEAST_DELTA:
        raise InputError(f"delta={delta!r} is too small to split. Give at least {_LEAST_DELTA:g}.")
    if accuracy is not None:
        accuracy = real_number(accuracy, "accuracy", positive=True)
    run = Run(Options(time_limit=time_limit, threads=threads, progress=progress))
    model = _model_of(subject, "subject")
    if data is not None:
        check_training_data(model, instance_of(data, "data", Dataset))
    searched = model
    if empirical is not None:
        check_empirical(model, searched := _model_of(empirical, "empirical"))
    caveats = []
    if holdout is not None:
        caveats = check_holdout(model, instance_of(holdout, "holdout", Dataset))
    known = Hypotheses(
        model=model,
        data=subject.problem.data if isinstance(subject, Solution) else data,
        holdout=None if holdout is None else _clipped(holdout, model),
        ball=None if ball is None else instance_of(ball, "ball", WassersteinBall),
        empirical=empirical_search(searched),
        assume_fixed=bool(assume_fixed),
    )
    shares = known.shares(delta)
    largest = {quantized: largest_model_loss(model, quantized) for quantized in _SUFFIXES}
    paper = _paper_routes(known, shares, largest, accuracy)
    sampled = _sampled_routes(known, shares, largest)
    certificate = Certificate(
        delta=delta,
        largest_loss=largest[True],
        largest_base_loss=largest[False],
        routes=sampled | paper,
        caveats=(*model_caveats(model.provenance, holdout, known.assume_fixed), *caveats),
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


def _clipped(data: Dataset, model: Transformer) -> Dataset:
    """Clip data to the model's range once, so that a caveat stands for all later warnings."""
    inputs, targets = setting_of(model).inputs, setting_of(model).targets
    x, y = np.clip(data.x, inputs.low, inputs.high), np.clip(data.y, targets.low, targets.high)
    return Dataset(x, y, data.weights)


def _sampled_routes(
    known: Hypotheses, shares: dict[str, float], largest: dict[bool, float]
) -> dict[str, Route]:
    found: dict[str, Route] = {}
    for kind in ("finite_class", "holdout"):
        for quantized, suffix in _SUFFIXES.items():
            if obstacle := known.obstacles[name := kind + suffix]:
                found[name] = Route(quantity="risk", quantized=quantized, withheld=obstacle)
            else:
                evidence = known.on_holdout if kind == "holdout" else known.on_training
                found[name] = routes.risk_route(
                    evidence, quantized, largest[quantized], shares[name]
                )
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
            name: Route(quantity="shifted_risk", quantized=quantized, withheld=obstacle)
            for name, quantized in SHIFT_ROUTES.items()
        }
    assert known.shift_ball is not None
    delta = shares["shift"]
    return shift_routes(known.model, known.shift_ball, known.shift_evidence(delta), delta, run)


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
