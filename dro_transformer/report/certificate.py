"""A certificate in words and as a table."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from dro_transformer.certificates import Certificate, Route
from dro_transformer.robust import WassersteinBall, ball_record, kind_of

_CLAIMS = {
    "mse": "MSE",
    "shifted_mse": "shifted MSE",
    "risk": "risk",
    "best_risk": "best risk",
    "excess_risk": "excess risk",
    "shifted_risk": "shifted risk",
}
_SAMPLES = {"holdout": "the hold-out set", "training": "the training set"}
_SHARE = 0.9  # of the quantile that is shown
_DIGITS = 4


def certificate_summary(certificate: Certificate) -> list[str]:
    """Say what is proved or estimated of the error in the user's units. The headline is first."""
    lines, failure = [_headline(certificate)], f"except with probability {certificate.delta:g}"
    if certificate.measured_on is not None:
        lines.append(
            f"MSE measured on {_SAMPLES[certificate.measured_on]}: {certificate.measured_mse:.4g}. "
            f"Predicting the mean: {certificate.mean_mse:.4g}."
        )
    if (certificate.measured_mse or 0.0) > certificate.mse_bound:
        lines[-1] += " The bound is lower, since it rests on the more numerous training samples."
    if (limit := certificate.mse_limit) is not None:
        lines[-1] += f" From this many samples, no bound can go much below {limit:.3g}."
    if math.isfinite(quantile := certificate.quantile_bound(_SHARE, shifted=False)):
        lines.append(
            f"{_SHARE:.0%} of new sequences have an MSE <= {format_bound(quantile)}, whatever the "
            f"targets' range, {failure} of its own."
        )
    return lines


def estimated_interval(certificate: Certificate) -> tuple[float, float] | None:
    """Return the interval that stands in for a bound, unless the windows count as independent."""
    return certificate.mse_interval if certificate.dependent else None


def certificate_cell(certificate: Certificate) -> str:
    """Write the headline for a table: the estimate's interval, or the bound on the MSE."""
    if interval := estimated_interval(certificate):
        return "{:.4g} to {:.4g}".format(*interval)
    if certificate.mse_bound >= certificate.largest_mse:
        return "none"
    return format_bound(certificate.mse_bound) + " vacuous" * _no_better_than_mean(certificate)


def certificate_conditions(certificate: Certificate) -> list[str]:
    """Say what a `certificate_cell` assumes, or why there is none."""
    if estimated_interval(certificate):
        return ["The intervals are block-bootstrap estimates."]
    if certificate.dependent or certificate.condition is None:
        return [_headline(certificate)]
    return [
        f"An MSE bound holds if {certificate.condition}. It is vacuous unless it beats "
        f"{certificate.mean_mse:.4g}, the least MSE of any prediction that ignores the input."
    ]


def certificate_table(certificate: Certificate) -> tuple[list[str], list[list[str]]]:
    """Return the columns and one row for each route. `certificate_notes` explains the withheld."""
    reasons = _reasons(certificate)
    rows = [
        [
            name,
            "quantized" if route.quantized else "base",
            _claim(name, route, certificate.ball),
            ""
            if route.bound is None or route.vacuous
            else format_bound(route.bound, route.quantity != "best_risk"),
            _status(route, reasons, certificate.mean_mse),
        ]
        for name, route in certificate.routes.items()
    ]
    return ["route", "model", "claim", "bound", "status"], rows


def certificate_notes(certificate: Certificate) -> list[str]:
    """Return what the table's claims mean, why routes were withheld, and then the caveats."""
    notes = [
        "An MSE is in the data's units. A risk is in the units of the box, against targets clipped "
        "to it. 'Rounded' targets are moved to the grid as well, which can hide most of the error. "
        "A vacuous bound is no better than a constant's error, or than the range of the loss."
    ]
    if certificate.ball is not None:
        notes.append(_describe_shifts(certificate.ball))
    notes += [f"({number}) {text}" for number, text in enumerate(_reasons(certificate), 1)]
    return notes + [f"Caveat: {caveat}" for caveat in certificate.caveats]


def certificate_terms(certificate: Certificate) -> dict[str, str]:
    """Return each open route's terms as one line; of a vacuous one, only what would mend it."""
    lines = {
        name: ", ".join(
            f"{term}={_number(value)}"
            for term, value in route.terms.items()
            if not route.vacuous or term in ("accuracy", "log10_samples_needed")
        )
        for name, route in certificate.routes.items()
    }
    return {name: line for name, line in lines.items() if line}


