"""Supports that are listed in full: scenarios, and all quantized measures of a tiny problem."""

from abc import abstractmethod

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.model import Network
from dro_transformer.robust.adversaries.attack import Attack
from dro_transformer.robust.adversaries.support import Support
from dro_transformer.robust.envelopes import Envelopes, Points


class Table(Support):
    """The places that mass may go, and the cost of each move, which no model changes.

    `costs` has shape (samples, places), and is infinite where a move is not allowed.
    """

    costs: Floats

    @abstractmethod
    def losses(self, network: Network) -> Floats:
        """Return the loss at each place."""

    @abstractmethod
    def atoms(self, places: Ints) -> Array:
        """Return some places as `law` takes them, with shape (places, 2, tokens, dim)."""

    def attack(self, network: Network) -> Attack:
        from dro_transformer.robust.envelope_kernels import undominated

        losses, kept = self.losses(network), np.empty(self.costs.size, np.int64)
        count = undominated(self.costs, np.argsort(-losses, kind="stable"), kept)
        samples, places = np.divmod(np.sort(kept[:count]), len(losses))
        points = Points(samples, self.costs[samples, places], losses[places], self.atoms(places))
        return Attack(Envelopes.of(points), self.centre.weights)
