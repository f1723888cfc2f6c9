"""Supports that are listed in full: scenarios, and all quantized measures of a tiny problem."""

from abc import ABC, abstractmethod

import numpy as np

from dro_transformer._support import Floats, Ints, Levels
from dro_transformer.model import Transformer
from dro_transformer.robust.envelopes import Envelopes, Points


class Table(ABC):
    """The places that mass may go, and the cost of each move, which no model changes.

    `costs` has shape (samples, places), and is infinite where a move is not allowed.
    """

    costs: Floats

    @abstractmethod
    def losses(self, model: Transformer) -> Floats:
        """Return the loss at each place."""

    @abstractmethod
    def atoms(self, places: Ints) -> Levels:
        """Return the levels of some places, with shape (places, 2, tokens, dim)."""

    def envelopes(self, model: Transformer) -> Envelopes:
        from dro_transformer.robust.envelope_kernels import undominated

        losses, kept = self.losses(model), np.empty(self.costs.size, np.int64)
        count = undominated(self.costs, np.argsort(-losses, kind="stable"), kept)
        samples, places = np.divmod(np.sort(kept[:count]), len(losses))
        points = Points(samples, self.costs[samples, places], losses[places], self.atoms(places))
        return Envelopes.of(points)
