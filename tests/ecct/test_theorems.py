import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from dro_transformer import ecct
from dro_transformer._support.errors import InputError

REFERENCE = json.loads((Path(__file__).parent / "data" / "ecct_bounds.json").read_text())
TOLERANCE = REFERENCE["about"]["suggested_relative_tolerance"]
CASES = {case["name"]: case for case in REFERENCE["cases"]}
CCSDS = CASES["ccsds_unit_norms_T1"]["inputs"]


def close(text, kind="closed_forms"):
    return None if text is None else pytest.approx(float(text), rel=TOLERANCE[kind], abs=0)


@pytest.mark.parametrize("name", CASES)
def test_reference_values(name):
    inputs, expected = CASES[name]["inputs"], CASES[name]["expected"]
    bounds = {t: ecct.generalization_bound(theorem=t, **inputs) for t in (1, 2, 3, 4)}
    for t in (1, 2, 3):
        assert bounds[t].value == close(expected[f"theorem{t}"])
        assert bounds[t].log_argument == close(expected[f"ln_arg_{t}"])
        assert bounds[t].base == close(expected["base"])
        assert (bounds[t].status == "undefined") == (expected[f"theorem{t}"] is None)
    assert math.exp(bounds[1].log_lambda) == close(expected["Lambda_dense"])
    assert math.exp(bounds[2].log_lambda) == close(expected["Lambda_sparse"])
    assert bounds[3].log_lambda == close(expected["ln_Lambda_T"])
    assert bounds[2].contraction == close(expected["eta"])
    assert bounds[3].contraction == close(expected["eta_T"])
    for key, bound in (("theorem4", bounds[4]), ("theorem4_restricted", bounds[4].restricted)):
        assert bound.value == close(expected[key], "minima")
        assert bound.b_x == close(expected[f"{key}_b_x"], "minimisers")
    assert (bounds[4].complexity == 0) == expected["theorem4_at_edge"]
    assert all(math.isfinite(bound.repaired) for bound in bounds.values())


@pytest.mark.parametrize("seed", range(8))
def test_theorem_4_is_below_every_radius(seed):
    rng = np.random.default_rng(seed)
    norms = dict(zip(("B_V", "B_QK", "B_emb", "w", "rho"), rng.lognormal(size=5), strict=True))
    s = CCSDS | norms | {"T": 1 + seed % 4, "m": 10 ** (2 + seed)}
    least = ecct.generalization_bound(4, **s).value
    for b_x in np.geomspace(1e-5, 1e3, 60):
        tau, rest = b_x / s["B_emb"], ecct.generalization_bound(3, **s | {"b_x": b_x}).value
        tail = s["n"] * stats.norm.sf([tau - 1, tau + 1], scale=s["rho"]).sum()
        assert rest is None or least <= (rest + tail) * (1 + 1e-8)


def test_a_matrix_stands_for_the_sizes():
    matrix = ecct.load_code("CCSDS(128,64)").parity_check.toarray()
    settings = {"parity_check": matrix, "ebn0": 2, "d": 32, "m": 12_800}
    found = [ecct.generalization_bound(t, **settings) for t in (1, 2, 3, 4)]
    assert [round(bound.value, 2) for bound in found] == [48.33, 47.39, 46.00, 50.61]
    assert {bound.status for bound in found} == {"vacuous"}
    assert ecct.generalization_bound(2, P=192, **settings).value == found[0].value


@pytest.mark.parametrize("theorem", [1, 2, 3, 4])
def test_samples_needed_is_the_first_that_suffices(theorem):
    m = ecct.samples_needed(0.5, theorem=theorem, **CCSDS)
    before, at = (ecct.generalization_bound(theorem, **CCSDS | {"m": k}) for k in (m - 1, m))
    assert at.value <= 0.5 < before.value
    assert at.status == "nonvacuous"


def test_samples_needed_skips_the_dip_near_a_log_argument_of_one():
    settings = {"L": 10, "P": 10, "d": 1, "b_o1": 1.0001 / (6 * 20 * 100)}
    dip = ecct.generalization_bound(3, m=400, **settings)
    assert (dip.value < 0.5, dip.status) == (True, "unproved")
    assert ecct.generalization_bound(3, m=800, **settings).value > 0.5
    assert ecct.samples_needed(0.5, **settings) > 800


def test_theorem_3_at_one_layer_is_not_theorem_2():
    s = CCSDS | {"b_o1": 2, "B_V": 3, "B_QK": 5, "w": 7}
    second, third = (ecct.generalization_bound(t, **s).log_argument for t in (2, 3))
    assert second - third == pytest.approx(math.log(3 * 2 * 3 * 5 * 7))


