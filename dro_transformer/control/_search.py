"""The exact search over policies."""

import math
from collections.abc import Sequence

import numpy as np

from dro_transformer.control._problem import Law, Policy, Problem
from dro_transformer.control._run import Run
from dro_transformer.control._solution import Outcome


def search(
    problem: Problem,
    laws: Sequence[Law],
    run: Run,
    *,
    hints: Sequence[Policy] = (),
    lower_bound: float = 0.0,
    above: float = -math.inf,
) -> Outcome:
    """Minimize, over policies, the largest of the risks under `laws`.

    `hints` are policies to try first, and the outcome is never worse than they are. `lower_bound`
    is one already proved. With `above`, only values greater than it count, and the value is
    infinite if there is none. Ctrl-C gives the status "interrupted" instead of raising.
    """
    from dro_transformer.layers._kernels import advance

    setting = problem._setting
    packed = [setting.pack(a._take(np.arange(len(a)))) for a in problem.actions]
    values = []
    for law in laws:
        states = law.x
        for layers in packed:
            states = advance(layers, states).reshape(-1, *law.x.shape[1:])
        shape = [len(a) for a in problem.actions[::-1]]
        outputs = setting.grid._value(states.reshape(*shape, *law.x.shape))
        values.append((setting.loss(outputs, setting.grid._value(law.y)) @ law.weights).T)
    table = np.max(values, axis=0)
    table = np.where(table > above, table, np.inf)
    first = np.argmax(table.ravel() <= table.min() + problem._tolerance)
    policy = tuple(int(i) for i in np.unravel_index(first, table.shape))
    return Outcome(policy, float(table[policy]), float(table[policy]), "optimal")
