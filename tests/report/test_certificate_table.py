import math

import pytest

import dro_transformer as dt
from dro_transformer.report.text.certificate import (
    certificate_notes,
    certificate_table,
    format_bound,
)


@pytest.mark.parametrize(
    ("value", "upper", "lower"),
    [(0.123411, "0.1235", "0.1234"), (0.5, "0.5", "0.5"), (math.inf, "inf", "inf")],
)
def test_a_printed_bound_is_still_true(value, upper, lower):
    assert (format_bound(value), format_bound(value, upper=False)) == (upper, lower)


def test_every_route_has_a_row_and_a_withheld_one_points_to_its_reason():
    certificate = dt.certify(dt.solve(dt.make_task("attention", actions=3).problem))
    status = {row[0]: row[-1] for row in certificate_table(certificate)[1]}
    assert list(status) == list(certificate.routes)
    assert (status["theorem_3.5"], status["holdout"]) == ("vacuous", "withheld (1)")
    assert certificate_notes(certificate)[0] == f"(1) {certificate.routes['holdout'].withheld}"
