"""The papers' constants: sizes of the box and grid, Lipschitz constants, quantization errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dro_transformer._support import (
    Floats,
    Ints,
    instance_of,
    log_product,
    one_of,
    product,
    real_number,
    whole_number,
)
from dro_transformer.control import Problem
from dro_transformer.data import Dataset, by_names
from dro_transformer.layers import (
    MAX_LEVELS,
    TIE_NUDGE,
    Family,
    Lattice,
    Listed,
    Weights,
    family_of,
    image,
    layer_constant,
    stacked,
    weight_constant,
)
from dro_transformer.measures import transport_cost
from dro_transformer.model import Network, Setting, Transformer, network_of, setting_of
from dro_transformer.robust import SUPPORTS


@dataclass(frozen=True)
class Geometry:
    """A setting, and whether a ball lets samples be any quantized `measures`."""

    setting: Setting
    measures: bool = False

    def __post_init__(self) -> None:
        self.setting.refuse_linear_path("The paper's analysis")
        self.setting.loss.require_quadratic("The paper's analysis")
        if self.measures:
            self.setting.require_movable_positions("support='measures'", "Use 'sequences'.")

    @property
    def keeps_positions(self) -> bool:
        """Whether no optimal plan between two samples moves mass to another position."""
        return self.setting.keeps_positions and not self.measures

    @property
    def atoms(self) -> int:
        """``N'``: an optimal plan moves mass in multiples of ``1 / N'``."""
        if self.setting.equal_masses and not self.measures:
            return self.setting.tokens
        return math.lcm(self.setting.tokens, self.setting.resolution)

    @property
    def diameter(self) -> float:
        """``D_X``, the largest distance between two measures."""
        setting = self.setting
        if self.keeps_positions:
            return setting.diameter
        travel = math.sqrt(setting.position_weight) * (1 - 1 / setting.tokens)
        return math.hypot(setting.diameter, travel)

    @property
    def least_distance(self) -> float:
        """``t_min``, the least nonzero distance between two quantized measures."""
        setting = self.setting
        step = float(setting.grid.step.min())
        if self.keeps_positions:
            return step / math.sqrt(setting.tokens)
        if setting.position_weight > 0:
            step = min(step, math.sqrt(setting.position_weight) / setting.tokens)
        return step / math.sqrt(setting.resolution)

    @property
    def state_error(self) -> float:
        """``ε_s``, the farthest that the grid moves a token."""
        return (0.5 + TIE_NUDGE) * math.hypot(*self.setting.grid.step)

    @property
    def measure_error(self) -> float:
        """``ε_m``, the farthest that rounding the masses moves a sequence."""
        if self.setting.equal_masses:
            return 0.0
        return self.diameter * math.sqrt(self.setting.tokens / (4 * self.setting.resolution))

    @property
    def log_sample_count(self) -> float:
        """``ln |Z|``. Coordinates that are constant or not scored do not tell samples apart."""
        setting, levels = self.setting, self.setting.grid.levels
        if self.measures:
            return 2 * self._log_measure_count(levels)
        inputs, targets = np.log(levels[: setting.input_dim]), np.log(levels[setting.scored])
        return float(setting.tokens * inputs.sum() + self._scored_tokens * targets.sum())

    @property
    def emphasis(self) -> float:
        """``s``: the most that a distance between outputs grows when only scored tokens count."""
        return math.sqrt(self.setting.tokens / self._scored_tokens)

    @property
    def _scored_tokens(self) -> int:
        return int(self.setting.loss.scored_tokens.sum())

    def _log_measure_count(self, levels: Ints) -> float:
        """Return ``ln C(ℓ + X - 1, ℓ)`` factor by factor, since ``X`` may exceed any float."""
        log_cells = math.log(self.setting.tokens) + np.log(levels).sum()
        units = np.arange(1, self.setting.resolution)
        factors = np.logaddexp(log_cells, np.log(units)) - np.log(units + 1)
        return float(log_cells + factors.sum())


def output_box(model: Transformer, quantized: bool) -> tuple[Floats, Floats]:
    """Return the corners of a box that holds every output token, whatever the input."""
    setting = setting_of(model, quantized)
    layer, grid = setting.layer, setting.grid
    filler, free = setting.inputs.filler, np.arange(setting.dim) < setting.input_dim
    low = layer.settle(np.where(free, grid.low, filler.min(axis=0)))
    high = layer.settle(np.where(free, grid.high, filler.max(axis=0)))
    for weights in model.weights:
        low, high = image(layer, weights, low, high)
    return low, high


def largest_model_loss(model: Transformer, quantized: bool) -> float:
    """Bound one model's loss on sequences, in the units of the box. A linear path has no bound."""
    if model.linear is not None:
        return math.inf
    return setting_of(model, quantized).loss.largest(*output_box(model, quantized))


