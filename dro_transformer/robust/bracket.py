"""A model's worst-case risk, and the law that attains it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dro_transformer._support import (
    Floats,
    InputError,
    Ints,
    ProgressCallback,
    catching_interrupt,
    instance_of,
    one_of,
    read_only,
    warn,
)
from dro_transformer.control import Law
from dro_transformer.data import Dataset
from dro_transformer.model import Status, Transformer
from dro_transformer.robust.adversaries.adversary import Adversary
from dro_transformer.robust.adversaries.attack import Attack
from dro_transformer.robust.adversaries.measures import MeasureLaw, MeasureTable
from dro_transformer.robust.adversaries.transport_lp import solve_transport
from dro_transformer.robust.ball import WassersteinBall, checked_balls
from dro_transformer.robust.envelopes import Plan
from dro_transformer.search import Run

_LP_TOLERANCE = 1e-9  # of D²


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
    ball : WassersteinBall
    """

    lower: float
    upper: float
    status: Status
    ball: WassersteinBall
    law: Dataset | MeasureLaw = field(repr=False)
    origins: Ints = field(repr=False)
    distances: Floats = field(repr=False)

    @property
    def gap(self) -> float:
        return self.upper - self.lower


class AttackInterrupted(KeyboardInterrupt):
    """Ctrl-C ended an attack. `worst_cases` holds the bounds so far, one for each ball."""

    def __init__(self, worst_cases: list[WorstCase]):
        super().__init__("The attack was interrupted. The bounds so far are in .worst_cases.")
        self.worst_cases = worst_cases


def worst_case(
    model: Transformer,
    data: Dataset,
    ball: WassersteinBall,
    time_limit: float | None = None,
    *,
    gap: float = 0.0,
    solver: str = "envelopes",
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> WorstCase:
    """Maximize the quantized model's risk over the laws in a ball around the data.

    By duality this is ``min_γ γ ρ^p + Σ_k w_k max_z [loss(z) - γ d(z, z_k)^p]``, over ``γ ≥ 0``.
    Any grid size is allowed: the bounds tighten until they meet or a limit is reached.

    Parameters
    ----------
    model : Transformer
    data : Dataset
        The centre of the ball: any weighted samples, so also a known true law.
    ball : WassersteinBall
    time_limit : float, optional
        Seconds after which the bounds so far are returned. ``math.inf`` runs until they meet. The
        default stops, with a warning, after a fixed amount of work (a few minutes on two cores).
    gap : float
        Stop once ``upper - lower`` is at most this.
    solver : {"envelopes", "lp"}
        ``"lp"`` solves the transport linear program with cvxpy instead, as a slow, independent
        check. It takes scenarios or ``"measures"``, up to a million variables, and no limits.
    threads : int, optional
        By default, one per core. The result does not depend on it.
    progress : callable, optional
        Called now and then with a `Progress`.

    Raises
    ------
    KeyboardInterrupt
        On Ctrl-C, with the bounds so far as the list ``worst_cases``.
    """
    instance_of(ball, "ball", WassersteinBall)
    if one_of(solver, "solver", ("envelopes", "lp")) == "envelopes":
        return worst_case_path(
            model, data, [ball], time_limit, gap=gap, threads=threads, progress=progress
        )[0]
    centre = centre_of(model, data)
    adversary = Adversary(model._setting, centre, ball)
    if adversary.table is None:
        raise InputError(
            "solver='lp' needs a list of the places that mass may go. Give the ball a Dataset of "
            "scenarios as its support, or use solver='envelopes'."
        )
    plan, upper = solve_transport(adversary.table, model, centre.weights, ball._budget)
    met = upper - plan.value <= _LP_TOLERANCE * model._setting.diameter**2
    return _result(model, data, ball, adversary, plan, upper, "optimal" if met else "bracketed")


def worst_case_path(
    model: Transformer,
    data: Dataset,
    balls: Iterable[WassersteinBall],
    time_limit: float | None = None,
    *,
    gap: float = 0.0,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
) -> list[WorstCase]:
    """Return `worst_case` for each ball. Balls that differ only in radius share one attack.

    The time limit is for all of them together.
    """
    balls, centre = checked_balls(balls), centre_of(model, data)
    run = Run(time_limit=time_limit, gap=gap, threads=threads, progress=progress)
    budgets: dict[object, list[float]] = {}
    attacks: dict[object, tuple[Adversary, Attack]] = {}
    for ball in balls:
        budgets.setdefault(ball._shape, []).append(ball._budget)
        if ball._shape not in attacks:
            adversary = Adversary(model._setting, centre, ball)
            attacks[ball._shape] = adversary, adversary.attack(model)
    with catching_interrupt() as interruption:
        work = 1e7  # each attack gets a turn of this much, which doubles, so that none is starved
        while not run.stop_reason() and any(
            attack.gap(budget) > run.gap
            for shape, (_, attack) in attacks.items()
            for budget in budgets[shape]
        ):
            for shape, (_, attack) in attacks.items():
                attack.tighten(budgets[shape], run, work)
            work *= 2
    ending: Status = "interrupted" if interruption.happened else run.stop_reason() or "gap_reached"
    results = []
    for ball in balls:
        adversary, attack = attacks[ball._shape]
        plan, upper = attack.plan(ball._budget), attack.upper(ball._budget)
        left = upper - plan.value
        status = "optimal" if left == 0 else "gap_reached" if left <= run.gap else ending
        results.append(_result(model, data, ball, adversary, plan, upper, status))
    if interruption.happened:
        raise AttackInterrupted(results)
    if (widest := max(results, key=lambda result: result.gap)).status == "work_limit":
        warn(
            "The attack stopped at the default amount of work, with the worst case at radius "
            f"{widest.ball.radius:g} between {widest.lower:.6g} and {widest.upper:.6g}. Give a "
            "time limit to go further, or use fewer levels."
        )
    return results


def centre_of(model: Transformer, data: Dataset) -> Law:
    """Return the data as the model quantizes it."""
    model, data = instance_of(model, "model", Transformer), instance_of(data, "data", Dataset)
    return Law(*model._setting.encode(data), data.weights)


def _result(
    model: Transformer,
    data: Dataset,
    ball: WassersteinBall,
    adversary: Adversary,
    plan: Plan,
    upper: float,
    status: Status,
) -> WorstCase:
    origins, costs, _, atoms = plan.points
    law: Dataset | MeasureLaw
    if isinstance(adversary.table, MeasureTable):
        law = adversary.table.law(atoms, plan.masses)
    else:
        plain = model._setting.decode(atoms[:, 0], atoms[:, 1], plan.masses)
        law = Dataset(
            plain.x,
            plain.y,
            plain.weights,
            input_names=data.input_names,
            target_names=data.target_names,
        )
    return WorstCase(
        lower=plan.value,
        upper=max(upper, plan.value),
        status=status,
        ball=ball,
        law=law,
        origins=read_only(origins),
        distances=read_only(np.asarray(costs ** (1 / ball.order))),
    )
