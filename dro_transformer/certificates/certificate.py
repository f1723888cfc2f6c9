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
        Whether the bound says no more than the range of the loss does.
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
    # Those of the hold-out samples, if they are independent draws.
    _errors: Floats = field(default_factory=lambda: np.empty(0), compare=False)

    @property
    def mse_bound(self) -> float:
        """The headline: the best bound on the true error. It is infinite without `target_range`."""
        return self._best("mse", True, self.largest_mse)

    @property
    def base_mse_bound(self) -> float:
        """The same for the base model, ``predict(x, quantized=False)``."""
        return self._best("mse", False, self.largest_base_mse)

    @property
    def informative(self) -> bool:
        """Whether `mse_bound` is below `mean_mse`, the error of ignoring the input."""
        return self.mean_mse is not None and self.mse_bound < self.mean_mse

    @property
    def mse_limit(self) -> float | None:
        """What no valid bound from the same samples can go much below. None if there is no route.

        A law that gives `largest_mse` the chance ``1 - δ^(1/n)`` could have made those samples.
        """
        if not (routes := self._open("mse", True)) or not 0 < self.largest_mse < math.inf:
            return None
        terms = min(routes, key=lambda route: route.bound or 0.0).terms
        share, samples = terms["empirical_mse"] / self.largest_mse, int(terms["samples"])
        return self.largest_mse * least_upper_mean(share, samples, math.log(self.delta))

    def quantile_bound(self, share: float = 0.9) -> float:
        """Bound the error of all but a few new sequences, from the hold-out set.

        This needs no range of the targets. Each such bound fails with probability at most `delta`
        of its own, which is not counted with that of the other bounds.

        Parameters
        ----------
        share : float
            The share of new sequences that the bound is to hold for.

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
        share, count = probability(share, "share"), len(self._errors)
        # The error of rank k + 1 is too low if more than k samples fall below the true quantile.
        k = bisect.bisect(range(count), False, key=lambda k: bdtrc(k, count, share) <= self.delta)
        return float(np.partition(self._errors, k)[k]) if k < count else math.inf

    @property
    def risk_bound(self) -> float:
        """The best bound on the quantized model's true risk, which is against *rounded* targets.

        On a coarse grid it can be far below the error on the user's targets: see `mse_bound`.
        """
        return self._best("risk", True, self.largest_loss)

    @property
    def base_risk_bound(self) -> float:
        """The best bound on the base model's true risk."""
        return self._best("risk", False, self.largest_base_loss)

    @property
    def excess_bound(self) -> float:
        """The best bound on the risk of `risk_bound`, less the least in the model's class."""
        return self._best("excess_risk", True, self.risk_bound)

    @property
    def vacuous(self) -> bool:
        """Whether no route beats `largest_loss` or, for a model without a risk, `largest_mse`."""
        if self.largest_loss == math.inf:
            return self.mse_bound >= self.largest_mse
        return self.risk_bound >= self.largest_loss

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
        )  # fmt: skip
        return {name: getattr(self, name) for name in names} | {
            "target_range": self.target_range and [list(end) for end in self.target_range],
            "quantile_bounds": {str(share): self.quantile_bound(share) for share in _QUANTILES},
            "ball": self.ball and ball_record(self.ball),
            "routes": {name: asdict(route) for name, route in self.routes.items()},
            "caveats": list(self.caveats),
        }

    def __repr__(self) -> str:
        names = ("mse_bound", "informative", "measured_mse", "mean_mse", "delta", "target_range")
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in (*names, "caveats"))
        return f"Certificate({shown})"

    def _open(self, quantity: Quantity, quantized: bool) -> list[Route]:
        return [
            route
            for route in self.routes.values()
            if (route.quantity, route.quantized) == (quantity, quantized) and not route.withheld
        ]

    def _best(self, quantity: Quantity, quantized: bool, ceiling: float) -> float:
        bounds = (route.bound for route in self._open(quantity, quantized))
        return min([ceiling, *(bound for bound in bounds if bound is not None)])
