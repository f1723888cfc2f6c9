import numpy as np
import pytest

from dro_transformer._support import Budget
from dro_transformer.refinement.quadratic import CertifiedDescent, Proposal, Samples


@pytest.mark.parametrize(
    ("tokens", "first_scored", "causal"), [(4, 0, True), (4, 2, False), (70, 3, True)]
)
def test_the_gradient_of_the_bound_equals_a_finite_difference(tokens, first_scored, causal):
    rng = np.random.default_rng(0)
    samples = Samples(*rng.normal(size=(2, tokens, 2, 6)), np.full(6, 1 / 6))
    scored = np.outer(np.arange(tokens) >= first_scored, [True, True])
    descent = CertifiedDescent(samples, np.array([0.3, 0.1]), scored, causal, 2.0 * tokens)
    linear = np.tril(rng.normal(size=(2 * tokens, 2 * tokens))) / tokens, np.zeros(2 * tokens)
    point = descent.point(Proposal(descent.random_layers(rng), *linear))
    point = descent.with_multipliers(point, 3, Budget())
    step = 1e-6 * rng.normal(size=len(point))
    difference = (descent.objective(point + step)[0] - descent.objective(point - step)[0]) / 2
    assert descent.objective(point)[1] @ step == pytest.approx(difference, rel=1e-4)
