"""Proposals of certified training: from a problem's units to those of the descent, and back."""

import math

import numpy as np
from numpy.random import Generator

from dro_transformer._support import Budget, Floats, InputError
from dro_transformer.control import Problem, Solution
from dro_transformer.layers import ActionSet, Weights
from dro_transformer.model import Transformer, network_of, scored_entries, setting_of
from dro_transformer.refinement.quadratic import (
    SEGMENT,
    CertifiedDescent,
    MixingLayer,
    Proposal,
    Samples,
)
from dro_transformer.robust import WassersteinBall, input_units, with_linear_path

_MOST_TOKENS = 2**14  # in the samples that the descent sees
_STARTS = 4
# Steps of L-BFGS at effort 1. Each start takes the first three: on the risk, on the multipliers
# alone, and on the bound. The best start takes the fourth, and the fifth is for more data.
_FIT_STEPS, _MULTIPLIER_STEPS, _FIRST_STEPS, _STEPS, _REFIT_STEPS = 40, 20, 120, 500, 200
# The shares of its departure from the linear model that a proposal may keep. A correction that
# rests on a few episodes of a series often helps at half its size, where all of it harms.
_SHRINKAGES = (1.0, 0.75, 0.5)
_FILL = 0.99  # of the box, which the hidden tokens' interval bounds fill


