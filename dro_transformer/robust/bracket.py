"""A model's worst-case risk, and the law that attains it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    WORK_LIMIT,
    Budget,
    Floats,
    InputError,
    Ints,
    ProgressCallback,
    at_most,
    catching_interrupt,
    distinct_rows,
    instance_of,
    one_blas_thread,
    one_of,
    read_only,
    warn,
)
from dro_transformer.data import Dataset, by_names
from dro_transformer.measures import MeasureLaw
from dro_transformer.model import ForeignNetwork, Network, Status, Transformer, network_of
from dro_transformer.robust.ball import (
    WassersteinBall,
    budget_of,
    checked_balls,
    input_units,
    is_quadratic,
    kind_of,
    require_finite_moves,
    shape_of,
    support_around,
)
from dro_transformer.robust.envelopes import Attack, Plan
from dro_transformer.robust.exact.tables import Table, solve_transport
from dro_transformer.robust.linear import from_scikit_learn
from dro_transformer.robust.relaxed.increments import obstacle
from dro_transformer.robust.relaxed.raw import MAX_NUMBERS, Multipliers, RawAdversary
from dro_transformer.robust.support import Support

_CURVE_RADII = 13
_FINE_ROUNDING = 0.05  # of the bound's root
_LP_TOLERANCE = 1e-8  # relative
_SETTLED = "optimal", "gap_reached"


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
        ``"work_limit"``, ``"interrupted"`` or ``"gap_reached"``, or ``"bracketed"`` if the method
        can narrow them no further.
    rmse_lower, rmse_upper : ndarray, shape (target_dim,)
        Bounds on each target's worst root-mean-square error, in its own units: of what `predict`
        returns, against the targets as they were given, neither rounded nor clipped. Over a list of
        scenarios they are equal. The quadratic bound treats each target on its own; the other
        bounds allow for all the risk to fall on it. A target that is not scored has no bound.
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
    multipliers : Multipliers or None
        The dual multipliers that prove `upper`, if it comes from the quadratic bound.
    """

    lower: float
    upper: float
    status: Status
    rmse_lower: Floats
    rmse_upper: Floats
    ball: WassersteinBall
    law: Dataset | MeasureLaw = field(repr=False)
    origins: Ints = field(repr=False)
    distances: Floats = field(repr=False)
    quantized: bool = True
    curve: Floats = field(default_factory=lambda: np.empty((3, 0)), repr=False)
    multipliers: Multipliers | None = field(default=None, repr=False)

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
        The others need a list of scenarios as the support, but for scikit-learn's linear models,
        whose worst case under a shift is exact. They are judged in the data's own units, with
        nothing scaled or rounded; give ``model.predict`` to judge a Transformer alike.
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
        check. It takes scenarios or ``"measures"``, up to a million variables.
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
    budget = Budget(
        time_limit=time_limit, gap=gap, threads=threads, client=client, progress=progress
    )
    if one_of(solver, "solver", ("envelopes", "lp")) == "lp":
        return _by_linear_program(*_checked(model, data, [ball], quantized), ball, budget)
    return worst_cases(model, data, [ball], budget, quantized)[0]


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
    budget = Budget(
        time_limit=time_limit, gap=gap, threads=threads, client=client, progress=progress
    )
    return worst_cases(model, data, balls, budget, quantized)


