"""Classes of functions, and the best member of a class on a given law.

This is the whole proof of a floor. The other files only look for a law on which it gives much.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dro_transformer._support import Array, Floats, Ints
from dro_transformer.layers import Grid
from dro_transformer.model import Setting

Functions = Literal["all", "transformers"]
FUNCTIONS: tuple[Functions, ...] = ("all", "transformers")


@dataclass(frozen=True)
class FunctionClass:
    """Maps from input to output sequences, with what they all have in common.

    Attributes
    ----------
    rounded : bool
        They round their inputs to the grid, and their outputs lie on it.
    permutable : bool
        Permuting the input tokens permutes the outputs alike.
    causal : bool
        No output depends on a later token.
    """

    rounded: bool = False
    permutable: bool = False
    causal: bool = False

    @classmethod
    def named(cls, functions: Functions, setting: Setting) -> "FunctionClass":
        if functions == "all":
            return cls()
        layer, several = setting.layer, setting.tokens > 1
        return cls(
            True,
            several and layer.permutable and not setting.position,
            several and layer.reads_only_past,
        )

    @property
    def description(self) -> str:
        if not self.rounded:
            return "every function of the input"
        words = "every function from grid inputs to grid outputs"
        if self.permutable:
            return f"{words} that commutes with permutations of the tokens"
        return f"{words} that reads no later token" if self.causal else words

    def best_outputs(self, x: Floats, y: Floats, masses: Floats, grid: Grid) -> Floats:
        """Return the outputs of least risk on a law of tokens in the box.

        Tokens that the class cannot tell apart share one output. The best is the mean of their
        targets, or the level nearest to it. `masses`, of shape (atoms, tokens), are the weights of
        the tokens' errors in the risk.
        """
        groups = self._groups(grid.quantize(x) if self.rounded else x).ravel()
        masses, targets = masses.ravel(), y.reshape(len(groups), -1) - grid.low
        sums = np.stack([np.bincount(groups, masses * column) for column in targets.T], axis=1)
        totals = np.bincount(groups, masses)[:, None]
        means = np.divide(sums, totals, out=np.zeros_like(sums), where=totals > 0)
        if self.rounded:
            means = np.rint(means / grid.step) * grid.step
        return np.asarray(grid.low + means[groups].reshape(y.shape))

    def _groups(self, x: Floats) -> Ints:
        """Number the tokens of all atoms, so that those which must share an output are alike."""
        atoms, tokens, dim = x.shape
        values = numbered(x.reshape(-1, dim)).reshape(atoms, tokens)
        own = np.broadcast_to(np.arange(tokens), values.shape)
        if self.causal:
            context = values.copy()
            for token in range(1, tokens):
                context[:, token] = numbered(context[:, token - 1 : token + 1])
        elif self.permutable:
            own, context = values, numbered(np.sort(values, axis=1))[:, None]
        else:
            context = numbered(values)[:, None]
        pairs = np.stack(np.broadcast_arrays(context, own), axis=-1)
        return numbered(pairs.reshape(-1, 2)).reshape(atoms, tokens)


def numbered(rows: Array) -> Ints:
    """Give equal rows of a matrix the same number, and different rows different ones."""
    if rows.shape[1] == 0:
        return np.zeros(len(rows), np.int64)
    return np.unique(rows, axis=0, return_inverse=True)[1].ravel()
