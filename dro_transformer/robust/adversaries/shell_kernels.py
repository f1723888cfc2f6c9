"""A bound on one sample's loss over one shell of moves, compiled."""

from collections.abc import Sequence

import numpy as np

from dro_transformer._support import Floats, Ints
from dro_transformer._support.compiler import helper, inner, kernel
from dro_transformer.layers.reach import (
    MOST_PLACES,
    SHIFTS,
    Effort,
    Forms,
    Moves,
    Offers,
    Stack,
    first_guess,
    greatest_mean,
    reach,
)
from dro_transformer.robust.adversaries.cells import FAR, NEAR, Rules, cut, least_length

_STEPS = 12
_OPERATIONS = 15  # of the kernels, in one unit of `Run.work`
_PYTHON_WORK = 2e5  # spent on a shell outside its kernels


def bound_shells(
    stack: Stack,
    rules: Rules,
    x: Floats,
    y: Floats,
    shells: Floats,
    cuts: Ints,
    efforts: Sequence[Effort],
) -> tuple[Floats, Floats, float]:
    """Bound ``loss - price · squared move of the target`` on each shell.

    Shell ``k`` is around the sample ``x[k], y[k]``, and cuts a token's reach `cuts[k]` times along
    each axis. Returns the shells, with each least length raised to what the shift costs; a bound
    for each shell and price, which is -inf if the shell is empty; and the work.
    """
    x, y, shells = (np.array(given, order="C") for given in (x, y, shells))
    work, heights = 0.0, np.full((len(shells), len(rules.target_prices)), -np.inf)
    for k, shell in enumerate(shells):
        shell[NEAR] = max(shell[NEAR], least_length(stack, rules, x[k], shell))
        if shell[NEAR] > shell[FAR]:
            continue
        forms, moves = cut(stack, rules, x[k], shell, cuts[k])
        if moves.costs.size * (moves.origins.shape[1] or 1) > MOST_PLACES:
            heights[k] = np.inf
        elif moves.costs.size:
            work += _PYTHON_WORK + reach(stack, forms, moves, rules.scored, efforts[k])
            moves = _unshared(moves) if moves.origins.size else moves
            ones = np.ones_like(moves.costs)
            offers = Offers(np.empty_like(ones), ones, ones, np.array([1.0, 1.0, 1.0, 0.0]))
            work += _bound_loss(stack, rules, forms, moves, y[k], offers, np.empty(4), heights[k])
    return shells, heights, work / _OPERATIONS


@kernel
def _unshared(moves: Moves) -> Moves:
    """Give each token its own copy of a shared list: the loss differs from token to token."""
    (corners, cells), tokens = moves.costs.shape, len(moves.masses)
    costs, shifts = np.empty((corners, tokens * cells)), np.empty((SHIFTS, corners, tokens * cells))
    starts = np.zeros(tokens + 1, np.int64)
    for token in range(tokens):
        x, y, start = moves.origins[0, token], moves.origins[1, token], token * cells
        starts[token + 1] = start + cells
        for corner in range(corners):
            own = costs[corner, start:], shifts[0, corner, start:], shifts[1, corner, start:]
            for cell in range(cells):
                u, v = moves.shifts[0, corner, cell], moves.shifts[1, corner, cell]
                own[0][cell] = moves.costs[corner, cell] + x * (x - 2 * u) + y * (y - 2 * v)
                own[1][cell], own[2][cell] = u - x, v - y
    return Moves(
        starts,
        np.empty((SHIFTS, 0)),
        moves.signs,
        costs,
        shifts,
        moves.masses,
        moves.box,
        moves.budget,
        moves.extent,
        np.empty((corners, tokens * cells)),
        np.empty(tokens * (cells + 1), np.int64),
        moves.singles,
    )


@inner
def _bound_loss(
    stack: Stack,
    rules: Rules,
    forms: Forms,
    moves: Moves,
    y: Floats,
    offers: Offers,
    guess: Floats,
    heights: Floats,
) -> float:
    """Bound the priced loss from the outputs' forms. It is convex in them, so corners suffice."""
    work, steps = 0.0, max(_STEPS, 0)  # a literal would compile `greatest_mean` again
    for column, price in enumerate(rules.target_prices):
        low, high = _losses(stack, rules, forms, moves, y, price, offers.values)
        if column == 0:
            first_guess(moves, low, high, guess)
        tolerance = 2e-4 * (high - low)
        bound, sweeps = greatest_mean(moves, len(y), offers, low, high, guess, tolerance, steps)
        heights[column] = bound * (1 + 1e-12)
        work += (1.5 * sweeps + 2 * len(stack.low)) * moves.costs.size
    return work


@helper
def _losses(
    stack: Stack, rules: Rules, forms: Forms, moves: Moves, y: Floats, price: float, out: Floats
) -> tuple[float, float]:
    """Write the greatest priced loss at each place, and return the least and the most of all."""
    least, most, shared = np.inf, 0.0, forms.centre.shape[1] < out.shape[1]
    for token in range(len(y)):
        share, start = rules.shares[token] / rules.masses[token], moves.starts[token]
        first, count = 0 if shared else start, moves.starts[token + 1] - start
        for corner in range(len(out)):
            total, errors = out[corner, start : start + count], moves.worths[0, :count]
            for cell in range(count):
                total[cell] = 0.0
            for c in range(y.shape[1] if share else 0):
                if not rules.scored[c]:
                    continue
                centre, radius, target = (
                    forms.centre[c, first:],
                    forms.radius[c, first:],
                    y[token, c],
                )
                for cell in range(count):
                    errors[cell] = centre[cell] - target
                for axis in range(moves.signs.shape[1]):
                    sign, slopes = moves.signs[corner, axis], forms.slopes[c, axis, first:]
                    for cell in range(count):
                        errors[cell] += sign * slopes[cell]
                below, above, blur = (
                    target - stack.low[c],
                    stack.high[c] - target,
                    1e-14 * stack.far,
                )
                for cell in range(count):
                    total[cell] += share * max(
                        _fleeing(radius[cell] + blur + errors[cell], below + blur, price),
                        _fleeing(radius[cell] + blur - errors[cell], above + blur, price),
                    )
            for cell in range(count):
                least, most = min(least, total[cell]), max(most, total[cell])
    return least, most


@helper
def _fleeing(error: float, room: float, price: float) -> float:
    """Return the most that ``(error + s)² - price s²`` can be, from 0, for ``s`` up to `room`."""
    if price == np.inf:
        return max(error, 0.0) ** 2
    move = min(max(error, 0.0) / (price - 1), room) if price > 1 else room
    return max(max(error + move, 0.0) ** 2 - price * move**2, max(error, 0.0) ** 2)
