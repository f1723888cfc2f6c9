"""A model's worst-case risk, and the law that attains it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    Ints,
    Options,
    ProgressCallback,
    at_most,
    catching_interrupt,
    distinct_rows,
    instance_of,
    one_of,
    read_only,
    warn,
)
from dro_transformer.data import Dataset
from dro_transformer.measures import Law, MeasureLaw
from dro_transformer.model import (
    ForeignNetwork,
    Network,
    Status,
    Transformer,
    network_of,
    setting_of,
)
from dro_transformer.robust.ball import (
    WassersteinBall,
    budget_of,
    checked_balls,
    kind_of,
    shape_of,
    support_around,
)
from dro_transformer.robust.envelopes import Attack, Plan
from dro_transformer.robust.exact.tables import Table, solve_transport
from dro_transformer.robust.support import Support
from dro_transformer.search import WORK_LIMIT, Run

_CURVE_RADII = 13
_LP_TOLERANCE = 1e-8  # relative


@dataclass(frozen=True, eq=False, kw_only=True)
class WorstCase:
    """Bounds on the greatest risk over a ball: ``lower <= worst-case risk <= upper``.

    Attributes
    ----------
    lower : float
        The risk of `law`.
    upper : float
        A proved bound. Quote this one when a guarantee is needed.
    status : str
        ``"optimal"`` if the bounds meet. Otherwise why the attack ended: ``"time_limit"``,
        ``"work_limit"``, ``"interrupted"`` or ``"gap_reached"``, or ``"bracketed"`` if the linear
        program was too inaccurate.
    law : Dataset or MeasureLaw
        A law in the ball, in the user's units, with at most one atom more than the data. It is a
        `MeasureLaw` under ``support="measures"``.
    origins : ndarray of int, shape (atoms,)
        The sample that each atom came from.
    distances : ndarray, shape (atoms,)
        How far it moved, in the units of the radius.
    curve : ndarray, shape (3, radii)
        Radii from 0 to the ball's, and a lower and a proved upper bound at each. The attack aims
        at the last, so it may leave the others wider.
    ball : WassersteinBall
    quantized : bool
        False if the bounds are about the base model.
    multipliers : optional
        The dual multipliers that prove `upper`, if it comes from the quadratic bound.
    """

    lower: float
    upper: float
    status: Status
    ball: WassersteinBall
    law: Dataset | MeasureLaw = field(repr=False)
    origins: Ints = field(repr=False)
    distances: Floats = field(repr=False)
    quantized: bool = True
    curve: Floats = field(default_factory=lambda: np.empty((3, 0)), repr=False)
    multipliers: Any = field(default=None, repr=False)

    @property
    def gap(self) -> float:
        return self.upper - self.lower


class AttackInterrupted(KeyboardInterrupt):
    """Ctrl-C ended an attack. `worst_cases` holds the bounds so far, one for each ball."""

    def __init__(self, worst_cases: list[WorstCase]):
        super().__init__("The attack was interrupted. The bounds so far are in .worst_cases.")
        self.worst_cases = worst_cases


def worst_case(
    model: Transformer | object,
    data: Dataset,
    ball: WassersteinBall,
    time_limit: float | None = None,
    *,
    gap: float = 0.0,
    quantized: bool = True,
    solver: str = "envelopes",
    threads: int | None = None,
    client: Any = None,
    progress: ProgressCallback | None = None,
) -> WorstCase:
    """Maximize a model's risk over the laws in a ball around the data.

    By duality this is ``min_γ γ ρ^p + Σ_k w_k max_z [loss(z) - γ d(z, z_k)^p]``, over ``γ ≥ 0``.
    Any size is allowed: the bounds tighten until they meet or a limit is reached. On long
    sequences, and for the base model, they narrow but seldom meet.

    Parameters
    ----------
    model : Transformer, or any function, torch module or scikit-learn estimator
        The others need a list of scenarios as the support. They are judged in the data's own units,
        with nothing scaled or rounded; give ``model.predict`` to judge a Transformer alike.
    data : Dataset
        The centre of the ball: any weighted samples, so also a known true law.
    ball : WassersteinBall
    time_limit : float, optional
        Seconds after which the bounds so far are returned. ``math.inf`` runs until they meet,
        which may be never. The default stops, with a warning, after a fixed amount of work: on two
        cores a few minutes, or about a CPU minute where the bounds are not expected to meet.
    gap : float
        Stop once ``upper - lower`` is at most this.
    quantized : bool
        If False, judge the base model, which rounds nothing. The ball's support must then be
        ``"continuous"`` or a list of scenarios.
    solver : {"envelopes", "lp"}
        ``"lp"`` solves the transport linear program with cvxpy instead, as a slow, independent
        check. It takes scenarios or ``"measures"``, up to a million variables, and no limits.
    threads : int, optional
        By default, one per core. The result does not depend on it.
    client : distributed.Client or str, optional
        A Dask cluster, or its scheduler's address, for the token-wise bound and its attack. The
        result does not depend on it.
    progress : callable, optional
        Called now and then with a `Progress`.

    Returns
    -------
    WorstCase

    Raises
    ------
    AttackInterrupted
        On Ctrl-C. It is a `KeyboardInterrupt` with the bounds so far as ``worst_cases``.

    Examples
    --------
    >>> from dro_transformer import ActionSet, Problem
    >>> data = Dataset([[[0.04]]], [[[0.0]]])
    >>> identity = Problem(data, ActionSet(V=[[[1.0]]]), layers=1).model([0])
    >>> ball = WassersteinBall(0.01, label_weight=float("inf"), order=2, support="continuous")
    >>> worst = worst_case(identity, data, ball)  # a move of 0.01 changes the rounding
    >>> round(worst.upper, 6), worst.status
    (0.01, 'optimal')
    """
    instance_of(ball, "ball", WassersteinBall)
    network, samples = _checked(model, data, [ball], quantized)
    options = Options(
        time_limit=time_limit, gap=gap, threads=threads, client=client, progress=progress
    )
    if one_of(solver, "solver", ("envelopes", "lp")) == "envelopes":
        return _brackets(network, samples, data, [ball], options)[0]
    if not isinstance(support := support_around(samples, network.setting, ball), Table):
        raise InputError(
            "solver='lp' needs a list of the places that mass may go. Give the ball a Dataset of "
            "scenarios as its support, or use solver='envelopes'."
        )
    plan, upper = solve_transport(support, network, budget_of(ball))
    met = upper - plan.value <= _LP_TOLERANCE * upper
    return _result(data, ball, support, plan, upper, "optimal" if met else "bracketed")


def worst_case_path(
    model: Transformer | object,
    data: Dataset,
    balls: Iterable[WassersteinBall],
    time_limit: float | None = None,
    *,
    gap: float = 0.0,
    quantized: bool = True,
    threads: int | None = None,
    client: Any = None,
    progress: ProgressCallback | None = None,
) -> list[WorstCase]:
    """Return `worst_case` for each ball. Balls that differ only in radius share one attack.

    The time limit is for all of them together.

    Returns
    -------
    list of WorstCase
        In the order of `balls`.

    Examples
    --------
    >>> data, scenarios = Dataset([[[0.0]]], [[[0.0]]]), Dataset([[[2.0]]], [[[0.0]]])
    >>> balls = [WassersteinBall(radius, support=scenarios) for radius in (0.5, 1.0)]
    >>> [worst.upper for worst in worst_case_path(lambda x: x, data, balls)]
    [1.0, 2.0]
    """
    balls = checked_balls(balls)
    network, samples = _checked(model, data, balls, quantized)
    options = Options(
        time_limit=time_limit, gap=gap, threads=threads, client=client, progress=progress
    )
    return _brackets(network, samples, data, balls, options)


def _brackets(
    network: Network, samples: Law, data: Dataset, balls: list[WassersteinBall], options: Options
) -> list[WorstCase]:
    run = Run(options)
    budgets: dict[object, list[float]] = {}
    attacks: dict[object, tuple[Support, Attack]] = {}
    for ball in balls:
        budgets.setdefault(shape_of(ball), []).append(budget_of(ball))
        if shape_of(ball) not in attacks:
            support = support_around(samples, network.setting, ball)
            attacks[shape_of(ball)] = support, support.attack(network)
    with options.connected() as connected, catching_interrupt() as interruption:
        run.options = connected
        work = 1e7  # each attack gets a turn of this much, which doubles, so that none is starved
        while not run.stop_reason() and any(
            attack.gap(budget) > run.options.gap
            for shape, (_, attack) in attacks.items()
            for budget in budgets[shape]
        ):
            for shape, (_, attack) in attacks.items():
                attack.tighten(budgets[shape], run, work)
            work *= 2
    ending: Status = "interrupted" if interruption.happened else run.stop_reason() or "gap_reached"
    results = []
    for ball in balls:
        support, attack = attacks[shape_of(ball)]
        plan, upper = attack.plan(budget_of(ball)), attack.upper(budget_of(ball))
        left = upper - plan.value
        status = "optimal" if left == 0 else "gap_reached" if left <= run.options.gap else ending
        result = _result(data, ball, support, plan, upper, status)
        results.append(replace(result, curve=_curve(attack, result)))
    if interruption.happened:
        raise AttackInterrupted(results)
    if (widest := max(results, key=lambda result: result.gap)).status == "work_limit":
        warn(
            "The attack stopped at the default amount of work, with the worst case at radius "
            f"{widest.ball.radius:g} between {widest.lower:.6g} and {widest.upper:.6g}. Give a "
            "time limit to go further."
        )
    return results


def _curve(attack: Attack, result: WorstCase) -> Floats:
    """Return the bounds up to the ball's radius, or to the longest move if that is shorter."""
    radii = np.linspace(0, min(result.ball.radius, result.distances.max()), _CURVE_RADII)
    budgets = (radii**result.ball.order).tolist()
    uppers = [min(attack.upper(budget), result.upper) for budget in budgets]
    lowers = [attack.plan(budget).value for budget in budgets]
    return read_only(np.stack([radii, lowers, np.minimum.accumulate(uppers[::-1])[::-1]]))


