"""The finite MDP and its Bellman recursion, written out.

A state is the tuple of all samples' quantized measures. One action moves them all, and the only
cost is terminal::

    C_T(s) = Σ_k w_k W_λ(s_k, ν_k)²        C_t(s) = min_U C_(t+1)(Φ(s, U))

This is the readable statement of the method. `solve` finds the same policy far faster.
"""

import time
from dataclasses import dataclass, field

import numpy as np

from dro_transformer._support import Floats, Ints, Levels, format_count, instance_of, require_memory
from dro_transformer.control.problem import (
    Outcome,
    Policy,
    Problem,
    Solution,
    empirical_law,
    make_solution,
)
from dro_transformer.layers import from_levels, to_levels, weights_at
from dro_transformer.model import setting_of

_MAX_TABLE_BYTES = 2**28
_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False, kw_only=True)
class BellmanSolution(Solution):
    """A `Solution` with the tables of the MDP, over the states reachable from the data.

    Attributes
    ----------
    states : tuple of ndarray, each of shape (states, samples, tokens, dim)
        For ``t = 0 … T``, the distinct states after ``t`` layers, as grid levels. Level ``k`` is
        the value ``grid.low + k * grid.step``.
    transitions : tuple of ndarray, each of shape (states, actions)
        For ``t < T``, the index in ``states[t + 1]`` to which each action leads.
    values : tuple of ndarray, each of shape (states,)
        The cost-to-go ``C_t``.
    closed_loop : tuple of ndarray, each of shape (states,)
        For ``t < T``, the first optimal action in each state.
    """

    states: tuple[Levels, ...] = field(repr=False)
    transitions: tuple[Ints, ...] = field(repr=False)
    values: tuple[Floats, ...] = field(repr=False)
    closed_loop: tuple[Ints, ...] = field(repr=False)


def bellman(problem: Problem) -> BellmanSolution:
    """Solve the empirical problem by backward induction, and keep every table.

    A layer whose successors would take more than 256 MiB before merging is refused.

    Returns
    -------
    BellmanSolution

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> solution = dt.bellman(problem)
    >>> solution.status, solution.transitions[0].shape
    ('optimal', (1, 30))
    """
    started = time.monotonic()
    setting, law = setting_of(instance_of(problem, "problem", Problem)), empirical_law(problem)
    states, transitions = [to_levels(setting.grid, law.x)[None]], []
    for layer in range(problem.layers):
        successors, transition = _successors(problem, layer, states[-1])
        states.append(successors)
        transitions.append(transition)

    batches = np.array_split(states[-1], -(-states[-1].size // _NUMBERS_AT_ONCE))
    costs = [
        setting.loss(from_levels(setting.grid, batch), law.y) @ law.weights for batch in batches
    ]
    values: list[Floats] = [np.concatenate(costs)]
    closed_loop: list[Ints] = []
    for transition in reversed(transitions):
        choices = values[0][transition]
        values.insert(0, choices.min(axis=1))
        closed_loop.insert(0, np.argmax(choices <= values[0][:, None] + setting.tolerance, axis=1))

    policy, value = _unroll(transitions, values, setting.tolerance)
    solution = make_solution(
        problem, Outcome(policy, value, value, "optimal"), time.monotonic() - started
    )
    return BellmanSolution(
        **vars(solution),
        states=tuple(states),
        transitions=tuple(transitions),
        values=tuple(values),
        closed_loop=tuple(closed_loop),
    )


def _successors(problem: Problem, layer: int, states: Levels) -> tuple[Levels, Ints]:
    """Apply every action to every state. Return the distinct results, and who leads to which."""
    setting, actions = setting_of(problem), problem.actions[layer]
    pairs = len(states) * len(actions)
    require_memory(
        pairs * (states[0].nbytes + 8),
        f"The {format_count(pairs)} transitions of layer {layer + 1}",
        "Use fewer actions, layers or samples, or solve(), which keeps no tables.",
        limit=_MAX_TABLE_BYTES,
    )
    moved = np.empty((pairs, *states.shape[1:]), np.uint16)
    batch = max(_NUMBERS_AT_ONCE // (states[0].size * setting.tokens), 1)
    for start in range(0, pairs, batch):
        state, action = np.divmod(np.arange(start, min(start + batch, pairs)), len(actions))
        weights = weights_at(actions, action).map(lambda weight: weight[:, None])
        moved[start : start + batch] = setting.layer.advance(states[state], weights)
    rows = moved.reshape(pairs, -1).view(np.dtype((np.void, moved[0].nbytes))).ravel()
    _, first, index = np.unique(rows, return_index=True, return_inverse=True)
    return moved[first], index.reshape(len(states), len(actions))


def _unroll(
    transitions: list[Ints], values: list[Floats], tolerance: float
) -> tuple[Policy, float]:
    """Follow the first optimal actions from the data, which a deterministic flow makes fixed."""
    state, policy = 0, []
    for transition, to_go in zip(transitions, values[1:], strict=True):
        policy.append(int(np.argmax(to_go[transition[state]] <= values[0][0] + tolerance)))
        state = transition[state, policy[-1]]
    return tuple(policy), float(values[-1][state])
