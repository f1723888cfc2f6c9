import math
from dataclasses import replace

import numpy as np
import pytest

import dro_transformer as dt
from dro_transformer.data import marked
from dro_transformer.report.certificate import (
    certificate_notes,
    certificate_summary,
    certificate_table,
    certificate_terms,
    format_bound,
)
from dro_transformer.report.tables import risk_table
from dro_transformer.report.text import describe_outcome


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
    assert certificate_notes(certificate)[1] == f"(1) {certificate.routes['holdout'].withheld}"


def noise(samples, seed):
    rng = np.random.default_rng(seed)
    return dt.Dataset(
        rng.uniform(-1, 1, (samples, 2, 1)), rng.uniform(-0.45, 0.45, (samples, 2, 1))
    )


def problem_of(origin="fixed"):
    actions = marked(dt.ActionSet.sample(4, dim=1, rng=0, scale=0.1), origin)
    return dt.Problem(noise(30, 0), actions, 1, grid=dt.Grid(levels=3))


def test_the_headline_is_the_raw_error_and_a_vacuous_bound_shows_no_number():
    certificate = dt.certify(dt.solve(problem_of()), holdout=noise(2000, 1))
    headline, measured, quantile = certificate_summary(certificate)
    assert headline.startswith("Vacuous")  # on noise, no model beats the mean
    assert format_bound(certificate.mse_bound) in headline
    assert "if all targets lie in [-1, 1]" in headline
    for part in (f"{certificate.measured_mse:.4g}", f"{certificate.mean_mse:.4g}"):
        assert part in measured
    assert quantile.startswith("90% of new sequences")
    rows = {row[0]: row[2:] for row in certificate_table(certificate)[1]}
    assert rows["holdout"][0] == "risk, rounded <="
    assert rows["theorem_3.5"][1:] == ["", "vacuous"]
    assert "statistical" not in certificate_terms(certificate)["theorem_3.5"]


@pytest.mark.parametrize("status", ["optimal", "time_limit"])
def test_weights_that_the_data_proposed_are_not_called_optimal(status):
    solution = replace(dt.solve(problem_of("chosen")), status=status, lower_bound=-0.777)
    (text,) = describe_outcome(solution, dt.WassersteinBall(0))
    assert "Nothing is proved of other weights" in text
    assert not any(part in text for part in ("optimal", "least", "777"))
    assert "among 4 policies proposed from the data" in repr(solution)


def test_one_model_has_one_bracket():
    comparison = dt.compare(problem_of(), [dt.WassersteinBall(0)])
    (result,) = comparison.results
    stopped = replace(result.solution, status="time_limit", lower_bound=-1.0)
    table = risk_table(replace(comparison, rows=(replace(result, solution=stopped),)))
    assert table.rows[0][2] == table.rows[0][3] == f"{result.solution.value:.4f}"