def worst_cases(
    model: object,
    data: Dataset,
    balls: list[WassersteinBall],
    budget: Budget,
    quantized: bool = True,
) -> list[WorstCase]:
    """Return `worst_case_path` within a budget that the caller holds.

    The quadratic bound goes first, where it applies. Unless it is known to be the best there is,
    the other adversaries follow, and each result takes the better bound on either side.
    """
    if not isinstance(model, Transformer) and all(map(is_quadratic, balls)):
        model = from_scikit_learn(model, instance_of(data, "data", Dataset), balls) or model
    network, data = _checked(model, data, balls, quantized)
    found: dict[int, WorstCase] = {}
    rest = dict(enumerate(balls))

    def try_quadratic_bound(budget: Budget) -> None:
        """Bracket the balls that are not `found`, and leave in `rest` what others may improve."""
        for index, ball in enumerate(balls):
            if index in found or not isinstance(model, Transformer):
                continue
            if _suits_quadratic_bound(model, data, ball):
                share = budget.share(0.5 / (len(balls) - index))
                adversary = RawAdversary(model, data, ball, share, quantized)
                result = _by_quadratic_bound(adversary, budget)
                rest[index] = replace(ball, radius=adversary.box_radius, shift=None)
                if _is_final(result, adversary):
                    del rest[index]
                found[index] = result

    with catching_interrupt() as interruption:
        try_quadratic_bound(budget)
    if interruption.happened:  # with no time, every adversary gives true bounds at once
        try_quadratic_bound(budget := Budget(time_limit=0))
    if rest and isinstance(model, Transformer) and all(balls[i].shift for i in rest):
        moving = np.any([input_units(balls[index], model) for index in rest], axis=0)
        movable = np.pad(moving, (0, network.setting.dim - len(moving)))
        network = replace(network, setting=replace(network.setting, movable=movable))
    others, interrupted = _by_envelopes(network, data, list(rest.values()), budget)
    for index, other in zip(rest, others, strict=True):
        found[index] = _better_of(found[index], other) if index in found else other
    results = [found[index] for index in range(len(balls))]
    if interrupted or interruption.happened:
        stopped = [
            r if r.status == "optimal" else replace(r, status="interrupted") for r in results
        ]
        raise AttackInterrupted(stopped)
    if cut_short := [result for result in results if result.status == "work_limit"]:
        widest = max(cut_short, key=lambda result: result.gap)
        warn(
            "The attack stopped at the default amount of work, with the worst case at radius "
            f"{widest.ball.radius:g} between {widest.lower:.6g} and {widest.upper:.6g}. Give a "
            "time limit to go further."
        )
    return results


def dual_upper_bounds(
    model: Transformer,
    data: Dataset,
    ball: WassersteinBall,
    gammas: ArrayLike,
    budget: Budget,
    quantized: bool = True,
) -> Floats:
    """Bound each sample's ``φ_γ(z) = max_z' [loss(z') - γ d(z', z)^p]``, as (gammas, samples).

    Where the worst case can be found exactly, so are these, unless the budget ends first; one
    without a time limit gets a tenth of its usual work. The larger ``γ`` become exact first. The
    radius only steers that order. The base model's are never exact, and get a hundredth.
    """
    network, multipliers = network_of(model, quantized), np.asarray(gammas, np.float64)
    setting = network.setting
    setting.refuse_linear_path("An attack on each sample")
    centre = kind_of(ball).centred(setting.to_box(data, clip=False), setting)
    first, copy_of = distinct_rows(np.stack([centre.x, centre.y], axis=1))
    distinct = Dataset(data.x[first], data.y[first], np.bincount(copy_of, data.weights))
    attack = support_around(distinct, setting, ball).attack(network)
    work = WORK_LIMIT / (10 if quantized else 100) if budget.time_limit is None else math.inf
    attack.tighten_duals(multipliers, budget_of(ball), budget, work)
    return np.stack([attack.dual(multiplier) for multiplier in multipliers])[:, copy_of]


def _checked(
    model: object, data: Dataset, balls: list[WassersteinBall], quantized: bool
) -> tuple[Network, Dataset]:
    """Return the model's network, and the data in its columns' order. Refuse what has no bound."""
    lists = [ball.support for ball in balls if isinstance(ball.support, Dataset)]
    data = instance_of(data, "data", Dataset)
    if not isinstance(model, Transformer):
        network = ForeignNetwork.around(model, [data, *lists])
        if len(lists) < len(balls):
            raise InputError(
                "Only a Transformer has a proved worst case over all sequences, and a linear model "
                "of scikit-learn under WassersteinBall.from_shift. For any other model, give the "
                "ball a Dataset of scenarios as its support."
            )
        return network, data
    gridded = [ball for ball in balls if not (kind_of(ball).raw or kind_of(ball).listed)]
    if gridded and not quantized:
        raise InputError(
            f"The base model has no grid, but the ball has support={gridded[0].support!r}. "
            "Give support='continuous'."
        )
    for ball in filter(is_quadratic, balls):
        require_finite_moves(model, ball)
    return network_of(model, bool(quantized)), by_names(data, model.input_names, model.target_names)


