"""The empirical minimizers, and the radii at which robust training picks one of them."""

import math
from collections.abc import Iterator

from dro_transformer._support import Budget, InputError, instance_of, warn, whole_number
from dro_transformer.control import Outcome, Policy, Problem, empirical_law
from dro_transformer.model import network_of, setting_of
from dro_transformer.robust.ball import WassersteinBall, kind_of, support_around
from dro_transformer.search import policies_below, search


def empirical_minimizers(
    problem: Problem, *, most: int | None = 1000, time_limit: float | None = None
) -> Iterator[Policy]:
    """Iterate over the policies of least empirical risk, in lexicographic order.

    They can be very many, since the grid merges policies. A warning says if the list is cut short.

    Parameters
    ----------
    problem : Problem
    most : int or None
        Stop after this many. None lists all.
    time_limit : float, optional
        As in `solve`, counted from this call. If the optimum is not proved in time, nothing is
        listed.

    Returns
    -------
    iterator of tuple of int

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> next(dt.empirical_minimizers(problem)) == dt.solve(problem).policy
    True
    """
    problem, budget = instance_of(problem, "problem", Problem), Budget(time_limit=time_limit)
    return _minimizers(problem, None if most is None else whole_number(most, "most"), budget)


def _minimizers(problem: Problem, most: int | None, budget: Budget) -> Iterator[Policy]:
    """Yield what `empirical_minimizers` documents, once its arguments are checked."""
    best = _search(problem, budget)
    if best.status == "optimal":
        tied = policies_below(problem, best.value + setting_of(problem).tolerance, budget)
        for count, policy in enumerate(tied):
            if count == most:
                warn(f"There are more than {most:,} empirical minimizers. Raise most to list them.")
                return
            yield policy
    if best.status != "optimal" or budget.stop_reason():
        warn("The list of empirical minimizers may be incomplete. Give a longer time limit.")


def stable_radius(
    problem: Problem, ball: WassersteinBall | None = None, *, time_limit: float | None = None
) -> float:
    """Return a radius below which every robust minimizer is an empirical minimizer.

    It is ``(Δ / s)^(1/p)``. ``Δ`` is the distance from the least empirical risk to the next one.
    ``s`` is the most loss that the adversary gains per unit of cost against the empirical minimizer
    that `solve` returns. The radius is infinite if ``s`` is 0 or all policies tie.

    Parameters
    ----------
    problem : Problem
    ball : WassersteinBall, optional
        Gives the label weight, order and support. Its radius is not used.
    time_limit : float, optional
        As in `solve`. If a limit is met, the radius is still valid but smaller, with a warning.

    Returns
    -------
    float

    Examples
    --------
    >>> import dro_transformer as dt
    >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
    >>> ball = dt.WassersteinBall(0.5 * dt.stable_radius(problem))
    >>> dt.solve(problem, ball).policy in dt.empirical_minimizers(problem)
    True
    """
    problem, budget = instance_of(problem, "problem", Problem), Budget(time_limit=time_limit)
    ball = WassersteinBall(0.0) if ball is None else instance_of(ball, "ball", WassersteinBall)
    if kind_of(ball).raw:
        raise InputError(
            f"The empirical minimizers are those of the rounded data, and support={ball.support!r} "
            "is around the raw data. Use support='sequences'."
        )
    setting_of(problem).refuse_linear_path("stable_radius")
    support = support_around(problem.data, setting_of(problem), ball)
    best, radius, proved = _search(problem, budget), 0.0, False
    if best.status == "optimal":
        second = _search(problem, budget, above=best.value + setting_of(problem).tolerance)
        if second.lower_bound == math.inf:
            return math.inf
        slope, exact = support.attack(network_of(problem.model(best.policy))).steepest(budget)
        margin = max(second.lower_bound - best.value - setting_of(problem).tolerance, 0.0)
        radius = (margin / slope) ** (1 / ball.order) if slope > 0 else math.inf if margin else 0.0
        proved = exact and second.status == "optimal"
    if not proved:
        warn(
            f"A limit was met, so the radius {radius:.6g} is valid but may be too small. Give a "
            "longer time limit."
        )
    return radius


def _search(problem: Problem, budget: Budget, above: float = -math.inf) -> Outcome:
    """Find the least empirical risk that is greater than `above`. Ctrl-C raises."""
    outcome = search(problem, [empirical_law(problem)], budget, above=above)
    if outcome.status == "interrupted":
        raise KeyboardInterrupt
    return outcome
