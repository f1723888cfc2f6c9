"""`certify`: from a trained model, ours or any other, to a certificate."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Budget,
    Floats,
    InputError,
    ProgressCallback,
    instance_of,
    probability,
    real_number,
)
from dro_transformer.certificates.assumptions import (
    DEPENDENT,
    Hypotheses,
    TargetRange,
    check_empirical,
    check_training_data,
    empirical_search,
    holdout_obstacle,
)
from dro_transformer.certificates.certificate import Certificate, Route
from dro_transformer.certificates.confidence import Evidence, block_bootstrap
from dro_transformer.certificates.routes import Prover
from dro_transformer.control import Solution
from dro_transformer.data import NOTHING, Dataset, by_names, check_is_new, seen_by
from dro_transformer.model import (
    Predictor,
    Transformer,
    as_predictor,
    error_of_mean,
    network_of,
    scored_entries,
    setting_of,
    squared_errors,
    steered_by,
    trained_on,
)
from dro_transformer.robust import WassersteinBall, largest_moves

_LEAST_DELTA = 1e-300  # so that no share of it underflows
_LEAST_ERROR = 1e-150  # squares of smaller errors underflow, and a bound on them would read 0
_NO_RANGE = (
    "No sample can bound the mean of an unbounded error. Give target_range=, or read the bounds on "
    "quantiles."
)


def certify(
    subject: object,
    *,
    delta: float = 0.05,
    assume_fixed: bool = False,
    assume_independent: bool = False,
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
    assume_independent : bool
        Vouch that the samples are independent draws. Without this, windows of a series get an
        estimate and no bound, and rows that look like copies count once.
    holdout : Dataset, optional
        Independent samples that played no part in making the model. They certify any model.
        Their columns are matched to the model's by name.
    target_range : (low, high), optional
        Numbers, or arrays of shape (dim,), between which every possible target lies. A bound on
        the mean squared error is true only if they do. By default a `Transformer`'s own range,
        with a margin if that was fitted to the data. With a linear path, the bounds are about
        predictions clipped to this range; by default they assume that no error exceeds half of it.
    ball : WassersteinBall, optional
        The shifts of the true law to certify. By default the ball of training; radius 0 skips this
        route, which costs one attack. All but its radius must be fixed without the samples. For
        the ball of a shift, or with a linear path, the radius must not depend on `holdout` either.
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
        Seconds. Less time gives a looser bound under shift, which is still true.
    threads : int, optional
        For the attack under shift. By default, one per core.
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
    budget = Budget(time_limit=time_limit, threads=threads, progress=progress)
    delta = probability(delta, "delta")
    if delta < _LEAST_DELTA:
        raise InputError(f"delta={delta!r} is too small to split. Give at least {_LEAST_DELTA:g}.")
    if accuracy is not None:
        accuracy = real_number(accuracy, "accuracy", positive=True)
    holdout = None if holdout is None else instance_of(holdout, "holdout", Dataset)
    data = None if data is None else instance_of(data, "data", Dataset)
    ball = None if ball is None else instance_of(ball, "ball", WassersteinBall)
    if isinstance(fitted := getattr(subject, "model_", None), Transformer):  # our own estimator
        subject = getattr(subject, "solution_", fitted)
    if not isinstance(subject, Solution | Transformer):
        predict = as_predictor(subject, None if holdout is None else holdout.input_names)
        if (ball and ball.radius) or empirical is not None:
            raise InputError(
                "Only a Transformer has the routes that ball= and empirical= are for. Leave them "
                "out. For any model's worst case over a list of scenarios, call worst_case."
            )
        return _certify_predictor(predict, holdout, data, target_range, delta, assume_independent)

    model = searched = _model_of(subject, "subject")
    holdout, data = (None if one is None else _matched(one, model) for one in (holdout, data))
    if data is not None:
        check_training_data(model, data)
    if isinstance(subject, Solution):
        data = subject.problem.data
    if empirical is not None:
        check_empirical(model, searched := _model_of(empirical, "empirical"))
    samples = {"hold-out set": holdout, "training data": data}
    if target_range is None:
        targets = TargetRange.of_model(model, samples)
    else:
        scored = scored_entries(setting_of(model))
        targets = TargetRange.stated(target_range, scored, samples, model)
    known = Hypotheses(
        model=model,
        data=data,
        holdout=holdout,
        stated_ball=ball,
        empirical=empirical_search(searched),
        targets=targets,
        assume_fixed=bool(assume_fixed),
        assume_independent=bool(assume_independent),
    )
    return _certify_transformer(known, delta, accuracy, budget)


def _model_of(subject: object, name: str) -> Transformer:
    """Return the model that the argument `name` is or holds."""
    if isinstance(subject, Solution):
        return subject.model
    if isinstance(subject, Transformer):
        return subject
    raise TypeError(
        f"{name} must be a Solution or a Transformer, but it is a {type(subject).__name__}."
    )


def _matched(data: Dataset, model: Transformer) -> Dataset:
    """Return data with its columns in the model's order, or refuse other columns or shapes."""
    data, setting = by_names(data, model.input_names, model.target_names), setting_of(model)
    setting.inputs.check_shape(data.x)
    setting.targets.check_shape(data.y)
    return data