def format_bound(value: float, upper: bool = True) -> str:
    """Write a bound to a few digits, rounded outwards so that what is printed is still true."""
    if math.isinf(value):
        return "inf"
    context = Context(prec=_DIGITS, rounding=ROUND_CEILING if upper else ROUND_FLOOR)
    return f"{float(context.create_decimal(repr(float(value)))):.{_DIGITS}g}"


def _number(value: float) -> str:
    """Write a count in full, and any other number to a few digits."""
    return str(value) if isinstance(value, int) else f"{value:.{_DIGITS}g}"


def _reasons(certificate: Certificate) -> list[str]:
    """Return the distinct reasons for which routes are withheld, in the order of the routes."""
    return list(dict.fromkeys(r.withheld for r in certificate.routes.values() if r.withheld))


def _no_better_than_mean(certificate: Certificate) -> bool:
    """Tell whether a constant prediction's error, or else the largest error, meets the bound."""
    constant = math.inf if certificate.mean_mse is None else certificate.mean_mse
    return certificate.mse_bound >= min(constant, certificate.largest_mse)


def _headline(certificate: Certificate) -> str:
    """Say in one line what is known of the error on new data, with all that it assumes."""
    if (interval := estimated_interval(certificate)) and certificate.measured_mse is not None:
        low, high = map(math.sqrt, interval)
        return (
            f"Its RMSE on held-out windows is {math.sqrt(certificate.measured_mse):.4g}, with a "
            f"{100 * (1 - certificate.delta):.10g}% block-bootstrap interval of {low:.4g} to "
            f"{high:.4g}. That is an estimate and no guarantee: windows are not independent."
        )
    if certificate.dependent or certificate.condition is None:
        reason = certificate.routes["holdout_mse"].withheld
        return f"No bound on the mean squared error (MSE). {reason}"
    bound, root = format_bound(certificate.mse_bound), math.sqrt(certificate.mse_bound)
    if _no_better_than_mean(certificate):
        return (
            "Vacuous: the best bound on the mean squared error (MSE) on new data is no better than "
            f"a constant's error. It is {bound}, if {certificate.condition}."
        )
    return (
        f"Mean squared error (MSE) on new data <= {bound} (RMSE {format_bound(root)}) in the "
        f"data's units, if {certificate.condition}, except with probability {certificate.delta:g}."
    )


def _describe_shifts(ball: WassersteinBall) -> str:
    """Say which shifts of the true law the routes under shift cover."""
    if ball.shift is not None:
        times = "" if ball.radius == 1 else f"{ball.radius:g} times "
        return (
            f"A shift moves the inputs of the true law by up to {times}"
            f"{ball_record(ball)['shift']} in their own units, in root mean square."
        )
    shifts = (
        f"A shift moves the raw data's true law by up to {ball.radius:g} in the units of the box, "
        f"at order {ball.order} and label weight {ball.label_weight:g}."
    )
    if kind_of(ball).raw:
        return shifts
    return (
        f"{shifts} But the route 'shift' is about the grid's ball, which measures moves after "
        "rounding: a smaller move of raw data can leave it. The support 'continuous' bounds raw "
        "moves more tightly."
    )


def _claim(name: str, route: Route, ball: WassersteinBall | None) -> str:
    """Write which quantity a route bounds and from which side, as in ``risk, rounded <=``."""
    raw = not route.quantized or "mse" in route.quantity
    raw |= name == "shift" and ball is not None and kind_of(ball).raw
    sign = ">=" if route.quantity == "best_risk" else "<="
    return f"{_CLAIMS[route.quantity]}{'' if raw else ', rounded'} {sign}"


def _status(route: Route, reasons: list[str], mean_mse: float | None) -> str:
    """Say whether a route is withheld (by the number of its reason), vacuous, or of use."""
    if route.bound is None:
        return f"withheld ({reasons.index(str(route.withheld)) + 1})"
    if route.vacuous:
        return "vacuous"
    if route.quantity == "mse" and mean_mse is not None:
        return "informative" if route.bound < mean_mse else "vacuous"
    return "not vacuous"
