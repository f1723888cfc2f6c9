import itertools
import warnings

import numpy as np
import oracles
import pytest

import dro_transformer as dt


def test_the_whole_mdp_in_quantecon_has_the_same_values():
    from quantecon.markov import DiscreteDP, backward_induction

    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 2, 2, 1))
    problem = dt.Problem(
        dt.Dataset(x, y, [1, 2]), dt.ActionSet.sample(4, 1, rng=1), 3, grid=dt.Grid(levels=3)
    )
    one_layer = problem.replace(layers=1)
    states = list(itertools.product(range(3), repeat=4))
    moves, costs = np.zeros((81, 4, 81)), np.zeros(81)
    for number, state in enumerate(states):
        sequences = np.reshape(state, (2, 2, 1)) - 1.0
        for action in range(4):
            moved = np.ravel([oracles.flow(one_layer, [action], tokens) for tokens in sequences])
            moves[number, action, states.index(tuple(np.rint(moved + 1)))] = 1
        pairs = zip(sequences, y, strict=True)
        costs[number] = problem.data.weights @ [
            oracles.loss(problem, s, oracles.snap(problem.grid, t)) for s, t in pairs
        ]
    with warnings.catch_warnings(action="ignore"):  # that only finite horizons work undiscounted
        rewards, _ = backward_induction(DiscreteDP(np.zeros((81, 4)), moves, 1.0), 3, -costs)

    tables = dt.bellman(problem)
    for reached, values, expected in zip(tables.states, tables.values, -rewards, strict=True):
        assert values == pytest.approx([expected[states.index(tuple(s.ravel()))] for s in reached])


@pytest.mark.parametrize("seed", range(10))
def test_the_closed_loop_policy_unrolls_to_the_fixed_weights(seed):
    tables = dt.bellman(oracles.random_problem(seed))
    state, policy = 0, []
    for actions, transitions in zip(tables.closed_loop, tables.transitions, strict=True):
        policy.append(actions[state])
        state = transitions[state, actions[state]]
    assert tuple(policy) == tables.policy
    assert tables.values[-1][state] == pytest.approx(dt.risk(tables.model, tables.problem.data))


def test_tables_too_large_to_hold_are_refused():
    with pytest.raises(dt.InputError, match=r"transitions of layer 2.*solve"):
        dt.bellman(dt.make_task("attention", layers=3, actions=1000).problem)