def _certify_transformer(
    known: Hypotheses, delta: float, accuracy: float | None, budget: Budget
) -> Certificate:
    """Check the hold-out set, take every route, and measure the error."""
    model, holdout, targets = known.model, known.holdout, known.targets
    provenance, vouched = model.provenance, known.assume_independent
    caveats = _independence_caveats(known.windows, vouched) + known.caveats()
    if holdout is not None:
        caveats += check_is_new(holdout, trained_on(provenance), steered_by(provenance), vouched)
        caveats += _copy_caveats(known.on_holdout)
    routes = Prover(known, delta, accuracy, budget).prove_all()
    covered = any(route.bound is not None for name, route in routes.items() if "shift" in name)
    ball = known.ball if covered else None
    fields: dict[str, Any] = {}
    if not (known.refutation or known.dependent_samples):
        fields |= _range_fields(targets, clipped=model.linear is not None)
    if holdout is not None:
        errors = np.asarray(known.losses(holdout, "mse", True))
        fields |= _holdout_fields(known.on_holdout, errors, known.windows, delta)
    elif not known.unrecorded_error:
        found = known.losses(known.data, "mse", True)
        measured = found if known.data is None else known.data.weights @ found
        fields |= {"measured_mse": float(measured), "measured_on": "training"}
    return Certificate(
        delta=delta,
        largest_loss=known.largest_loss[True],
        largest_base_loss=known.largest_loss[False],
        largest_mse=known.largest_mse[True],
        largest_base_mse=known.largest_mse[False],
        mean_mse=known.mean_mse,
        dependent=bool(known.dependent_samples),
        ball=ball,
        routes=routes,
        caveats=(*caveats, *(known.shift_caveats(ball) if ball else ())),
        _shifted_errors=_shifted_errors(known),
        **fields,
    )


def _shifted_errors(known: Hypotheses) -> tuple[Floats, ...] | None:
    """Bound each hold-out error when every reading is off by at most the size of the shift.

    Return None if no ball is named, and no errors if the ball is not a shift's.
    """
    model, ball, holdout = known.model, known.ball, known.holdout
    if ball is None or ball.radius == 0:
        return None
    if ball.shift is None or holdout is None or known.dependent_samples or known.no_holdout:
        return ()
    errors = abs(network_of(model).predict(holdout.x, quiet=True) - holdout.y)
    widened = squared_errors(errors, -largest_moves(model, ball), known.targets.scored)
    return known.on_holdout.readings(widened)