def _checked(
    model: object, data: Dataset, balls: list[WassersteinBall], quantized: bool
) -> tuple[Network, Law]:
    lists = [ball.support for ball in balls if isinstance(ball.support, Dataset)]
    data = instance_of(data, "data", Dataset)
    if isinstance(model, Transformer):
        network = network_of(model, bool(quantized))
        gridded = [ball for ball in balls if not (kind_of(ball).raw or kind_of(ball).listed)]
        if gridded and not quantized:
            raise InputError(
                f"The base model has no grid, but the ball has support={gridded[0].support!r}. "
                "Give support='continuous'."
            )
    else:
        network = ForeignNetwork.around(model, [data, *lists])
        if len(lists) < len(balls):
            raise InputError(
                "Only a Transformer has a proved worst case over all sequences. For any other "
                "model, give the ball a Dataset of scenarios as its support."
            )
    return network, network.setting.to_box(data)


def _result(
    data: Dataset, ball: WassersteinBall, support: Support, plan: Plan, upper: float, status: Status
) -> WorstCase:
    origins, costs, _, _ = plan.points
    return WorstCase(
        lower=at_most(plan.value, upper, _LP_TOLERANCE * upper),
        upper=upper,
        status=status,
        ball=ball,
        quantized=support.setting.quantized,
        law=support.in_units(plan, data),
        origins=read_only(origins),
        distances=read_only(np.asarray(costs ** (1 / ball.order))),
    )


def dual_upper_bounds(
    model: Transformer,
    data: Dataset,
    ball: WassersteinBall,
    gammas: ArrayLike,
    run: Run,
    quantized: bool = True,
) -> Floats:
    """Return proved upper bounds on ``φ_γ``, with shape (gammas, samples).

    They are exact unless the run ends first; one without a time limit gets a tenth of its usual
    work. The larger ``γ`` become exact first. The radius only steers that order. The base
    model's are never exact, and get a hundredth.
    """
    setting = setting_of(model, quantized)
    prices, centre = (
        np.asarray(gammas, np.float64),
        kind_of(ball).centred(setting.to_box(data), setting),
    )
    first, copy_of = distinct_rows(np.stack([centre.x, centre.y], axis=1))
    weights = np.bincount(copy_of, data.weights).astype(np.float64)
    distinct = Law(centre.x[first], centre.y[first], weights)
    attack = support_around(distinct, setting, ball).attack(network_of(model, quantized))
    work = WORK_LIMIT / (10 if quantized else 100) if run.options.time_limit is None else math.inf
    attack.tighten_duals(prices, budget_of(ball), run, work)
    return np.stack([attack.dual(price) for price in prices])[:, copy_of]
