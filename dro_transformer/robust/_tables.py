"""Supports that are listed in full: scenarios, and all quantized measures of a tiny problem."""

from abc import ABC, abstractmethod

import numpy as np

from dro_transformer._arrays import Floats, Ints, Levels
from dro_transformer.model._transformer import Transformer
from dro_transformer.robust._envelopes import Envelopes, Points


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
        losses = self.losses(model)
        order = np.argsort(-losses, kind="stable")
        # Only a place that is cheaper than all with a greater loss can be a vertex.
        kept = []
        for costs in self.costs:
            cheapest = np.minimum.accumulate(costs[order])
            kept.append(order[cheapest < np.append(np.inf, cheapest[:-1])])
        samples = np.repeat(np.arange(len(kept)), [len(places) for places in kept])
        places = np.concatenate(kept)
        points = Points(samples, self.costs[samples, places], losses[places], self.atoms(places))
        return Envelopes.of(points)
