"""Lipschitz constants of a layer, of the flow, of the loss and in the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dro_transformer._support import log_product, one_of, product, real_number
from dro_transformer.certificates.constants.geometry import Geometry
from dro_transformer.control import Problem
from dro_transformer.layers import (
    Family,
    Lattice,
    Listed,
    family_of,
    layer_constant,
    stacked,
    weight_constant,
)
from dro_transformer.model import Transformer, setting_of
from dro_transformer.robust import SUPPORTS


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
    largest_loss = product(diameter, diameter)
    rounding, emphasis = state_error * accumulation, geometry.emphasis
    stretch = max(emphasis * (flow + 2 * rounding / least), 1 / label_weight)
    drift = (emphasis * flow + 1) * (state_error + geometry.measure_error) + emphasis * rounding

    weights = action_error = None
    lattices = [actions for actions in sets if isinstance(actions, Lattice)]
    if len(lattices) == len(sets):
        weights = max(weight_constant(layer, lattice) for lattice in lattices)
        covering_radius = max(lattice.covering_radius for lattice in lattices)
        action_error = product(2 * diameter, emphasis, weights, covering_radius, accumulation)

    return LipschitzConstants(
        layers=layers,
        flow=flow,
        log10_flow=log_product(*layers) / math.log(10),
        accumulation=accumulation,
        loss=2 * diameter * max(emphasis * flow, 1 / label_weight),
        quantized_loss=min(2 * diameter * stretch, largest_loss / least / min(1.0, label_weight)),
        weights=weights,
        diameter=diameter,
        least_distance=least,
        state_error=state_error,
        measure_error=geometry.measure_error,
        quantization_error=2 * diameter * drift,
        action_error=action_error,
    )