def test_lambda_loses_the_slope_that_the_constants_keep():
    one, two = (CCSDS | {"T": 4, "L_sigma": slope} for slope in (1, 2))
    lambdas = [ecct.generalization_bound(3, **s).log_lambda for s in (one, two)]
    first_layer = [ecct.lipschitz_constants(**s)["W_QK/1"].log_printed for s in (one, two)]
    assert lambdas[0] == pytest.approx(first_layer[0])
    assert np.diff([lambdas, first_layer]).ravel() == pytest.approx([math.log(2), math.log(16)])


def test_covering_numbers_by_hand():
    s = {"L": 4, "P": 1, "d": 1, "u": 2}  # B = 1, b_o2 = 2, and D = 10
    condensed = ecct.log_covering_number(0.5, theorem=1, **s)
    assert condensed == pytest.approx(10 * math.log(1 + 12 * 16 / 0.5))
    deep = ecct.log_covering_number(0.5, T=2, **s)
    assert deep == pytest.approx(16 * math.log(1 + 4 * 5 * (8 * 3) / 0.5))
    # Radius times constant is 8 for each of the 11 entries as printed, and 4 once repaired.
    for form, reach in (("product", 8), ("repaired", 4)):
        found = ecct.log_covering_number(0.5, theorem=2, form=form, **s)
        assert found == pytest.approx(11 * math.log(1 + 12 * reach / 0.5))
    repaired = ecct.generalization_bound(2, m=4, **s)
    assert repaired.repaired == pytest.approx(repaired.base + 12 * math.sqrt(found / 4))


def test_repaired_theorem_4_covers_every_training_word():
    tau = np.linspace(1, 8, 70_001)
    tails = 128 * stats.norm.sf([tau - 1, tau + 1], scale=CCSDS["rho"]).sum(axis=0)
    third = ecct.generalization_bound(
        3, **CCSDS | {"b_x": tau[12_800 * tails <= 0.025][0], "delta": 0.025}
    )
    assert ecct.generalization_bound(4, **CCSDS).repaired == pytest.approx(third.repaired, rel=1e-5)


@pytest.mark.parametrize("m", [12_800, 1_600_000, 10**7, 10**10])
def test_dudley_integral_against_a_grid(m):
    scales = np.geomspace(1e-12, 1, 200_001)
    heights = np.sqrt(10_432 * np.log1p(12 * math.sqrt(32) * 192**2 / scales))
    areas = np.append(
        np.cumsum((np.diff(scales) * (heights[1:] + heights[:-1]) / 2)[::-1])[::-1], 0
    )
    found = ecct.dudley_integral(theorem=1, **CCSDS | {"m": m})
    assert found == pytest.approx((4 * scales + 12 * areas / math.sqrt(m)).min(), rel=1e-6)
    assert (
        ecct.gap_from_rademacher(found, m=m)
        < ecct.generalization_bound(1, **CCSDS | {"m": m}).value
    )


def test_corollary_1_by_hand():
    assert ecct.gap_from_rademacher([0.1, 0.3], m=50, delta=1 / math.e) == pytest.approx(0.3)


@pytest.mark.parametrize("theorem", [1, 2, 3, 4])
def test_a_zero_norm_is_undefined(theorem):
    assert ecct.generalization_bound(theorem, **CCSDS | {"B_V": 0, "T": 2}).value is None
    with pytest.raises(InputError, match="norm is 0"):
        ecct.samples_needed(1, theorem=theorem, **CCSDS | {"B_V": 0})


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"B_V": -1}, "B_V=-1"),
        ({"w": math.nan}, "w=nan"),
        ({"P": 193}, "P=193 is above L=192"),
        ({"delta": 1}, "delta=1"),
        ({"T": 10**9}, "T=1000000000"),
        ({"m": 1.5}, "m=1.5"),
        ({"L": 191}, "n \\+ r = 192"),
        ({"rho": None}, "needs rho"),
        ({"Bv": 1}, "'Bv' is unknown.*B_V"),
        ({"theorem": 5}, "theorem=5"),
        ({"parity_check": [[1, 1]]}, "parity_check has n=2"),
        ({"ebn0": 2}, "ebn0 needs parity_check"),
    ],
)
def test_bad_settings(change, fault):
    with pytest.raises(InputError, match=fault):
        ecct.generalization_bound(**{"theorem": 4} | CCSDS | change)
