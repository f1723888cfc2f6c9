"""How a model with fixed token mixing moves, as linear maps of the moves of its activations.

If no head's scores depend on the tokens, a layer is linear but for its hidden units and its clip.
Treat the move of each of those as a variable. The moves of their arguments and of the outputs are
then sparse linear maps of the variables, the same for every sample. A clip is left out where
interval arithmetic shows that it never acts.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dro_transformer._support import Bools, Floats, InputError
from dro_transformer.layers import TIE_NUDGE, Form, Weights, clip_to, image, round_off
from dro_transformer.model import Network, scored_entries
from dro_transformer.robust.relaxed.quadratic import Centres, Quadratic

MAX_BANDWIDTH = 4096  # variables that one output depends on; a factorization costs their cube
_FORM = Form("the quadratic bound", {"residual", "causal", "position_bias"}, {"relu", "tanh"})


def obstacle(network: Network) -> str | None:
    """Say why the quadratic bound does not cover a model, or return None if it does."""
    setting = network.setting
    if lacking := _FORM.unsupported(setting.layer):
        return f"its layers have {' and '.join(lacking)}"
    if not setting.loss.separable:
        return "its loss is not a squared error between tokens of the same position"
    if not setting.equal_masses:
        return "its tokens have unequal masses"
    if network.constant:
        return None
    if setting.beta and not all(one.fixed_mixing or not one.V.any() for one in network.weights):
        return "its attention depends on the tokens"
    units = sum(one.b.size + setting.dim for one in network.weights) + 2 * setting.input_dim
    if _span(network) * units > 2 * MAX_BANDWIDTH:
        return f"each output depends on more than about {MAX_BANDWIDTH:,} inputs and units"
    return None


def _span(network: Network) -> int:
    """Count the tokens from the first to the last that any one output depends on."""
    setting = network.setting
    tokens, layer = setting.tokens, setting.layer
    rows, columns = np.indices((tokens, tokens))
    lags = abs(rows - columns)
    span = sum(int(lags[layer.mixing(one).any(axis=0)].max()) for one in network.weights)
    path = setting.linear_in_box.reshape(tokens, -1, tokens, setting.dim).any(axis=(1, 3))
    return min(max(span, int(lags[path].max(initial=0))) + 1, tokens)


class _Activations(NamedTuple):
    """One stage's activations. Each is ``tanh``, or clips its argument between `low` and `high`."""

    present: Bools  # which of the stage's coordinates have one
    low: Floats
    high: Floats
    kinked: bool


