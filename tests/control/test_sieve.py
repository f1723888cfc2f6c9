"""The sieve alone, with no good first guess to hide a policy that it loses."""

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer.control.problem import empirical_law
from dro_transformer.layers.actions import weights_at
from dro_transformer.layers.compiled.table import tabulate
from dro_transformer.model.setting import setting_of
from dro_transformer.search.backends.compiled import CompiledBackend
from dro_transformer.search.backends.sieve import sieve
from dro_transformer.search.objective import Objective
from dro_transformer.search.tree import Tree


@pytest.mark.parametrize("seed", range(28))
def test_it_keeps_every_policy_within_the_threshold(seed):
    rng = np.random.default_rng(seed)
    actions = dt.ActionSet.sample(18, 2, rng=rng, scale=rng.choice([0.5, 1, 3]))
    if seed % 3 == 0:
        actions = dt.ActionSet(*(np.round(getattr(actions, name)) for name in "WAbQKV"))
    low = rng.choice([-1.0, -0.25])
    problem = dt.Problem(
        dt.Dataset(*rng.uniform(low, low + 2, (2, 2, 3, 2)), [1, 2]),
        [actions[:6], actions],
        grid=dt.Grid(low, low + 2, [9, 7]),
        beta=[0.0, 0.5, 5.0, 1e9][seed % 4],
        activation=str(rng.choice(["relu", "tanh"])),
        resolution=rng.choice([3, 7]),
        scored=[True, seed % 5 > 0],
    )
    if seed >= 12:
        problem = oracles.extended(problem, seed % 4 * 4 + seed // 4 % 4)
    risks = np.reshape(list(oracles.risks(problem).values()), (6, 18))
    setting = setting_of(problem)
    tree = Tree(Objective(setting, [empirical_law(problem)]), problem.actions, None, 2**24)
    backend = CompiledBackend(tree.objective)
    first = backend.prepare(weights_at(problem.actions[0], range(6)))
    last = tabulate(setting.layer, weights_at(problem.actions[1], range(18)))
    for threshold in np.unique(risks)[:20] + 1e-12:
        passed, lasts, _ = sieve(backend, first, last, tree.root(), threshold)
        assert passed[0, (risks <= threshold).any(axis=1)].all()
        assert lasts[(risks <= threshold).any(axis=0)].all()
    if problem.beta == 0:  # attention is then the plain mean, which the sieve knows exactly
        assert not sieve(backend, first, last, tree.root(), 0.5 * risks.min())[1].all()