@dataclass(frozen=True, kw_only=True)
class LipschitzConstants:
    """The constants of a policy or of a class. One that is too large for a float is infinite.

    Attributes
    ----------
    layers : tuple of float
        ``L`` of each layer, in ``W_λ``.
    flow, log10_flow : float
        Their product, and its logarithm.
    accumulation : float
        ``Σ_T``: an error of 1 after every layer moves the output by at most this much.
    loss, quantized_loss : float
        ``L_c`` and ``L̂_c``: of the base and of the quantized loss, in the distance between samples.
    weights : float or None
        ``L_U``, of a layer in the Frobenius norm of its weights. Only for a class of lattices,
        where it holds over the whole box of weights.
    diameter, least_distance : float
        ``D_X`` and ``t_min``: the largest distance between measures, and the least nonzero one
        between quantized measures.
    state_error, measure_error : float
        ``ε_s`` and ``ε_m``: how far rounding the tokens and the masses moves a sequence.
    quantization_error : float
        ``η``: how far the quantized loss can be from the base loss.
    action_error : float or None
        ``η_a``: how far rounding all weights to the lattices moves the base loss. Only for a class
        of lattices.
    """

    layers: tuple[float, ...]
    flow: float
    log10_flow: float
    accumulation: float
    loss: float
    quantized_loss: float
    weights: float | None
    diameter: float
    least_distance: float
    state_error: float
    measure_error: float
    quantization_error: float
    action_error: float | None


def lipschitz_constants(
    subject: Transformer | Problem, *, label_weight: float = 1.0, support: str = "sequences"
) -> LipschitzConstants:
    """Return the constants of one model, or the largest over all policies of a problem.

    With spectral norms, ``g = β ‖QᵀK‖`` and ``ω = min(N', exp(g R D))``, a layer has

    ``L = ‖W‖‖A‖ + ‖V‖ (r² g + √ω (1 + r R g))``.

    A residual path adds 1, the terms of heads add, and a causal mask has another ``ω``. These stand
    for Lemmas 2.4 and 4.1 of the second paper. Lattices and products are not written out.

    Parameters
    ----------
    subject : Transformer or Problem
    label_weight : float
        ``κ`` in the distance between samples. If it is infinite, targets do not move.
    support : {"sequences", "measures"}
        What a sample may be.

    Returns
    -------
    LipschitzConstants
        Upper bounds, in the units of the box.

    Examples
    --------
    >>> from dro_transformer import ActionSet, Dataset
    >>> halving = ActionSet(W=[[[0.5]]], A=[[[1.0]]])
    >>> problem = Problem(Dataset([[[0.4]]], [[[0.1]]]), halving, layers=2)
    >>> round(lipschitz_constants(problem).flow, 9)
    0.25
    """
    sets = own_actions(subject) if isinstance(subject, Transformer) else policy_class(subject)
    measures = not SUPPORTS[one_of(support, "support", SUPPORTS)].of_sequences
    label_weight = real_number(label_weight, "label_weight", positive=True, infinite=True)
    return constants_of(Geometry(setting_of(subject), measures), sets, label_weight)


def policy_class(subject: Transformer | Problem) -> list[Family]:
    """Return the sets of a problem, or those that a model was chosen from."""
    if isinstance(subject, Transformer):
        return [family_of(actions) for actions in subject.provenance.action_sets]
    if isinstance(subject, Problem):
        return [family_of(actions) for actions in subject.actions]
    raise TypeError(
        f"subject must be a Transformer or a Problem, but it is a {type(subject).__name__}."
    )


def own_actions(model: Transformer) -> list[Family]:
    """Return the class that holds only the model's policy."""
    return [Listed(stacked([weights])) for weights in model.weights]


def constants_of(
    geometry: Geometry, sets: Sequence[Family], label_weight: float = 1.0
) -> LipschitzConstants:
    """Return the constants of the policies that take one action from each set."""
    layer = geometry.setting.layer
    of_set = {actions: layer_constant(layer, actions, geometry.atoms) for actions in set(sets)}
    # Mass that changes position pays for that after the layer as it did before.
    layers = tuple(
        max(of_set[actions], 0.0 if geometry.keeps_positions else 1.0) for actions in sets
    )
    flow = product(*layers)
    accumulation = sum(product(*layers[start:]) for start in range(1, len(layers) + 1))
    diameter, least, state_error = geometry.diameter, geometry.least_distance, geometry.state_error
    slope, largest_loss = geometry.setting.loss.slope(diameter), product(diameter, diameter)
    rounding, emphasis = state_error * accumulation, geometry.emphasis
    stretch = max(emphasis * (flow + 2 * rounding / least), 1 / label_weight)
    drift = (emphasis * flow + 1) * (state_error + geometry.measure_error) + emphasis * rounding

    weights = action_error = None
    lattices = [actions for actions in sets if isinstance(actions, Lattice)]
    if len(lattices) == len(sets):
        weights = max(weight_constant(layer, lattice) for lattice in lattices)
        covering_radius = max(lattice.covering_radius for lattice in lattices)
        action_error = product(slope, emphasis, weights, covering_radius, accumulation)

    return LipschitzConstants(
        layers=layers,
        flow=flow,
        log10_flow=log_product(*layers) / math.log(10),
        accumulation=accumulation,
        loss=slope * max(emphasis * flow, 1 / label_weight),
        quantized_loss=min(slope * stretch, largest_loss / least / min(1.0, label_weight)),
        weights=weights,
        diameter=diameter,
        least_distance=least,
        state_error=state_error,
        measure_error=geometry.measure_error,
        quantization_error=slope * drift,
        action_error=action_error,
    )


