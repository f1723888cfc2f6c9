"""The training problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    FieldsOnly,
    InputError,
    Seen,
    combined_origin,
    format_count,
    instance_of,
    origin_of,
    seen_by,
    warn,
    whole_number,
)
from dro_transformer.data import Dataset, Scaling, arrangement_of, shown_targets
from dro_transformer.layers import ActionSet, Grid
from dro_transformer.measures import Law
from dro_transformer.model import HasSetting, Provenance, Setting, Transformer, setting_of

MAX_LAYERS = 64

Policy = tuple[int, ...]


class Arguments(TypedDict, total=False):
    """The arguments of a `Problem`."""

    data: Dataset
    actions: ActionSet | Sequence[ActionSet]
    layers: int | None
    grid: Grid | None
    beta: float
    activation: str
    position_weight: float | None
    resolution: int | None
    scaling: Scaling | None
    scored: ArrayLike | None
    movable: ArrayLike | None
    position: bool
    residual: bool
    causal: bool
    scored_tokens: ArrayLike | None
    width: int | None


@dataclass(frozen=True, eq=False, init=False)
class Problem(HasSetting, FieldsOnly):
    """Choose one action per layer so that the quantized flow takes the inputs to their targets.

    Parameters
    ----------
    data : Dataset
        The training samples. They must lie in the box, or within the bounds of `scaling`.
    actions : ActionSet, or a sequence with one per layer
        Their `dim` is the `width`. They may have any number of heads.
    layers : int, optional
        The depth, up to 64. By default 2, or the number of sets in a sequence.
    grid : Grid, optional
        The box and its levels. By default 21 levels on [-1, 1].
    beta : float
        The factor on attention scores.
    activation : {"relu", "tanh"}
    position_weight : float, optional
        ``λ``. By default ``N² D²``, the least at which tokens are always matched by position.
    resolution : int, optional
        ``ℓ``: masses become multiples of ``1/ℓ``. At least the number of tokens, its default.
    scaling : Scaling, optional
        The map from the user's units into the box. By default the data is in the box already.
    scored : sequence of bool, optional
        The target coordinates that count in the loss. By default all.
    movable : sequence of bool, optional
        The input coordinates that an adversary may change. By default all.
    position : bool
        Give each token its position as a last coordinate, neither scored nor movable. Without it
        or `causal`, the model cannot tell tokens apart by their order.
    residual : bool
        Add each token to what a layer makes of it, so that the zero action is the identity.
    causal : bool
        Let each token attend only to itself and those before it.
    scored_tokens : sequence of bool, optional
        The positions that count in the loss and in the distance between targets. By default all,
        or the last if the data has one target a sample. This and `causal` need tokens matched by
        position, with equal masses, as by default.
    width : int, optional
        The coordinates of a token, up to 64. By default those of the wider of inputs and targets,
        plus one if `position` is set. Further ones start at the middle of the box, and are neither
        scored nor movable.

    Attributes
    ----------
    actions : tuple of ActionSet
        One set per layer. The other parameters are attributes too, with defaults filled in.
    """

    data: Dataset
    actions: tuple[ActionSet, ...]
    _setting: Setting
    _options: dict[str, Any]

    def __init__(
        self,
        data: Dataset,
        actions: ActionSet | Sequence[ActionSet],
        layers: int | None = None,
        *,
        grid: Grid | None = None,
        beta: float = 0.5,
        activation: str = "relu",
        position_weight: float | None = None,
        resolution: int | None = None,
        scaling: Scaling | None = None,
        scored: ArrayLike | None = None,
        movable: ArrayLike | None = None,
        position: bool = False,
        residual: bool = False,
        causal: bool = False,
        scored_tokens: ArrayLike | None = None,
        width: int | None = None,
    ):
        options: dict[str, Any] = {
            "grid": grid,
            "beta": beta,
            "activation": activation,
            "position_weight": position_weight,
            "resolution": resolution,
            "scaling": scaling,
            "scored": scored,
            "movable": movable,
            "position": position,
            "residual": residual,
            "causal": causal,
            "scored_tokens": scored_tokens,
            "width": width,
        }
        self._fill(data, actions, layers, options)
        if leak := self._leak:
            warn(leak)

    def _fill(
        self,
        data: Dataset,
        actions: ActionSet | Sequence[ActionSet],
        layers: int | None,
        options: dict[str, Any],
    ) -> None:
        _, tokens, input_dim = instance_of(data, "data", Dataset).x.shape
        if options["grid"] is None:
            options["grid"] = Grid()
        if data.one_target and options.get("scored_tokens") is None:
            options["scored_tokens"] = np.arange(tokens) == tokens - 1
        setting = Setting.build(
            tokens=tokens, input_dim=input_dim, target_dim=data.y.shape[2], **options
        )
        for units, values in ((setting.inputs, data.x), (setting.targets, data.y)):
            if outside := units.describe_outside(values):
                own = "target " if setting.scaling is not None and units is setting.targets else ""
                raise InputError(
                    f"{outside}. Training data must lie inside: widen the {own}low and high, or "
                    "fit a Scaling to the data."
                )
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "actions", _per_layer(actions, layers, setting.dim))
        object.__setattr__(self, "_setting", setting)
        object.__setattr__(self, "_options", options)

    @property
    def layers(self) -> int:
        return len(self.actions)

    @property
    def policy_count(self) -> int:
        """The number of policies."""
        return math.prod(len(actions) for actions in self.actions)

    def replace(self, **changes: Unpack[Arguments]) -> "Problem":
        """Return the problem with some of its arguments changed.

        Returns
        -------
        Problem

        Examples
        --------
        >>> import dro_transformer as dt
        >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
        >>> problem.replace(layers=3).layers
        3
        """
        shared = all(actions is self.actions[0] for actions in self.actions)
        kept: dict[str, Any] = {
            "data": self.data,
            "actions": self.actions[0] if shared else self.actions,
        }
        if isinstance(changes.get("actions", kept["actions"]), ActionSet):
            changes.setdefault("layers", self.layers)
        kept |= self._options
        kept.update(changes)
        problem = Problem.__new__(Problem)
        problem._fill(kept.pop("data"), kept.pop("actions"), kept.pop("layers", None), kept)
        if (
            changes.keys() & {"data", "causal", "scored_tokens"}
            and not self._leak
            and problem._leak
        ):
            warn(problem._leak)
        return problem

    def model(self, policy: Sequence[int]) -> Transformer:
        """Return the Transformer whose layer ``t`` has the weights ``actions[t][policy[t]]``.

        Returns
        -------
        Transformer

        Examples
        --------
        >>> import dro_transformer as dt
        >>> problem = dt.make_task("denoise", samples=10, levels=5, layers=1, actions=3).problem
        >>> problem.model([0])
        <Transformer of 1 layers, tokens=4, dim=1>
        """
        if len(policy) != self.layers:
            raise InputError(
                f"policy={policy!r} has {len(policy)} actions. Give one for each of the "
                f"{self.layers} layers."
            )
        provenance = Provenance(
            actions=combined_origin(origin_of(actions) for actions in self.actions),
            scaling="fixed" if self.scaling is None else origin_of(self.scaling),
            radius="fixed",
            action_sets=self.actions,
            policy=tuple(
                whole_number(index, f"policy[{layer}]", least=0, most=len(self.actions[layer]) - 1)
                for layer, index in enumerate(policy)
            ),
            samples=len(self.data),
            equal_weights=bool(np.ptp(self.data.weights) == 0),
            windows=self.data.windows,
            training=None,
            _arrangement=arrangement_of(self.data),
            _seen=self._seen,
        )
        names = self.data.input_names, self.data.target_names
        return Transformer(self._setting, provenance, *names)

    def __repr__(self) -> str:
        policies = format_count(self.policy_count)
        return f"<Problem of {len(self.data):,} samples, {self.layers} layers, {policies} policies>"

    @cached_property
    def _leak(self) -> str | None:
        """Say which scored targets the model can copy from its inputs, as with a short horizon."""
        tokens, shown = self._setting.tokens, 0 if self.causal else shown_targets(self.data)
        # Outside a series, to copy or to reverse the inputs may be the task.
        copying = shown in (1, tokens) and not self.data.windows
        if copying or not self.scored_tokens[:shown].any():
            return None
        remedy = "Give a horizon= of at least 1"
        if shown < tokens:
            remedy = (
                f"Give causal=True, score only the last {tokens - shown} with scored_tokens=, or "
                f"give horizon={tokens}"
            )
        return (
            f"The inputs show {shown} of the {tokens} target steps, so a model can copy them, and "
            f"its error is not that of a forecast. {remedy}."
        )

    @cached_property
    def _seen(self) -> Seen:
        """The training data, and whatever data chose the actions or the scaling."""
        seen = (
            seen_by(self.data)
            if self.scaling is None
            else seen_by(self.data) | seen_by(self.scaling)
        )
        for actions in self.actions:
            seen |= seen_by(actions)
        return seen


def samples_of(problem: Problem) -> Law:
    """Return the training data in the box, not rounded."""
    return setting_of(problem).to_box(problem.data)


def empirical_law(problem: Problem) -> Law:
    """Return the quantized training data."""
    return samples_of(problem).rounded(problem.grid)


def _per_layer(
    actions: ActionSet | Sequence[ActionSet], layers: int | None, dim: int
) -> tuple[ActionSet, ...]:
    if layers is not None:
        layers = whole_number(layers, "layers", most=MAX_LAYERS)
    if isinstance(actions, list | tuple):
        sets = tuple(instance_of(one, "Each of actions", ActionSet) for one in actions)
        if not 1 <= len(sets) <= MAX_LAYERS or layers not in (None, len(sets)):
            raise InputError(
                f"actions lists {len(sets)} sets for {layers=}. Give one ActionSet, or one for "
                f"each of up to {MAX_LAYERS} layers."
            )
    else:
        sets = (instance_of(actions, "actions", ActionSet),) * (layers or 2)
    for one in sets:
        if one.dim != dim:
            raise InputError(
                f"The actions have dim={one.dim}, but tokens have {dim} coordinates. Make the "
                f"actions with dim={dim}"
                + (f", or give width={one.dim}." if one.dim > dim else ".")
            )
    return sets
