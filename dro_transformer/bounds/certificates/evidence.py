"""The samples behind a bound, and the price of having chosen the model on them."""

import math
from dataclasses import dataclass

from dro_transformer.bounds.certificates.kl import upper_limit
from dro_transformer.data import Dataset


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Training samples, which pay for a union over all policies, or a hold-out set.

    A saved model knows its training risks but not its samples, so `data` may be None.
    """

    samples: int
    log_policies: float
    risk: float
    base_risk: float
    data: Dataset | None

    def upper_limit(self, mean: float, largest: float, delta: float) -> float:
        """Bound the true mean of a quantity in ``[0, largest]`` from its mean on these samples."""
        return upper_limit(mean, largest, self.price(delta))

    def price(self, delta: float) -> float:
        return (self.log_policies - math.log(delta)) / self.samples

    def terms(self, delta: float) -> dict[str, float]:
        return {"samples": self.samples, "log_policies": self.log_policies, "delta": delta}