def _by_envelopes(
    network: Network, data: Dataset, balls: list[WassersteinBall], budget: Budget
) -> tuple[list[WorstCase], bool]:
    """Attack a model for each ball, and say whether Ctrl-C ended that.

    Balls that differ only in radius share one attack.
    """
    if not balls:
        return [], False
    supports = {
        shape: support_around(data, network.setting, ball)
        for shape, ball in {shape_of(ball): ball for ball in balls}.items()
    }
    attacks = {shape: support.attack(network) for shape, support in supports.items()}
    goals = [
        (attack, [budget_of(ball) for ball in balls if shape_of(ball) == shape])
        for shape, attack in attacks.items()
    ]
    with catching_interrupt() as interruption, budget.connected() as connected, budget.in_time():
        _tighten_in_turns(goals, connected)
    ending: Status = "interrupted" if interruption.happened else budget.stop_reason() or "bracketed"
    results = []
    for ball in balls:
        support, attack = supports[shape_of(ball)], attacks[shape_of(ball)]
        plan, upper = attack.plan(budget_of(ball)), attack.upper(budget_of(ball))
        left = upper - plan.value
        status = "optimal" if left == 0 else "gap_reached" if left <= budget.gap else ending
        result = _result(network, ball, support, plan, upper, status)
        results.append(replace(result, curve=_curve(attack, result)))
    return results, interruption.happened


def _suits_quadratic_bound(model: Transformer, data: Dataset, ball: WassersteinBall) -> bool:
    """Whether to run `RawAdversary`: for any shift, and wherever its bound covers a raw ball."""
    units = sum(weights.b.size + model.width for weights in model.weights) + 2 * model.width
    fits = model.linear is not None or units * data.x[..., 0].size <= MAX_NUMBERS
    covered = ball.support == "continuous" and fits and not obstacle(network_of(model))
    return covered or ball.shift is not None


@one_blas_thread()
def _by_quadratic_bound(adversary: RawAdversary, budget: Budget) -> WorstCase:
    """Bracket the worst case of the loss and of each target, by the bound and its attack."""
    data, ball, setting = adversary.data, adversary.ball, adversary.setting
    budget.report("proving the worst case")
    adversary.network.losses(data)  # which warns of clipped inputs
    whole = adversary.bracket()
    scored = np.flatnonzero(setting.scored)
    squares = np.tile([0.0, math.inf], (setting.target_dim, 1))
    for target in scored:
        own = whole if len(scored) == 1 else adversary.bracket(int(target))
        squares[target] = own.lower, min(own.upper, whole.upper)
    rmse_lower, rmse_upper = np.sqrt(squares.T) * setting.targets.scale
    gap = whole.upper - whole.lower
    ending: Status = "time_limit" if adversary.budget.seconds_left <= 0 else "bracketed"
    status: Status = "gap_reached" if gap <= budget.gap else ending
    return WorstCase(
        lower=whole.lower,
        upper=whole.upper,
        status="optimal" if gap <= _LP_TOLERANCE * whole.lower + setting.tolerance else status,
        rmse_lower=read_only(rmse_lower),
        rmse_upper=read_only(rmse_upper),
        ball=ball,
        quantized=setting.quantized,
        law=setting.shaped_like(data, data.x + whole.moves * adversary.unit, data.y, data.weights),
        origins=read_only(np.arange(len(data))),
        distances=read_only(adversary.distances(whole.moves)),
        curve=read_only(adversary.curve(whole, _CURVE_RADII)),
        multipliers=whole.multipliers,
    )


