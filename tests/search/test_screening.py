"""Screening alone, with no good first guess to hide a policy that it loses."""

import numpy as np
import oracles
import pytest

import dro_transformer as dt
from dro_transformer.control.problem import empirical_law
from dro_transformer.layers.actions import weights_at
from dro_transformer.layers.compiled import tabulate
from dro_transformer.model.setting import setting_of
from dro_transformer.search.kernels import CompiledBackend
from dro_transformer.search.objective import Objective
from dro_transformer.search.screening import screen
from dro_transformer.search.tree import Tree


@pytest.mark.parametrize("seed", range(28))
def test_it_keeps_every_policy_within_the_threshold(seed):
    rng = np.random.default_rng(seed)
    actions = dt.ActionSet.sample(18, 2, rng=rng, scale=rng.choice([0.5, 1, 3]))
    if seed % 3 == 0:
        actions = dt.ActionSet(*(np.round(getattr(actions, name)) for name in "WAbQKV"))
    averages = dt.ActionSet(V=rng.uniform(-2, 2, (3, 2, 2)))  # which leave equal tokens
    low = rng.choice([-1.0, -0.25])
    problem = dt.Problem(
        dt.Dataset(*rng.uniform(low, low + 2, (2, 2, 3, 2)), [1, 2]),
        [actions[:3] + averages, actions],
        grid=dt.Grid(low, low + 2, [9, 7] if seed % 2 else 150),
        beta=[0.0, 0.5, 5.0, 1e9, 2.0][seed % 5],
        activation=str(rng.choice(["relu", "tanh"])),
        resolution=rng.choice([3, 7]),
        scored=[True, seed % 7 > 0],
    )
    if seed >= 12:
        problem = oracles.extended(problem, seed % 4 * 4 + seed // 4 % 4)
    risks = np.reshape(list(oracles.risks(problem).values()), (6, 18))
    setting = setting_of(problem)
    tree = Tree(Objective(setting, [empirical_law(problem)]), problem.actions, None, 2**24)
    backend = CompiledBackend(tree.objective)
    first = backend.prepare(weights_at(problem.actions[0], range(6)))
    last = tabulate(setting.layer, weights_at(problem.actions[1], range(18)))

    def passed(threshold):
        bits, _ = screen(backend, first, last, tree.root(), threshold)
        return np.unpackbits(bits[0], axis=1, count=18)

    for threshold in np.unique(risks) + 1e-12:
        assert passed(threshold)[risks <= threshold].all()
    if problem.beta == 0:  # attention is then the plain mean, which screening knows exactly
        assert not passed(0.5 * risks.min()).any()
