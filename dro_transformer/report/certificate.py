"""A certificate in words and as a table."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from dro_transformer.certificates import Certificate, Route, describe_range
from dro_transformer.robust import WassersteinBall, kind_of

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
    """Say what is proved about the error in the user's units, beside what was measured."""
    lines, failure = [_headline(certificate)], f"except with probability {certificate.delta:g}"
    if certificate.measured_on is not None:
        lines.append(
            f"Measured on {_SAMPLES[certificate.measured_on]}: {certificate.measured_mse:.4g}. "
            f"Predicting the mean: {certificate.mean_mse:.4g}."
        )
    if (certificate.measured_mse or 0.0) > certificate.mse_bound:
        lines[-1] += " The bound is lower, since it rests on the more numerous training samples."
    if (limit := certificate.mse_limit) is not None:
        if not certificate.informative:
            lines[-1] += " The bound does not beat the mean, so it is uninformative."
        lines[-1] += f" From this many samples, no bound can go much below {limit:.3g}."
    if math.isfinite(quantile := certificate.quantile_bound(_SHARE)):
        lines.append(
            f"{_SHARE:.0%} of new sequences have an MSE <= {format_bound(quantile)}, whatever the "
            f"targets' range, {failure} of its own."
        )
    return lines


def certificate_cell(certificate: Certificate) -> str:
    """Write the headline for a table."""
    if certificate.mse_bound >= certificate.largest_mse:
        return "none"
    return format_bound(certificate.mse_bound) + " uninformative" * (not certificate.informative)


def certificate_conditions(certificate: Certificate) -> list[str]:
    """Say what a `certificate_cell` assumes, or why there is none."""
    if certificate.target_range is None:
        return [_headline(certificate)]
    return [
        f"An MSE bound holds if all targets lie in {describe_range(*certificate.target_range)}. It "
        f"is uninformative unless it beats {certificate.mean_mse:.4g}, the least MSE of any "
        "prediction that ignores the input."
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
        "A vacuous bound is no better than the range of the loss."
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
    return str(value) if isinstance(value, int) else f"{value:.{_DIGITS}g}"


def _reasons(certificate: Certificate) -> list[str]:
    return list(dict.fromkeys(r.withheld for r in certificate.routes.values() if r.withheld))


def _headline(certificate: Certificate) -> str:
    if certificate.target_range is None:
        reason = certificate.routes["holdout_mse"].withheld
        return f"No bound on the mean squared error (MSE). {reason}"
    bound, ends = format_bound(certificate.mse_bound), describe_range(*certificate.target_range)
    if certificate.mse_bound >= certificate.largest_mse:
        return (
            "Vacuous: no route proves more about the mean squared error (MSE) than that it is at "
            f"most {bound}, if all targets lie in {ends}."
        )
    return (
        f"Mean squared error (MSE) on new data <= {bound} in the data's units, if all targets lie "
        f"in {ends}, except with probability {certificate.delta:g}."
    )


def _describe_shifts(ball: WassersteinBall) -> str:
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
    raw = not route.quantized or "mse" in route.quantity
    raw |= name == "shift" and ball is not None and kind_of(ball).raw
    sign = ">=" if route.quantity == "best_risk" else "<="
    return f"{_CLAIMS[route.quantity]}{'' if raw else ', rounded'} {sign}"


def _status(route: Route, reasons: list[str], mean_mse: float | None) -> str:
    if route.bound is None:
        return f"withheld ({reasons.index(str(route.withheld)) + 1})"
    if route.vacuous:
        return "vacuous"
    if route.quantity == "mse" and mean_mse is not None:
        return "informative" if route.bound < mean_mse else "uninformative"
    return "not vacuous"
