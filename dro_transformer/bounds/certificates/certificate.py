"""What `certify` returns."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Quantity = Literal["risk", "best_risk", "excess_risk", "shifted_risk"]


@dataclass(frozen=True, kw_only=True)
class Route:
    """One way to bound a quantity, or the reason why it is closed.

    Attributes
    ----------
    quantity : {"risk", "best_risk", "excess_risk", "shifted_risk"}
        The model's true risk; the least true risk in its class; their difference; or the model's
        largest risk under a shift. The bound on ``"best_risk"`` is a lower bound.
    quantized : bool
        Whether it is about the quantized model or the base one.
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


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """Bounds that all hold together with probability ``1 - delta``, in the units of the box.

    The probability is over the draw of independent samples. The loss is against targets clipped to
    the model's range.

    Attributes
    ----------
    delta : float
    largest_loss, largest_base_loss : float
        No sample gives the quantized, or the base, model a larger loss.
    routes : dict of str to Route
        Every route by name, also the vacuous and the withheld ones.
    caveats : tuple of str
        What the reader must know that no formula shows.
    """

    delta: float
    largest_loss: float
    largest_base_loss: float
    routes: dict[str, Route] = field(repr=False)
    caveats: tuple[str, ...]

    @property
    def risk_bound(self) -> float:
        """The headline: the best bound on the quantized model's true risk."""
        return self._best("risk", quantized=True)

    @property
    def base_risk_bound(self) -> float:
        """The best bound on the base model's true risk."""
        return self._best("risk", quantized=False)

    @property
    def excess_bound(self) -> float:
        """The best bound on the quantized model's true risk, less the least in its class."""
        return min(self._best("excess_risk", quantized=True), self.risk_bound)

    @property
    def vacuous(self) -> bool:
        """Whether the headline is only `largest_loss`, because no route gives less."""
        return self.risk_bound >= self.largest_loss

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain numbers, strings, lists and dictionaries."""
        headlines = ("risk_bound", "vacuous", "base_risk_bound", "excess_bound")
        record = {name: getattr(self, name) for name in headlines} | asdict(self)
        return record | {"caveats": list(self.caveats)}

    def _best(self, quantity: Quantity, quantized: bool) -> float:
        bounds = [
            route.bound
            for route in self.routes.values()
            if (route.quantity, route.quantized) == (quantity, quantized)
            and route.bound is not None
        ]
        return min([self.largest_loss if quantized else self.largest_base_loss, *bounds])