def _is_final(result: WorstCase, adversary: RawAdversary) -> bool:
    """Whether the other adversaries could not improve on the quadratic bound.

    They bound a linear path, and a shift's sizes, only coarsely. So they then help only where the
    grid is coarse too.
    """
    if not is_quadratic(result.ball):
        return False
    if result.status in _SETTLED:
        return True
    coarse_for_others = adversary.setting.linear is not None or result.ball.shift is not None
    if result.multipliers is None or not coarse_for_others:
        return False
    return result.multipliers.rounding <= _FINE_ROUNDING * math.sqrt(result.upper)


def _better_of(quadratic: WorstCase, other: WorstCase) -> WorstCase:
    """Join the brackets of two adversaries. For a shift, the other's ball only holds this one."""
    own_ball = quadratic.ball.shift is None
    harmful = other if own_ball and other.lower >= quadratic.lower * (1 - 1e-12) else quadratic
    upper = min(quadratic.upper, other.upper)
    status = other.status if own_ball or other.status not in _SETTLED else quadratic.status
    curve = harmful.curve.copy()
    curve[2] = np.minimum(curve[2], upper)
    return replace(
        harmful,
        lower=at_most(harmful.lower, upper, _LP_TOLERANCE * upper),
        upper=upper,
        status="optimal" if harmful.lower >= upper else status,
        rmse_lower=read_only(np.maximum(quadratic.rmse_lower, own_ball * other.rmse_lower)),
        rmse_upper=read_only(np.minimum(quadratic.rmse_upper, other.rmse_upper)),
        curve=read_only(curve),
        multipliers=quadratic.multipliers if quadratic.upper < other.upper else None,
    )


def _tighten_in_turns(goals: list[tuple[Attack, list[float]]], budget: Budget) -> None:
    """Tighten each attack at its transport budgets, in turns that double so that none starves."""
    work = 1e7
    while not budget.stop_reason() and any(
        attack.can_tighten(one, budget.gap) for attack, max_costs in goals for one in max_costs
    ):
        for attack, max_costs in goals:
            attack.tighten(max_costs, budget, work)
        work *= 2


def _by_linear_program(
    network: Network, data: Dataset, ball: WassersteinBall, budget: Budget
) -> WorstCase:
    """Bound the worst case over a listed support by the transport linear program."""
    if not isinstance(support := support_around(data, network.setting, ball), Table):
        raise InputError(
            "solver='lp' needs a list of the places that mass may go. Give the ball a Dataset of "
            "scenarios as its support, or use solver='envelopes'."
        )
    plan, upper = solve_transport(support, network, budget_of(ball), budget)
    met = upper - plan.value <= _LP_TOLERANCE * upper
    status: Status = "optimal" if met else budget.stop_reason() or "bracketed"
    return _result(network, ball, support, plan, upper, status)


def _curve(attack: Attack, result: WorstCase) -> Floats:
    """Return `WorstCase.curve`, up to the ball's radius or to the longest move if that is less."""
    radii = np.linspace(0, min(result.ball.radius, result.distances.max()), _CURVE_RADII)
    max_costs = (radii**result.ball.order).tolist()
    uppers = [min(attack.upper(max_cost), result.upper) for max_cost in max_costs]
    lowers = [attack.plan(max_cost).value for max_cost in max_costs]
    return read_only(np.stack([radii, lowers, np.minimum.accumulate(uppers[::-1])[::-1]]))


def _result(
    network: Network,
    ball: WassersteinBall,
    support: Support,
    plan: Plan,
    upper: float,
    status: Status,
) -> WorstCase:
    """Assemble a `WorstCase`, in the user's units, from a law in the ball and a proved bound."""
    scale = network.setting.targets.scale
    rmse_lower, rmse_upper = (
        read_only(scale * bound[: len(scale)])
        for bound in support.rmse_bounds(network, plan, upper, budget_of(ball))
    )
    return WorstCase(
        lower=at_most(plan.value, upper, _LP_TOLERANCE * upper),
        upper=upper,
        status=status,
        rmse_lower=rmse_lower,
        rmse_upper=rmse_upper,
        ball=ball,
        quantized=network.setting.quantized,
        law=support.in_units(plan),
        origins=read_only(plan.points.samples),
        distances=read_only(np.asarray(plan.points.costs ** (1 / ball.order))),
    )