class MixingProposer:
    """Proposes two layers with fixed mixing beside a linear path, from a robust linear model.

    The descent sees standardized inputs, and targets that are standardized by one factor in the
    box, so that it minimizes the problem's own loss. `effort` scales its number of steps.
    """

    def __init__(self, linear: Solution, ball: WassersteinBall, effort: float):
        self._linear, self._effort, problem = linear, effort, linear.problem
        setting = self._setting = setting_of(problem)
        data, scored = problem.data, scored_entries(setting)
        weights = data.weights
        if len(data) > (most := max(_MOST_TOKENS // setting.tokens, 32)):
            rows = np.searchsorted(np.cumsum(weights), (np.arange(most) + 0.5) / most)
            data, weights = data[rows.clip(max=len(data) - 1)], np.full(most, 1 / most)
        x = self._tokens = setting.inputs.to_box(data.x, quiet=True)
        x = x[..., : setting.input_dim]
        self._mean = x.mean(axis=(0, 1))
        self._spread = np.where(np.ptp(x, axis=(0, 1)) > 0, x.std(axis=(0, 1)), 1.0)
        # The layers learn what the linear model leaves, so that sets the scale of the targets.
        self._size = math.sqrt(linear.value * scored.any(axis=1).sum() / scored.sum())
        self._level = data.y.mean(axis=(0, 1))
        y = (data.y - self._level) / (self._size * setting.targets.scale)
        x, y = (
            np.ascontiguousarray(a.transpose(1, 2, 0)) for a in ((x - self._mean) / self._spread, y)
        )
        units = input_units(ball, problem) / (setting.inputs.scale * self._spread)
        units *= ball.radius * math.sqrt(setting.tokens)
        self._descent = CertifiedDescent(
            Samples(x, y, weights), units, scored, setting.causal, float(scored.sum())
        )

    def propose(self, rng: Generator, budget: Budget) -> list[Problem]:
        """Descend a little from several random starts, and then further from the best.

        Return that model, and its shrunken versions, for validation to choose from.
        """
        descent, starts = self._descent, []
        B, c = self._standardized_path(self._linear.model)
        count = _STARTS if self._setting.tokens <= 2 * SEGMENT else _STARTS // 2
        for done in range(count):
            point = descent.point(Proposal(descent.random_layers(rng), B, c))
            turn = budget.share(1 / (count - done + 2))
            point = descent.fit(point, self._steps(_FIT_STEPS), turn.share(0.3))
            starts.append(self._descend(point, _FIRST_STEPS, turn))
        point, _ = min(starts, key=lambda start: start[1])
        return self._shrunken(descent.descend(point, self._steps(_STEPS), budget)[0])

    def refit(self, model: Transformer, budget: Budget) -> Problem:
        """Descend further from a model that `propose` made, maybe on other data.

        The descent undoes any shrinkage, so return the version that predicts most like the start.
        """
        point = self._descent.point(self._proposal(model))
        x = self._setting.inputs.from_box(self._tokens)
        before = network_of(model, False).predict(x, quiet=True)

        def change(problem: Problem) -> float:
            after = network_of(problem.model([0, 0]), False).predict(x, quiet=True)
            moves = (after - before) / self._setting.targets.scale
            return float((moves[:, self._descent.scored] ** 2).sum())

        return min(self._shrunken(self._descend(point, _REFIT_STEPS, budget)[0]), key=change)

    def _shrunken(self, point: Floats) -> list[Problem]:
        """Return a point's model, moved toward the linear model by each of the `_SHRINKAGES`."""
        descent = self._descent
        (first, second), B, c = model = descent.proposal(point)
        linear = Proposal(model.layers, *self._standardized_path(self._linear.model))
        _, B0, c0 = descent.proposal(descent.point(linear))  # as far as the path can express it
        problems = []
        for kept in _SHRINKAGES:
            layers = first, _with_outputs(second, np.full(len(second.W), kept))
            problems.append(
                self._problem(Proposal(layers, B0 + kept * (B - B0), c0 + kept * (c - c0)))
            )
        return problems

    def _steps(self, steps: int) -> int:
        return math.ceil(self._effort * steps)

    def _descend(self, point: Floats, steps: int, budget: Budget) -> tuple[Floats, float]:
        """Find multipliers for a point, and descend on the bound."""
        point = self._descent.with_multipliers(point, _MULTIPLIER_STEPS, budget)
        return self._descent.descend(point, self._steps(steps), budget)

    def _path_units(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the user's value of 0, and of a step of 1, for flattened inputs and targets."""
        inputs, targets, tokens = self._setting.inputs, self._setting.targets, self._setting.tokens
        parts = inputs.from_box(self._mean), self._spread * inputs.scale
        x_zero, x_step, y_zero, y_step = (
            np.tile(part, tokens) for part in (*parts, self._level, self._size * targets.scale)
        )
        return x_zero, x_step, y_zero, y_step

    def _standardized_path(self, model: Transformer) -> tuple[Floats, Floats]:
        """Return a model's linear path in the descent's units."""
        assert model.linear is not None
        (B, c), (x_zero, x_step, y_zero, y_step) = model.linear, self._path_units()
        return B * x_step / y_step[:, None], (c + B @ x_zero - y_zero) / y_step

    def _problem(self, proposal: Proposal) -> Problem:
        """Return the problem whose one policy is this model, with its tokens scaled into the box.

        The hidden tokens are scaled so that no input reaches their clip. Each layer gets one more
        unit, which is constant and carries the offsets.
        """
        setting, (first, second) = self._setting, proposal.layers
        own, inputs, targets = setting.dim, setting.input_dim, setting.target_dim
        width = max(own, hidden := len(first.W))
        middle = np.pad((setting.grid.low + setting.grid.high) / 2, (0, width - own))
        half = np.pad(
            (setting.grid.high - setting.grid.low) / 2, (0, width - own), constant_values=1
        )
        first, offset = _with_inputs(first, 1 / self._spread, -self._mean / self._spread)
        centre, radius = _interval(first, middle[:inputs], half[:inputs])
        step = np.maximum(radius, 1e-12) / (_FILL * half[:hidden])  # of the hidden coordinates
        zero = centre + offset - middle[:hidden] * step
        second, last_offset = _with_inputs(second, step, zero)
        actions = [
            _action(first, 1 / step, (offset - zero) / step, middle),
            _action(second, np.full(targets, self._size), middle[:targets], middle),
        ]
        x_zero, x_step, y_zero, y_step = self._path_units()
        B = proposal.B * y_step[:, None] / x_step
        c = (proposal.c + np.tile(last_offset, setting.tokens)) * y_step + y_zero - B @ x_zero
        # Move the correction's mean into the path, so that it has the most room in the box.
        model = with_linear_path(self._linear.problem, actions, B, c).model([0, 0])
        layer, tokens = setting_of(model, False).layer, self._inputs_of(model)
        mean = layer.unclipped(layer(tokens, model.weights[0]), model.weights[1])
        mean = (
            mean[:, self._descent.scored.any(axis=1), :targets].mean(axis=(0, 1)) - middle[:targets]
        )
        actions[1] = _action(second, np.full(targets, self._size), middle[:targets] - mean, middle)
        c += np.tile(mean * setting.targets.scale, setting.tokens)
        return with_linear_path(self._linear.problem, actions, B, c)

    def _inputs_of(self, model: Transformer) -> Floats:
        """Return the descent's samples as tokens of a model."""
        x = self._setting.inputs.from_box(self._tokens)
        return setting_of(model).inputs.to_box(x, quiet=True)

    def _proposal(self, model: Transformer) -> Proposal:
        """Undo `_problem`, for a model that may have another scaling."""
        setting, theirs = self._setting, setting_of(model)
        biased = all(one.position_bias is not None and one.heads > 1 for one in model.weights)
        if model.linear is None or len(model.weights) != 2 or not biased:
            raise InputError("The start is not a model of certified training.")
        hidden, targets = self._descent.width, setting.target_dim
        shapes = (hidden, setting.input_dim), (targets, hidden)
        layers = [_mixing_layer(w, *shape) for w, shape in zip(model.weights, shapes, strict=True)]
        x_zero, x_step = (part[: setting.input_dim] for part in self._path_units()[:2])
        zero = theirs.grid.low[: len(x_zero)] + (x_zero - theirs.inputs.low) / theirs.inputs.scale
        first, offset = _with_inputs(layers[0], x_step / theirs.inputs.scale, zero)
        tokens = list(network_of(model, False).flow(self._inputs_of(model)))[1][..., :hidden]
        step = np.maximum(tokens.std(axis=(0, 1)), 1e-6)
        second, offset = _with_inputs(layers[1], step, offset + model.weights[0].W[:hidden, -1])
        scale = theirs.targets.scale / (self._size * setting.targets.scale)
        offset = (offset + model.weights[1].W[:targets, -1] - theirs.targets.middle) * scale
        B, c = self._standardized_path(model)
        layers = [_with_outputs(first, 1 / step), _with_outputs(second, scale)]
        return Proposal(tuple(layers), B, c + np.tile(offset, setting.tokens))


def _mixing_layer(weights: Weights, rows: int, columns: int) -> MixingLayer:
    """Undo `_action` for a layer of this shape, without its constant unit."""
    (W, A, b, _, _, V), bias = weights, weights.position_bias
    assert bias is not None
    return MixingLayer(W[:rows, :-1], A[:-1, :columns], b[:-1], V[:, :rows, :columns], bias)


def _with_inputs(layer: MixingLayer, step: Floats, zero: Floats) -> tuple[MixingLayer, Floats]:
    """Rewrite a layer of ``z = step * t + zero`` as a layer of ``t``, and a constant to add."""
    W, A, b, V, bias = layer
    return MixingLayer(W, A * step, b + A @ zero, V * step, bias), V.sum(axis=0) @ zero


def _with_outputs(layer: MixingLayer, factor: Floats) -> MixingLayer:
    """Multiply each coordinate of a layer's output by its factor."""
    return layer._replace(W=layer.W * factor[:, None], V=layer.V * factor[:, None])


def _interval(layer: MixingLayer, middle: Floats, half: Floats) -> tuple[Floats, Floats]:
    """Return the middle and half the width of a box that holds a layer's outputs on a box."""
    W, A, b, V, _ = layer
    least, most = np.maximum(A @ middle + b + np.outer([-1, 1], abs(A) @ half), 0)
    centre = W @ (least + most) / 2 + V.sum(axis=0) @ middle
    return centre, abs(W) @ (most - least) / 2 + abs(V).sum(axis=0) @ half


def _action(layer: MixingLayer, factor: Floats, offset: Floats, middle: Floats) -> ActionSet:
    """Return the action ``factor * layer + offset``. Its further coordinates are at `middle`."""
    W, A, b, V, bias = _with_outputs(layer, factor)
    rows, columns = len(middle) - len(W), len(middle) - A.shape[1]
    W = np.column_stack([np.pad(W, ((0, rows), (0, 0))), np.append(offset, middle[len(W) :])])
    A, V = np.pad(A, ((0, 1), (0, columns))), np.pad(V, ((0, 0), (0, rows), (0, columns)))
    return ActionSet([W], [A], [np.append(b, 1.0)], V=[V], position_bias=[bias.clip(-300, 300)])