class Increments:
    """The maps of `Quadratic` for one model, and what they need from each sample.

    An entry of ``δ`` moves one reading by `steps` in the box, of shape (input_dim,); inputs whose
    step is 0 stay. If `label_step` is above 0, further entries move the targets by that much. The
    rows of ``C`` are the scored entries, weighted so that a loss is the sum of their squares.
    """

    def __init__(self, network: Network, steps: Floats, label_step: float = 0.0):
        from scipy import sparse

        if reason := obstacle(network):
            raise InputError(f"The quadratic bound does not cover this model: {reason}.")
        self.network, setting = network, network.setting
        self._base = setting.base
        tokens, dim = setting.tokens, setting.dim
        self.scored = scored_entries(setting)
        self.row_weight = float(self.scored.any(axis=1).sum() ** -0.5)
        self._stages = [] if network.constant else list(self._activations(steps > 0))
        self.moved = np.broadcast_to(steps > 0, (tokens, len(steps)))

        # Number the variables: the readings, the targets, then each stage's activations.
        labels = self.scored & bool(label_step)
        masks = [self.moved, labels, *(np.tile(s.present, (tokens, 1)) for s in self._stages)]
        ends = np.cumsum([0, *(mask.sum() for mask in masks)])
        first_kinds = np.cumsum([1, *(mask.shape[1] for mask in masks[2:])])
        kinds = [np.zeros(ends[2], int)]
        kinds += [first + m.nonzero()[1] for first, m in zip(first_kinds, masks[2:], strict=False)]

        def variables(stage: int, width: int) -> Any:
            """Map ``ξ`` to the tokens of this width whose coordinates are one stage's variables."""
            token, coordinate = masks[stage].nonzero()
            entries = (token * width + coordinate, np.arange(*ends[stage : stage + 2]))
            return sparse.csr_array((np.ones(len(token)), entries), (tokens * width, ends[-1]))

        def on_tokens(matrix: Floats, mixing: Floats | None = None) -> Any:
            across = sparse.eye_array(tokens) if mixing is None else sparse.csr_array(mixing)
            return sparse.kron(across, sparse.csr_array(matrix), format="csr")

        arguments = [sparse.csr_array((0, ends[-1]))]

        def activate(argument: Any) -> Any:
            """Record the next stage's arguments, and put its variables in their place."""
            present = masks[stage := len(arguments) + 1]
            arguments.append(argument[np.flatnonzero(present)])
            return (
                variables(stage, present.shape[1]) + on_tokens(np.diag(1.0 - present[0])) @ argument
            )

        raw = on_tokens(np.diag(np.pad(steps, (0, dim - len(steps))))) @ variables(0, dim)
        outputs = sparse.csr_array(setting.linear_in_box) @ raw
        if self._stages:
            moves = activate(raw)
            for one in network.weights:
                unclipped = on_tokens(one.W) @ activate(on_tokens(one.A) @ moves)
                for mixing, V in zip(self._base.layer.mixing(one), one.by_head[2], strict=True):
                    unclipped += on_tokens(np.eye(dim), mixing) @ (on_tokens(V) @ moves)
                moves = activate(unclipped + moves if setting.residual else unclipped)
            outputs += moves
        self._rows = np.flatnonzero(np.pad(self.scored, ((0, 0), (0, dim - setting.target_dim))))
        self._all_outputs = outputs
        C = self.row_weight * outputs[self._rows] - label_step * variables(1, dim)[self._rows]
        A, inputs = sparse.vstack(arguments, format="csr"), int(ends[2])
        self._A, self._inputs = A, inputs
        self._live = _live_units(A, C, inputs)
        kept = np.flatnonzero(np.append(np.ones(inputs, bool), self._live))
        self.maps = Quadratic(
            A[np.flatnonzero(self._live)][:, kept],
            C[:, kept],
            np.concatenate([mask.nonzero()[0] for mask in masks])[kept],
            np.unique(np.concatenate(kinds)[kept], return_inverse=True)[1],
        )

    def _activations(self, moving: Bools) -> Iterator[_Activations]:
        """Yield the clip of the inputs, and then each layer's hidden units and its clip."""
        setting, layer = self._base, self._base.layer
        grid, filler = setting.grid, setting.inputs.filler
        yield _Activations(
            np.pad(moving, (0, setting.dim - len(moving))), grid.low, grid.high, True
        )
        given = np.arange(setting.dim) < setting.input_dim
        low = np.where(given, grid.low, filler.min(axis=0))
        high = np.where(given, grid.high, filler.max(axis=0))
        for one in self.network.weights:
            units = np.ones(one.b.size, bool)
            yield _Activations(units, 0.0 * units, np.inf * units, layer.activation == "relu")
            low, high = image(layer, one, low, high)
            yield _Activations((low <= grid.low) | (high >= grid.high), grid.low, grid.high, True)

    def centres(self, x: Floats, y: Floats) -> Centres:
        """Return the residuals and the activations' states at samples in the user's units."""
        setting, layer = self._base, self._base.layer
        tokens = setting.inputs.to_box(x, quiet=True, clip=False)
        if not self._stages:  # the output of the layers is a constant, which needs no allowance
            none = np.empty((0, len(x)))
            return Centres(self.residuals(self.network.predict(x, quiet=True), y), none, none, none)
        arguments = [tokens]
        for one in self.network.weights:
            tokens = clip_to(setting.grid, tokens)
            arguments += [tokens @ one.A.T + one.b, tokens := layer.unclipped(tokens, one)]
        predictions = setting.predictions(x, clip_to(setting.grid, tokens))
        states = []
        for stage, argument in zip(self._stages, arguments, strict=True):
            above, below = argument - stage.low, stage.high - argument
            inside = (above >= 0) & (below >= 0) & stage.kinked
            least = np.where(above < 0, -np.inf, -abs(below))
            most = np.where(below < 0, np.inf, abs(above))
            state = np.stack([inside, least, most]) if stage.kinked else np.zeros((3, *least.shape))
            states.append(state[..., stage.present].reshape(3, len(x), -1))
        slopes, least, most = np.ascontiguousarray(np.concatenate(states, 2)[..., self._live].mT)
        return Centres(self.residuals(predictions, y), slopes, least, most)

    def residuals(self, predictions: Floats, y: Floats) -> Floats:
        """Return the weighted errors on the scored entries, with a column for each sample."""
        errors = (predictions - y) / self._base.targets.scale
        return np.ascontiguousarray(self.row_weight * errors[:, self.scored].T)

    @cached_property
    def rounding(self) -> Floats:
        """Bound how far rounding takes each output coordinate from the base model's, in the box."""
        setting = self.network.setting
        if not (setting.quantized and self._stages):
            return np.zeros(setting.target_dim)
        step = setting.grid.step
        error = (0.5 + 2 * TIE_NUDGE) * step
        for one in self.network.weights:
            own = (0.5 + 2 * TIE_NUDGE + round_off(setting.layer, one)) * step
            error = np.minimum(
                _gain(one, setting.residual) @ error + own, step * setting.grid.levels
            )
        return error[: setting.target_dim]

    def largest_moves(self) -> Floats:
        """Bound each output's move in the box if no entry of ``δ`` exceeds 1: (tokens, target_dim).

        An activation moves by ``(a + u) / 2`` for some ``|u| ≤ |a|``. Substituting that keeps the
        signs along the paths through ``a``, so the bound is exact for a linear model.
        """
        from scipy import sparse

        setting, A, inputs = self._base, self._A, self._inputs
        direct = sparse.hstack([A[:, :inputs], sparse.eye_array(A.shape[0])], format="csr") / 2
        units = direct  # their moves, as a map of (δ, u); each pass settles one more stage
        for _ in self._stages[1:]:
            units = direct + A[:, inputs:] @ units / 2
        variables = sparse.vstack([sparse.eye_array(inputs, A.shape[1]), units], format="csr")
        arguments, sizes = abs(A @ variables), np.ones(A.shape[1])
        for _ in self._stages:
            sizes[inputs:] = arguments @ sizes
        moves = (abs(self._all_outputs @ variables) @ sizes).reshape(setting.tokens, -1)
        return np.asarray(moves[:, : setting.target_dim] + 2 * self.rounding)


def _gain(weights: Weights, residual: bool) -> Floats:
    """Return a matrix that takes bounds on the errors of a layer's inputs to its outputs'."""
    gain = abs(weights.W) @ abs(weights.A) + abs(weights.by_head[2]).sum(axis=0)
    return np.asarray(gain + residual * np.eye(len(gain)))


def _live_units(A: Any, C: Any, inputs: int) -> Bools:
    """Mark the activations that the inputs can move, and that can move an output."""
    A, direct = abs(A), abs(C).sum(axis=0)[inputs:] > 0
    moving = heard = np.zeros(A.shape[0], bool)
    while True:
        reached = A @ np.append(np.ones(inputs), moving) > 0
        feeding = direct | (A.T @ heard.astype(float) > 0)[inputs:]
        if np.array_equal(reached, moving) and np.array_equal(feeding, heard):
            return np.asarray(moving & heard)
        moving, heard = reached, feeding
