"""The samples behind a bound, and the price of having chosen the model on them."""

import math
from dataclasses import dataclass

import numpy as np

from dro_transformer._support import Floats, upper_mean_of_sample
from dro_transformer.certificates.kl import upper_limit
from dro_transformer.data import Dataset


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Training samples, which pay for a union over all policies, or a hold-out set.

    A saved model knows its mean losses but not its samples, so `data` may be None.
    """

    samples: int
    log_policies: float
    data: Dataset | None

    def upper_limit(self, losses: Floats | float, largest: float, delta: float) -> float:
        """Bound the true mean of a loss in ``[0, largest]``, from its values or only their mean."""
        if not 0 < largest < math.inf:
            return largest
        if isinstance(losses, float):
            return upper_limit(losses, largest, self.price(delta))
        log_delta = math.log(delta) - self.log_policies
        return largest * upper_mean_of_sample(np.clip(losses / largest, 0, 1), log_delta)

    def price(self, delta: float) -> float:
        return (self.log_policies - math.log(delta)) / self.samples

    def terms(self, delta: float) -> dict[str, float]:
        return {"samples": self.samples, "log_policies": self.log_policies, "delta": delta}
