"""A certificate in words and as a table."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from dro_transformer.bounds.certificates import Certificate, Route

_CLAIMS = {
    "risk": "risk <=",
    "best_risk": "best risk >=",
    "excess_risk": "excess risk <=",
    "shifted_risk": "shifted risk <=",
}
_DIGITS = 4


def certificate_headline(certificate: Certificate) -> str:
    """Say in one sentence what is proved about the risk."""
    bound = format_bound(certificate.risk_bound)
    if certificate.vacuous:
        return f"Vacuous: no route proves more than that the loss is at most {bound}."
    return (
        f"True risk <= {bound}, except with probability {certificate.delta:g}. "
        f"No sample has a loss above {format_bound(certificate.largest_loss)}."
    )


def certificate_table(certificate: Certificate) -> tuple[list[str], list[list[str]]]:
    """Return the columns and one row for each route. `certificate_notes` explains the withheld."""
    reasons = _reasons(certificate)
    rows = [
        [
            name,
            "quantized" if route.quantized else "base",
            _CLAIMS[route.quantity],
            "" if route.bound is None else format_bound(route.bound, route.quantity != "best_risk"),
            _status(route, reasons),
        ]
        for name, route in certificate.routes.items()
    ]
    return ["route", "model", "claim", "bound", "status"], rows


def certificate_notes(certificate: Certificate) -> list[str]:
    """Return the numbered reasons for which routes were withheld, and then the caveats."""
    reasons = [f"({number}) {text}" for number, text in enumerate(_reasons(certificate), 1)]
    return reasons + [f"Caveat: {caveat}" for caveat in certificate.caveats]


def certificate_terms(certificate: Certificate) -> dict[str, str]:
    """Return the terms of each route that was not withheld, as one line."""
    return {
        name: ", ".join(f"{term}={_number(value)}" for term, value in route.terms.items())
        for name, route in certificate.routes.items()
        if route.terms
    }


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


def _status(route: Route, reasons: list[str]) -> str:
    if route.withheld:
        return f"withheld ({reasons.index(route.withheld) + 1})"
    return "vacuous" if route.vacuous else "informative"
