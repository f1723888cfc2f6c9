"""With beta aimed at a border between levels, a lattice's search still equals brute force."""

import numpy as np
import pytest
from scipy.optimize import brentq

import dro_transformer as dt
from dro_transformer._support import Budget
from dro_transformer.control import empirical_law
from dro_transformer.layers import Layer, weights_at, with_dim
from dro_transformer.search import search, tree

pytestmark = pytest.mark.usefixtures("as_if_large")

GRID = with_dim(dt.Grid(), 1)
LATTICE = dt.ActionSet.lattice(4, 1, hidden=1)
EVERY = weights_at(LATTICE, range(len(LATTICE))).map(lambda weight: weight[:, None])
IDENTITY = dt.ActionSet(W=[[[1, -1]]], A=[[[1], [-1]]])


def layer(beta):
    return Layer(GRID, np.full(3, 1 / 3), beta, "relu")


def aimed(seed):
    """Return inputs, a beta, and outputs that only round-off tells from an earlier action's."""
    rng = np.random.default_rng(seed)

    def output(beta, action, less=0.0):
        return layer(beta).unclipped(x, action)[0, 0, 0] - less

    for index in rng.permutation(len(LATTICE)):
        action, x = LATTICE[index], GRID.quantize(rng.uniform(-1, 1, (2, 3, 1)))
        low, high = sorted(output(beta, action) for beta in (0.5, 3.0))
        border = (np.floor(5 * (low + high)) + 0.5 - 1e-9) / 10
        if max(low, -1) < border < min(high, 1):
            beta = brentq(output, 0.5, 3.0, (action, border), xtol=1e-18, rtol=1e-15)
            unrounded = layer(beta).unclipped(x, EVERY)
            equal = np.flatnonzero(abs(unrounded - unrounded[index]).max(axis=(1, 2, 3)) < 1e-13)
            outputs = layer(beta)(x, EVERY.map(lambda weight, equal=equal: weight[equal]))
            if others := [y for y in outputs if (y != outputs[0]).any()]:
                return x, beta, others[0]
    raise AssertionError("no beta was found")


@pytest.fixture(scope="module", params=range(2))
def case(request):
    x, beta, y = aimed(request.param)
    risks = ((layer(beta)(x, EVERY) - y) ** 2).mean(axis=(1, 2, 3))
    return dt.Problem(dt.Dataset(x, y), LATTICE, 1, beta=beta), risks


@pytest.fixture(params=["numpy", "kernels", "tiles", "rows"])
def device(request, monkeypatch):
    if request.param in ("tiles", "rows"):
        monkeypatch.setattr(tree, "_TILED_ACTIONS", 0)
        monkeypatch.setattr(tree, "_SHARING", 0)
    if request.param == "rows":
        monkeypatch.setattr(tree, "factors_of", lambda *_: None)
    return "numpy" if request.param == "numpy" else None


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 1), (1, 1), (0, 2)])
def test_the_first_optimum_is_found_at_any_depth(case, device, before, after):
    problem, risks = case
    sets = [IDENTITY] * before + [LATTICE] + [IDENTITY] * after
    solution = dt.solve(problem.replace(actions=sets), device=device)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(0, abs=1e-12))
    assert solution.policy[before] == np.argmax(risks < 1e-12)


def test_the_next_value_is_found(case, device):
    """`stable_radius` rests on it."""
    problem, risks = case
    for above in np.unique(risks.round(12))[:2] + 1e-10:
        found = search(problem, [empirical_law(problem)], Budget(device=device), above=above)
        assert found.lower_bound == pytest.approx(risks[risks > above].min(), abs=1e-12)


def test_a_checkpoint_keeps_the_proof_over_all_actions(case, tmp_path):
    first = dt.solve(case[0], checkpoint=tmp_path / "run.npz")
    again = dt.solve(case[0], checkpoint=tmp_path / "run.npz", time_limit=0)
    assert (again.status, again.policy) == ("optimal", first.policy)
