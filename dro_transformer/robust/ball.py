"""The set of laws that the adversary chooses from."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from dro_transformer._support import NOTHING, InputError, Seen, one_of, real_number, seen_by
from dro_transformer.data import Dataset
from dro_transformer.measures import GroundCost, Law
from dro_transformer.model import Setting
from dro_transformer.robust.exact.tables import Measures, Scenarios
from dro_transformer.robust.sequences import Continuous, Sequences
from dro_transformer.robust.support import CLOSABLE_DIGITS, Support, input_digits

SUPPORTS: dict[str, type[Support]] = {kind.name: kind for kind in (Sequences, Continuous, Measures)}

_LABEL_WEIGHTS = (1e-12, 1e12)  # beyond these, costs and their slopes leave the range of floats
_UNBOUNDED = 1e100  # a radius that reaches every law, and whose square is still finite


@dataclass(frozen=True)
class WassersteinBall:
    """Every law within a Wasserstein distance of the data.

    Two samples are ``W_λ(x, x') + κ W_λ(y, y')`` apart, in the units of the box.

    Parameters
    ----------
    radius : float
        From 0, which leaves the data alone, to infinity. See `radius_in_units`.
    label_weight : float
        ``κ``, the price of moving targets. At infinity they stay as they are.
    order : {1, 2}
        Order 1 bounds the mean distance that mass moves, and order 2 its root mean square.
    support : {"sequences", "continuous", "measures"} or Dataset
        Where mass may go. Under ``"continuous"`` it goes from the raw data to any inputs and
        targets in the box, and the loss is against unrounded targets: choose this for a statement
        about moves of real samples. The others start from the data rounded to the grid, and go to
        any pair of grid sequences; to any pair of quantized measures, which only tiny problems
        allow; or to the samples of a list of scenarios and of the data.

    Examples
    --------
    >>> WassersteinBall(0.03, label_weight=float("inf"))
    WassersteinBall(radius=0.03, label_weight=inf, order=1, support='sequences')
    """

    radius: float
    label_weight: float = 1.0
    order: int = 1
    support: Literal["sequences", "continuous", "measures"] | Dataset = "sequences"

    def __post_init__(self) -> None:
        radius = real_number(self.radius, "radius", infinite=True)
        weight = real_number(self.label_weight, "label_weight", positive=True, infinite=True)
        least, most = _LABEL_WEIGHTS
        if not (least <= weight <= most or weight == math.inf):
            raise InputError(
                f"label_weight={weight!r} is not allowed. Give a number from {least:g} to "
                f"{most:g}, or infinity to keep the targets fixed."
            )
        named = isinstance(self.support, str) and self.support in SUPPORTS
        if not (named or isinstance(self.support, Dataset)):
            shown = repr(self.support) if isinstance(self.support, str) else type(self.support)
            raise InputError(
                f"support={shown} is unknown. Give {', '.join(map(repr, SUPPORTS))}, or a "
                "Dataset of scenarios."
            )
        object.__setattr__(self, "radius", radius)
        object.__setattr__(self, "label_weight", weight)
        object.__setattr__(self, "order", int(one_of(self.order, "order", (1, 2))))

    @property
    def _seen(self) -> Seen:
        """The scenarios, if they steer training."""
        return (
            seen_by(self.support) if self.radius and isinstance(self.support, Dataset) else NOTHING
        )


def budget_of(ball: WassersteinBall) -> float:
    """Return ``ρ^p``, the most that the adversary may pay on average."""
    return float(min(ball.radius, _UNBOUNDED) ** ball.order)


def ground_cost(ball: WassersteinBall) -> GroundCost:
    return GroundCost(ball.label_weight, ball.order)


def shape_of(ball: WassersteinBall) -> WassersteinBall:
    """Return all but the radius. One attack serves all balls of the same shape."""
    return replace(ball, radius=0.0)


def ball_record(ball: WassersteinBall) -> dict[str, Any]:
    """Return the ball as `Training` holds it."""
    return {"radius": ball.radius, **ground_cost(ball)._asdict(), "support": kind_of(ball).name}


def kind_of(ball: WassersteinBall) -> type[Support]:
    return Scenarios if isinstance(ball.support, Dataset) else SUPPORTS[ball.support]


def stays_open(setting: Setting, ball: WassersteinBall) -> bool:
    """Whether the token-wise bound leads, so that the bounds on a worst case will not meet."""
    many = setting.matched and input_digits(setting) > CLOSABLE_DIGITS
    return ball.radius > 0 and issubclass(kind_of(ball), Sequences) and many


def support_around(samples: Law, setting: Setting, ball: WassersteinBall) -> Support:
    """Return where the ball lets samples in the box go, or refuse it if it cannot be honoured."""
    if isinstance(ball.support, Dataset):
        return Scenarios(setting, samples, ground_cost(ball), ball.support)
    return SUPPORTS[ball.support](setting, samples, ground_cost(ball))


def checked_balls(balls: object) -> list[WassersteinBall]:
    """Return a nonempty collection of balls as a list."""
    try:
        given = list(balls)  # type: ignore[call-overload]
    except TypeError:
        given = [None]
    if not all(isinstance(ball, WassersteinBall) for ball in given):
        raise TypeError("balls must be a list of WassersteinBall, one for each radius.")
    if not given:
        raise InputError("balls is empty. Give at least one WassersteinBall.")
    return list(given)
