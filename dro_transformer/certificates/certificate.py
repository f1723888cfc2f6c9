"""What `certify` returns."""

import bisect
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from scipy.special import bdtrc

from dro_transformer._support import Floats, least_upper_mean, probability
from dro_transformer.robust import WassersteinBall, ball_record

Quantity = Literal["mse", "shifted_mse", "risk", "best_risk", "excess_risk", "shifted_risk"]

_QUANTILES = (0.5, 0.9, 0.99)  # in `to_dict`


@dataclass(frozen=True, kw_only=True)
class Route:
    """One way to bound a quantity, or the reason why it is closed.

    Attributes
    ----------
    quantity : {"mse", "shifted_mse", "risk", "best_risk", "excess_risk", "shifted_risk"}
        In the user's units: the model's true mean squared error, or its largest under a shift. In
        the units of the box: its true risk; the least in its class; their difference; or its
        largest under a shift. The bound on ``"best_risk"`` is a lower bound.
    quantized : bool
        Whether it is about the model of ``predict``, or the base model.
    bound : float or None
        None if the route is withheld. Infinite if no float holds it.
    vacuous : bool
        Whether the bound says no more than the range of the loss does or, for a mean squared error,
        is no better than the error of a constant prediction.
    terms : dict of str to float
        What the bound is made of. ``delta`` is its share of the certificate's.
    withheld : str or None
        The assumption that fails, and the remedy.
    """

    quantity: Quantity
    quantized: bool
    bound: float | None = None
    vacuous: bool = False
    terms: dict[str, float] = field(default_factory=dict)
    withheld: str | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate:
    """Bounds that all hold together with probability ``1 - delta``. The headline is `mse_bound`.

    The probability is over the draw of independent samples, and new data must come from their law.
    An *error* is ``mean((predict(x) - y)**2)`` over the scored entries, in the user's units. A
    *risk* is in the units of the box, against targets that are clipped to the model's range and,
    for the quantized model, rounded to its grid.

    Attributes
    ----------
    delta : float
    target_range : (tuple of float, tuple of float) or None
        The low and the high end of each target coordinate. `mse_bound` assumes that no target lies
        outside, which no sample can prove. None if no range is known, or the samples refute it.
    condition : str or None
        That assumption as a clause, to quote with the bound. With a linear path it is also about
        the predictions, which have no range of their own.
    range_guessed : bool
        Whether the range is a guess from the training data, and not one that the user stated.
    dependent : bool
        Whether the samples are windows of a series. Then nothing is proved.
    mse_interval : (float, float) or None
        For such windows, a block-bootstrap interval of level ``1 - delta`` around the error on the
        hold-out set. It is an estimate, and not a bound.
    measured_mse, mean_mse : float or None
        The error of the model, and that of predicting the mean target at each position, on the
        same samples. The mean is their own, so no model that ignores its input can beat it.
    measured_on : {"holdout", "training"} or None
        Which samples those are.
    largest_mse, largest_base_mse : float
        No sample within `target_range` gives the model, or the base model, a larger error.
    largest_loss, largest_base_loss : float
        The same for the risk. Infinite for a model that is not a `Transformer`.
    ball : WassersteinBall or None
        The shifts that the routes under shift cover.
    routes : dict of str to Route
        Every route by name, also the vacuous and the withheld ones.
    caveats : tuple of str
        What the reader must know that no formula shows.
    """

    delta: float
    largest_loss: float
    largest_base_loss: float
    routes: dict[str, Route]
    caveats: tuple[str, ...]
    target_range: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    measured_mse: float | None = None
    mean_mse: float | None = None
    measured_on: Literal["holdout", "training"] | None = None
    largest_mse: float = math.inf
    largest_base_mse: float = math.inf
    ball: WassersteinBall | None = None
    condition: str | None = None
    range_guessed: bool = False
    dependent: bool = False
    mse_interval: tuple[float, float] | None = None
    # The errors of independent hold-out samples, as `Evidence.readings` gives them, and bounds on
    # those under the shift. The latter are None if no shift was named.
    _errors: tuple[Floats, ...] = field(default=(), compare=False)
    _shifted_errors: tuple[Floats, ...] | None = field(default=None, compare=False)

    @property
    def mse_bound(self) -> float:
        """The headline: the best bound on the true error. It is infinite without `target_range`."""
        return best_bound(self.routes, "mse", True, self.largest_mse)

    @property
    def base_mse_bound(self) -> float:
        """The same for the base model, ``predict(x, quantized=False)``."""
        return best_bound(self.routes, "mse", False, self.largest_base_mse)

    @property
    def shift_mse_bound(self) -> float:
        """The bound on the error under every law in `ball` around the true one, or infinity."""
        return best_bound(self.routes, "shifted_mse", True, math.inf)

    @property
    def informative(self) -> bool:
        """Whether `mse_bound` is below `mean_mse`, the error of ignoring the input."""
        return self.mean_mse is not None and self.mse_bound < self.mean_mse

    @property
    def mse_limit(self) -> float | None:
        """What no valid bound from the same samples can go much below. None if there is no route.

        A law that gives `largest_mse` the chance ``1 - δ^(1/n)`` could have made those samples.
        """
        if (
            not (routes := _open_routes(self.routes, "mse", True))
            or not 0 < self.largest_mse < math.inf
        ):
            return None
        terms = min(routes, key=lambda route: route.bound or 0.0).terms
        share, samples = terms["empirical_mse"] / self.largest_mse, int(terms["samples"])
        return self.largest_mse * least_upper_mean(share, samples, math.log(self.delta))

    def quantile_bound(self, share: float = 0.9, *, shifted: bool = True) -> float:
        """Bound the error of all but a few new sequences, from the hold-out set.

        This needs no range of the targets. Each such bound fails with probability at most `delta`
        of its own, which is not counted with that of the other bounds.

        Under the ball of a shift, it holds when every reading is off by at most its size. Under
        any other ball, or without a hold-out set, it is Markov's inequality on `shift_mse_bound`,
        and rests on the range too.

        Parameters
        ----------
        share : float
            The share of new sequences that the bound is to hold for.
        shifted : bool
            False leaves the certificate's ball aside.

        Returns
        -------
        float
            At least `share` of new sequences have a mean squared error of at most this. It is
            infinite with fewer than ``ln(delta) / ln(share)`` hold-out samples: 29, by default.

        Examples
        --------
        >>> import dro_transformer as dt
        >>> x = np.linspace(0, 1, 29).reshape(29, 1, 1)
        >>> certificate = dt.certify(lambda x: x / 2, holdout=dt.Dataset(x, x))
        >>> certificate.quantile_bound(0.9), certificate.quantile_bound(0.99)
        (0.25, inf)
        """
        share, readings = probability(share, "share"), self._errors
        if shifted and self._shifted_errors is not None:
            readings = self._shifted_errors
            if not readings:
                return self.shift_mse_bound / (1 - share)
        return max((_quantile_limit(own, share, self.delta) for own in readings), default=math.inf)

    @property
    def risk_bound(self) -> float:
        """The best bound on the quantized model's true risk, which is against *rounded* targets.

        On a coarse grid it can be far below the error on the user's targets: see `mse_bound`.
        """
        return best_bound(self.routes, "risk", True, self.largest_loss)

    @property
    def base_risk_bound(self) -> float:
        """The best bound on the base model's true risk."""
        return best_bound(self.routes, "risk", False, self.largest_base_loss)

    @property
    def excess_bound(self) -> float:
        """The best bound on the risk of `risk_bound`, less the least in the model's class."""
        return best_bound(self.routes, "excess_risk", True, self.risk_bound)

    @property
    def vacuous(self) -> bool:
        """Whether `mse_bound` is no better than the error of a constant prediction.

        If that error is not known, whether no route beats the range of the loss.
        """
        if self.mean_mse is None:
            return self.risk_bound >= self.largest_loss
        return not self.informative

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain numbers, strings, lists and dictionaries.

        Returns
        -------
        dict
            The attributes by name, and ``quantile_bounds`` for the shares 0.5, 0.9 and 0.99.

        Examples
        --------
        >>> import dro_transformer as dt
        >>> x = np.linspace(0, 1, 9).reshape(9, 1, 1)
        >>> dt.certify(lambda x: x, holdout=dt.Dataset(x, x)).to_dict()["quantile_bounds"]
        {'0.5': 0.0, '0.9': inf, '0.99': inf}
        """
        names = (
            "mse_bound", "informative", "measured_mse", "mean_mse", "measured_on", "mse_limit",
            "base_mse_bound", "largest_mse", "largest_base_mse", "risk_bound", "vacuous",
            "base_risk_bound", "excess_bound", "largest_loss", "largest_base_loss", "delta",
            "shift_mse_bound", "condition", "range_guessed", "dependent",
        )  # fmt: skip
        return {name: getattr(self, name) for name in names} | {
            "target_range": self.target_range and [list(end) for end in self.target_range],
            "mse_interval": self.mse_interval and list(self.mse_interval),
            "quantile_bounds": {str(share): self.quantile_bound(share) for share in _QUANTILES},
            "ball": self.ball and ball_record(self.ball),
            "routes": {name: asdict(route) for name, route in self.routes.items()},
            "caveats": list(self.caveats),
        }

    def __repr__(self) -> str:
        names = ("mse_bound", "vacuous", "condition", "measured_mse", "mean_mse", "delta")
        if self.dependent:
            names = ("dependent", "measured_mse", "mse_interval", "mean_mse", "mse_bound", "delta")
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "caveats"))
        return f"Certificate({shown})"


def best_bound(
    routes: dict[str, Route], quantity: Quantity, quantized: bool, ceiling: float
) -> float:
    """Return the least of the routes' upper bounds on a quantity, and at most `ceiling`."""
    bounds = (route.bound for route in _open_routes(routes, quantity, quantized))
    return min([ceiling, *(bound for bound in bounds if bound is not None)])


def _open_routes(routes: dict[str, Route], quantity: Quantity, quantized: bool) -> list[Route]:
    """Return the routes to a quantity that are not withheld."""
    return [
        route
        for route in routes.values()
        if (route.quantity, route.quantized) == (quantity, quantized) and not route.withheld
    ]


def _quantile_limit(errors: Floats, share: float, delta: float) -> float:
    """Return the least order statistic above the true quantile, but for a chance `delta`."""
    count = len(errors)
    # The error of rank k + 1 is too low if more than k samples fall below the true quantile.
    k = bisect.bisect(range(count), False, key=lambda k: bdtrc(k, count, share) <= delta)
    return float(np.partition(errors, k)[k]) if k < count else math.inf
