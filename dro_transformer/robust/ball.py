"""The set of laws that the adversary chooses from."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dro_transformer._support import NOTHING, Floats, InputError, Seen, one_of, real_number
from dro_transformer.data import Dataset

_LABEL_WEIGHTS = (1e-12, 1e12)  # beyond these, costs and their slopes leave the range of floats
_UNBOUNDED = 1e100  # a radius that reaches every law, and whose square is still finite


@dataclass(frozen=True)
class WassersteinBall:
    """Every law within a Wasserstein distance of the quantized data.

    Two samples are ``W_λ(x, x') + κ W_λ(y, y')`` apart, in the units of the box.

    Parameters
    ----------
    radius : float
        From 0, which leaves the data alone, to infinity. See `radius_in_units`.
    label_weight : float
        ``κ``, the price of moving targets. At infinity they stay as they are.
    order : {1, 2}
        Order 1 bounds the mean distance that mass moves, and order 2 its root mean square.
    support : {"sequences", "measures"} or Dataset
        Where mass may go: to any pair of grid sequences; to any pair of quantized measures, which
        only tiny problems allow; or to the samples of a list of scenarios and of the data.

    Examples
    --------
    >>> WassersteinBall(0.03, label_weight=float("inf"))
    WassersteinBall(radius=0.03, label_weight=inf, order=1, support='sequences')
    """

    radius: float
    label_weight: float = 1.0
    order: int = 1
    support: Literal["sequences", "measures"] | Dataset = "sequences"

    def __post_init__(self) -> None:
        radius = real_number(self.radius, "radius", infinite=True)
        weight = real_number(self.label_weight, "label_weight", positive=True, infinite=True)
        least, most = _LABEL_WEIGHTS
        if not (least <= weight <= most or weight == math.inf):
            raise InputError(
                f"label_weight={weight!r} is not allowed. Give a number from {least:g} to "
                f"{most:g}, or infinity to keep the targets fixed."
            )
        named = isinstance(self.support, str) and self.support in ("sequences", "measures")
        if not (named or isinstance(self.support, Dataset)):
            shown = repr(self.support) if isinstance(self.support, str) else type(self.support)
            raise InputError(
                f"support={shown} is unknown. Give 'sequences', 'measures', or a Dataset of "
                "scenarios."
            )
        object.__setattr__(self, "radius", radius)
        object.__setattr__(self, "label_weight", weight)
        object.__setattr__(self, "order", int(one_of(self.order, "order", (1, 2))))

    @property
    def _budget(self) -> float:
        """``ρ^p``, the most that the adversary may pay on average."""
        return float(min(self.radius, _UNBOUNDED) ** self.order)

    @property
    def _moves_targets(self) -> bool:
        return self.label_weight < math.inf

    @property
    def _shape(self) -> tuple[Any, ...]:
        """All but the radius. One attack serves all balls of the same shape."""
        return self.label_weight, self.order, self.support

    @property
    def _record(self) -> dict[str, Any]:
        """The ball as `Training` holds it."""
        return {
            "radius": self.radius,
            "label_weight": self.label_weight,
            "order": self.order,
            "support": self.support if isinstance(self.support, str) else "scenarios",
        }

    @property
    def _seen(self) -> Seen:
        """The scenarios, if they steer training."""
        return self.support._seen if self.radius and isinstance(self.support, Dataset) else NOTHING

    def _cost(self, inputs: Floats, targets: Floats) -> Floats:
        """Return ``d^p`` from the squared distances of inputs and of targets."""
        if self._moves_targets:
            distance = np.sqrt(inputs) + self.label_weight * np.sqrt(targets)
        else:
            distance = np.where(targets > 0, np.inf, np.sqrt(inputs))
        return np.asarray(distance if self.order == 1 else distance**2)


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