@dataclass(frozen=True)
class QuantizationError:
    """The largest error that was `measured` on the data, and the `bound` that holds on all data."""

    measured: float
    bound: float


def quantization_errors(
    model: Transformer, data: Dataset, *, action_levels: int = 21
) -> dict[str, QuantizationError]:
    """Measure what each quantizer does to a model on some data.

    Parameters
    ----------
    model : Transformer
    data : Dataset
        Of the shape (samples, tokens, dim) that the model takes.
    action_levels : int
        The action quantizer rounds each entry of the model's weights to this many evenly spaced
        values, between plus and minus the largest entry of its layer. A position bias stays.

    Returns
    -------
    dict of str to QuantizationError
        ``"state"``: how far the grid moves a token of the inputs, the targets or any layer
        (``ε_s``). ``"measure"``: how far rounding the masses moves a sequence (``ε_m``).
        ``"loss"``: how far both move the loss (``η``). ``"action"``: how far the lattice moves a
        layer's weights (``ε_a``). ``"action_loss"``: how far that moves the base loss (``η_a``).

    Examples
    --------
    >>> from dro_transformer import make_task
    >>> task = make_task("attention", actions=3)
    >>> error = quantization_errors(task.problem.model([0, 1]), task.test)["state"]
    >>> error.measured <= error.bound, round(error.bound, 4)
    (True, 0.0707)
    """
    model, data = instance_of(model, "model", Transformer), instance_of(data, "data", Dataset)
    action_levels = whole_number(action_levels, "action_levels", least=2, most=MAX_LEVELS)
    setting, data = setting_of(model), by_names(data, model.input_names, model.target_names)
    constants = constants_of(Geometry(setting), own_actions(model))
    x, y = setting.inputs.to_box(data.x), setting.targets.to_box(data.y)
    base = network_of(model, quantized=False).losses(data, quiet=True)
    loss_error = float(abs(network_of(model).losses(data, quiet=True) - base).max())
    measure_error = _mass_error(setting, np.concatenate([x, y])) if constants.measure_error else 0.0
    state_error = max(_state_error(model, x[part], y[part]) for part in setting.batches(len(data)))
    return {
        "state": QuantizationError(state_error, constants.state_error),
        "measure": QuantizationError(measure_error, constants.measure_error),
        "loss": QuantizationError(loss_error, constants.quantization_error),
        **_action_errors(model, data, base, action_levels),
    }


def _state_error(model: Transformer, x: Floats, y: Floats) -> float:
    """Return the farthest that the grid moves a token of the data or of any layer's output."""
    grid, unrounded = model.grid, [y, x]
    layer = replace(setting_of(model).layer, quantized=False)
    for weights in model.weights:
        unrounded.append(layer(grid.quantize(unrounded[-1]), weights))
    return max(float(np.linalg.norm(t - grid.quantize(t), axis=-1).max()) for t in unrounded)


def _mass_error(setting: Setting, sequences: Floats) -> float:
    """Return the largest distance between a sequence and the same with its masses rounded."""
    equal, rounded = setting.base.metric.masses, setting.metric.masses
    costs = (((s[:, None] - s) ** 2).sum(axis=-1) + setting.metric.travel for s in sequences)
    return math.sqrt(max(transport_cost(equal, rounded, cost) for cost in costs))


def _action_errors(
    model: Transformer, data: Dataset, base_losses: Floats, levels: int
) -> dict[str, QuantizationError]:
    """Round the weights to a lattice, and return how far that moves them and the base loss."""
    lattices, rounded, distances = [], [], []
    for family, weights in zip(own_actions(model), model.weights, strict=True):
        scale = max(float(abs(weight).max()) for weight in weights)
        step = 2 * scale / (levels - 1) or 1.0
        W, A, b, Q, K, V = (_nearest_level(w, scale, step) for w in weights)
        nearest = Weights(W, A, b, Q, K, V, weights.position_bias)
        lattices.append(Lattice(family.widths, levels, scale, family.heads))
        rounded.append(nearest)
        distances.append(math.hypot(*map(np.linalg.norm, map(np.subtract, nearest, weights))))
    moved = Network(setting_of(model).base, rounded)
    loss_error = abs(moved.losses(data, quiet=True) - base_losses).max()
    geometry = Geometry(setting_of(model))
    own, of_lattices = (constants_of(geometry, sets) for sets in (own_actions(model), lattices))
    assert of_lattices.action_error is not None
    # A position bias, which no lattice has, can make the later layers amplify an error more.
    loss_bound = of_lattices.action_error * max(1.0, own.accumulation / of_lattices.accumulation)
    return {
        "action": QuantizationError(max(distances), max(one.covering_radius for one in lattices)),
        "action_loss": QuantizationError(float(loss_error), loss_bound),
    }


def _nearest_level(weight: Floats, scale: float, step: float) -> Floats:
    """Round to the lattice that starts at ``-scale``."""
    return np.asarray(np.round((weight + scale) / step) * step - scale)