def _certify_predictor(
    predict: Predictor,
    holdout: Dataset | None,
    data: Dataset | None,
    target_range: tuple[ArrayLike, ArrayLike] | None,
    delta: float,
    vouched: bool,
) -> Certificate:
    """Take the hold-out route for any model, with all of ``δ``. It was trained on `data`."""
    if holdout is None:
        raise InputError("Only samples that this model never saw can certify it. Give holdout=.")
    windows = holdout.windows or (data is not None and data.windows)
    caveats = _independence_caveats(windows, vouched)
    if data is None:
        caveats.append(
            "Nothing records what this model saw. The bounds are void if the hold-out set played "
            "any part in making or choosing it."
        )
    else:
        holdout = by_names(holdout, data.input_names, data.target_names)
        if (data.x.shape[1:], data.y.shape[1:]) != (holdout.x.shape[1:], holdout.y.shape[1:]):
            raise InputError(f"data is {data!r}, but holdout is {holdout!r}. Give sequences alike.")
        caveats += check_is_new(holdout, seen_by(data), NOTHING, vouched)
    if (outputs := predict(holdout.x)).shape != holdout.y.shape:
        raise InputError(
            f"The model's output has shape {outputs.shape}, but the hold-out's targets have "
            f"{holdout.y.shape}. Give data that the model was made for."
        )
    if 0 < max(abs(outputs).max(), abs(holdout.y).max()) < _LEAST_ERROR:
        raise InputError(
            "The targets are too small for a float to hold their squares. Rescale them."
        )
    evidence = Evidence(samples=len(holdout), data=holdout, vouched=vouched)
    caveats += _copy_caveats(evidence)
    scored = np.ones(holdout.y.shape[1:], bool)
    scored[:-1] = not holdout.one_target  # then only the last token counts, as in a `Problem`
    dependent, largest, fields = windows and not vouched, math.inf, {}
    if target_range is not None and not dependent:
        known = {"hold-out set": holdout, "training data": data}
        targets = TargetRange.stated(target_range, scored, known)
        largest = targets.largest_error(targets.low, targets.high)
        fields = _range_fields(targets, clipped=True)
        clipped = np.clip(outputs, targets.low, targets.high)
        changed, outputs = (clipped != outputs)[:, scored], clipped
        caveats.append(
            "Every figure is about the model with its outputs clipped to the targets' range, which "
            f"changed {changed.sum():,} of its {changed.size:,} values on the hold-out set. "
            "Clip them when you use it."
        )
    errors, constant = squared_errors(outputs, holdout.y, scored), error_of_mean(holdout, scored)
    obstacle = DEPENDENT if dependent else holdout_obstacle(holdout)
    if obstacle or target_range is None:
        route = Route(quantity="mse", quantized=True, withheld=obstacle or _NO_RANGE)
    else:
        bound = evidence.upper_limit(errors, largest, delta)
        terms = {"empirical_mse": float(errors.mean()), "largest_mse": largest}
        terms |= evidence.terms(delta)
        route = Route(
            quantity="mse", quantized=True, bound=bound, vacuous=bound >= constant, terms=terms
        )
    return Certificate(
        delta=delta,
        largest_loss=math.inf,
        largest_base_loss=math.inf,
        largest_mse=largest,
        mean_mse=constant,
        dependent=dependent,
        routes={"holdout_mse": route},
        caveats=tuple(caveats),
        **fields,
        **_holdout_fields(evidence, errors, windows, delta),
    )


def _range_fields(targets: TargetRange, clipped: bool) -> dict[str, Any]:
    """Return the fields of a `Certificate` that say which range its bounds rest on."""
    condition = targets.condition(clipped)
    return {"target_range": targets.ends, "condition": condition, "range_guessed": targets.guessed}


def _holdout_fields(
    evidence: Evidence, errors: Floats, windows: bool, delta: float
) -> dict[str, Any]:
    """Return the fields of a `Certificate` that the hold-out set's errors give directly."""
    holdout = evidence.data
    assert holdout is not None
    independent = (evidence.vouched or not windows) and not holdout_obstacle(holdout)
    return {
        "measured_mse": float(holdout.weights @ errors),
        "measured_on": "holdout",
        "mse_interval": block_bootstrap(errors, holdout, delta) if windows else None,
        "_errors": evidence.readings(errors) if independent else (),
    }


def _independence_caveats(windows: bool, vouched: bool) -> list[str]:
    """Say that the samples are windows of a series, if they are, and what follows from that."""
    if windows and vouched:
        return [
            "You vouched, with assume_independent, that these windows of one series are "
            "independent. If they are not, least of all if they overlap, the bounds are void."
        ]
    return [DEPENDENT] if windows else []


def _copy_caveats(evidence: Evidence) -> list[str]:
    """Say how many hold-out samples look like copies of others, if any do."""
    if evidence.originals is None or (evidence.data is not None and evidence.data.windows):
        return []
    return [
        f"{evidence.samples - len(evidence.originals):,} of the {evidence.samples:,} hold-out "
        "samples look like copies of others, so they narrow no bound. If they are separate draws, "
        "say so with assume_independent=True."
    ]
