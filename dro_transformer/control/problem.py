"""The training problem, and the solution that training returns."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dro_transformer._support import (
    Floats,
    InputError,
    format_count,
    instance_of,
    require_memory,
    warn,
    whole_number,
)
from dro_transformer.data import (
    Dataset,
    Origin,
    Scaling,
    Seen,
    arrangement_of,
    combined_origin,
    origin_of,
    seen_by,
    shown_targets,
)
from dro_transformer.layers import ActionSet, Grid
from dro_transformer.measures import Law
from dro_transformer.model import (
    HasSetting,
    Provenance,
    Setting,
    Status,
    Training,
    Transformer,
    error_of_mean,
    losses_and_errors,
    network_of,
    scored_entries,
    setting_of,
    with_provenance,
)

MAX_LAYERS = 64

Policy = tuple[int, ...]
Arguments = dict[str, Any]  # of a `Problem`, by name


@dataclass(frozen=True, eq=False, init=False)
class Problem(HasSetting):
    """Choose one action per layer so that the quantized flow takes the inputs to their targets.

    Parameters
    ----------
    data : Dataset
        The training samples. They must lie in the box, or within the bounds of `scaling`;
        with a `linear` path, only the inputs must.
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
        or the last if the data has one target a sample. If the inputs show the first targets, as
        with a horizon below the window, only the others count, unless `causal` hides them. This
        and `causal` need tokens matched by position, with equal masses, as by default.
    width : int, optional
        The coordinates of a token, up to 64. By default those of the wider of inputs and targets,
        plus one if `position` is set. Further ones start at the middle of the box, and are neither
        scored nor movable.
    linear : bool or (B, c)
        Add a linear path: the prediction is ``B x + c``, plus the last layer's distance from the
        middle of the box in the targets' units. `B` and `c` are in the user's units, and act on
        flattened, unclipped sequences: their shapes are (tokens * target_dim, tokens * input_dim)
        and (tokens * target_dim,). ``True`` fits them by least squares. The search then fits the
        residuals.

    Attributes
    ----------
    actions : tuple of ActionSet
        One set per layer. The other parameters are attributes too, with defaults filled in.
    """

    data: Dataset
    actions: tuple[ActionSet, ...]
    _setting: Setting
    _options: Arguments  # as they were given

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
        linear: bool | tuple[ArrayLike, ArrayLike] | None = False,
    ):
        given = locals()
        options = {name: given[name] for name in _OPTIONS}
        sets = _per_layer(actions, layers)
        self._fill(data, sets, options, _setting_for(data, sets, options))
        if leak := self._leak:
            warn(leak)

    def _fill(
        self, data: Dataset, actions: tuple[ActionSet, ...], options: Arguments, setting: Setting
    ) -> None:
        """Set the fields, once the actions are known to fit the tokens."""
        for one in actions:
            if one.dim != (dim := setting.dim):
                raise InputError(
                    f"The actions have dim={one.dim}, but tokens have {dim} coordinates. Make the "
                    f"actions with dim={dim}"
                    + (f", or give width={one.dim}." if one.dim > dim else ".")
                )
        vars(self).update(data=data, actions=actions, _options=options, _setting=setting)

    @property
    def layers(self) -> int:
        return len(self.actions)

    @property
    def policy_count(self) -> int:
        """The number of policies."""
        return math.prod(len(actions) for actions in self.actions)

    def replace(self, **changes: Any) -> "Problem":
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
        if unknown := changes.keys() - {"data", "actions", "layers", *_OPTIONS}:
            raise TypeError(f"A Problem has no argument {min(unknown)!r}.")
        shared = all(actions is self.actions[0] for actions in self.actions)
        actions = changes.get("actions", self.actions[0] if shared else self.actions)
        layers = changes.get("layers", self.layers if isinstance(actions, ActionSet) else None)
        data, sets = changes.get("data", self.data), _per_layer(actions, layers)
        options = {name: changes.get(name, value) for name, value in self._options.items()}
        setting = self._setting
        if changes.keys() - {"actions", "layers"} or _has_bias(sets) != setting.position_bias:
            setting = _setting_for(data, sets, options)
        problem = Problem.__new__(Problem)
        problem._fill(data, sets, options, setting)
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
            scaling=self._origin_of_units(),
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
        return Transformer(self._setting, provenance)

    def _origin_of_units(self) -> Origin:
        """Return where the map into the box came from: the scaling, and any linear path."""
        origins: list[Origin] = ["fixed" if self.scaling is None else origin_of(self.scaling)]
        if self.linear is not None:
            origins.append("chosen" if self._options["linear"] is True else "unknown")
        return combined_origin(origins)

    def __repr__(self) -> str:
        policies = format_count(self.policy_count)
        return f"<Problem of {len(self.data):,} samples, {self.layers} layers, {policies} policies>"

    @cached_property
    def _leak(self) -> str | None:
        """A warning if the user has scored targets that the inputs show, or else None."""
        tokens, shown = self._setting.tokens, _copyable_targets(self.data, self.causal)
        if not self.scored_tokens[:shown].any():
            return None
        remedy = "Leave out scored_tokens" if shown < tokens else "Give a horizon= of at least 1"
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


_OPTIONS = tuple(Problem.__init__.__kwdefaults__ or ())


def _has_bias(sets: tuple[ActionSet, ...]) -> bool:
    return any(actions.has_position_bias for actions in sets)


def _copyable_targets(data: Dataset, causal: bool) -> int:
    """Return how many leading target steps a model could read off its inputs."""
    tokens, shown = data.x.shape[1], shown_targets(data)
    if shown in (1, tokens) and not data.windows:  # to reverse or to copy may then be the task
        return 0
    return 0 if causal and shown < tokens else shown


def _setting_for(data: Dataset, sets: tuple[ActionSet, ...], options: Arguments) -> Setting:
    """Fill in the defaults that depend on the data, and check that it lies in the model's range."""
    _, tokens, input_dim = instance_of(data, "data", Dataset).x.shape
    given = options | {"tokens": tokens, "input_dim": input_dim, "target_dim": data.y.shape[2]}
    given |= {"input_names": data.input_names, "target_names": data.target_names}
    given["position_bias"] = _has_bias(sets)
    if given["scored_tokens"] is None:
        first = tokens - 1 if data.one_target else _copyable_targets(data, bool(given["causal"]))
        if 0 < first < tokens:
            given["scored_tokens"] = np.arange(tokens) >= first
    if given["linear"] is True:
        given["linear"] = least_squares_path(data, bool(given["causal"]))
    setting = Setting.build(given)
    setting.require_squarable_errors()
    sides = [(setting.inputs, data.x), (setting.targets, data.y)]
    for units, values in sides if setting.linear is None else sides[:1]:
        if outside := units.describe_outside(values):
            own = "target " if setting.scaling is not None and units is setting.targets else ""
            raise InputError(
                f"{outside}. Training data must lie inside: widen the {own}low and high, or "
                "fit a Scaling to the data."
            )
    return setting


def least_squares_path(data: Dataset, causal: bool) -> tuple[Floats, Floats]:
    """Return the affine map ``(B, c)`` of least weighted squared error, on flattened sequences.

    If `causal`, each token's target reads only the inputs up to that token.
    """
    samples, tokens, input_dim = data.x.shape
    x, y = data.x.reshape(samples, -1), data.y.reshape(samples, -1)
    require_memory(8 * x.shape[1] * y.shape[1], "The linear path", "Use fewer tokens or columns.")
    x_mean, y_mean, roots = data.weights @ x, data.weights @ y, np.sqrt(data.weights)[:, None]
    # With columns of one size, neither the rank nor the least-norm answer depends on the units.
    spans = np.ptp(x[data.weights > 0], axis=0)
    spans = np.where(spans > 0, spans, np.inf)
    features, targets = roots * (x - x_mean) / spans, roots * (y - y_mean)
    if causal:
        B: Floats = np.zeros((y.shape[1], x.shape[1]))
        for token, rows in enumerate(np.split(np.arange(len(B)), tokens)):
            past = (token + 1) * input_dim
            B[rows, :past] = np.linalg.lstsq(features[:, :past], targets[:, rows])[0].T
    else:
        B = np.asarray(np.linalg.lstsq(features, targets)[0].T, np.float64)
    B /= spans
    return B, y_mean - B @ x_mean


def samples_of(problem: Problem, *, clip: bool = True) -> Law:
    """Return the training data in the box, not rounded. `clip` is as in `Setting.to_box`."""
    return setting_of(problem).to_box(problem.data, clip=clip)


def empirical_law(problem: Problem) -> Law:
    """Return the quantized training data."""
    return samples_of(problem).rounded(problem.grid)


def _per_layer(
    actions: ActionSet | Sequence[ActionSet], layers: int | None
) -> tuple[ActionSet, ...]:
    """Return one checked action set for each layer."""
    if layers is not None:
        layers = whole_number(layers, "layers", most=MAX_LAYERS)
    if isinstance(actions, list | tuple):
        sets = tuple(instance_of(one, "Each of actions", ActionSet) for one in actions)
        if not 1 <= len(sets) <= MAX_LAYERS or layers not in (None, len(sets)):
            raise InputError(
                f"actions lists {len(sets)} sets for {layers=}. Give one ActionSet, or one for "
                f"each of up to {MAX_LAYERS} layers."
            )
        return sets
    return (instance_of(actions, "actions", ActionSet),) * (layers or 2)


@dataclass(frozen=True)
class Outcome:
    """The best policy that a search found, with ``lower_bound <= optimum <= value``."""

    policy: Policy
    value: float
    lower_bound: float
    status: Status
    own_lower_bound: float = 0.0  # on this policy's objective, if an attack has shown more


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    """A trained model, with bounds on the optimum: ``lower_bound <= optimum <= value``.

    The optimum is that of the quantized model on the training data, over the policies of
    ``problem.actions``. After `refine` those are only its last proposals, so the status and
    the lower bound say nothing about other weights; `robust_floor` does.

    Attributes
    ----------
    policy : tuple of int
        One action index per layer. If the status is ``"optimal"``, it is the lexicographically
        first of the policies within ``1e-12 D²`` of the optimum.
    value : float
        The policy's empirical or worst-case risk; a proved upper bound on it if the adversary
        could only bracket it.
    lower_bound : float
        No policy of ``problem.actions`` has a smaller objective.
    own_lower_bound : float
        This policy's objective is at least this, and at most `value`. The two differ only where the
        adversary's bounds did not meet.
    status : str
        ``"optimal"`` only if the policy is proved the best of those. Otherwise why the run ended:
        ``"time_limit"``, ``"work_limit"``, ``"interrupted"``, ``"gap_reached"`` or ``"bracketed"``.
    radius : float
        The radius of the ball; 0 for the empirical problem.
    attacked : int
        How many policies the adversary attacked.
    seconds : float
        The time taken.
    model : Transformer
    problem : Problem
    """

    policy: Policy
    value: float
    lower_bound: float
    own_lower_bound: float = 0.0
    status: Status
    radius: float
    attacked: int
    seconds: float
    model: Transformer = field(repr=False)
    problem: Problem = field(repr=False)

    @property
    def gap(self) -> float:
        """How far above the optimum `value` can be."""
        return self.value - self.lower_bound

    def __repr__(self) -> str:
        names = ("policy", "value", "lower_bound", "status", "radius", "attacked", "seconds")
        shown = {name: f"{name}={getattr(self, name)!r}" for name in names}
        proposed = " proposed from the data" * (self.model.provenance.actions == "chosen")
        shown["status"] += f" among {format_count(self.problem.policy_count)} policies{proposed}"
        return f"<Solution {', '.join(shown.values())}>"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended the training. The attribute `solution` holds the best model so far.

    From `compare_repeats`, `comparisons` maps each seed that was finished to its `Comparison`.
    """

    def __init__(self, solution: Solution):
        super().__init__("Training was interrupted. The best model so far is in .solution.")
        self.solution = solution
        self.comparisons: dict[int, Any] = {}
        self._finished: list[Solution] = []  # for the radii that were done before


@contextmanager
def keeping(finished: list[Solution]) -> Iterator[None]:
    """On Ctrl-C, pass on the solutions that the list holds by then."""
    try:
        yield
    except Interrupted as interrupt:
        interrupt._finished[:0] = finished
        raise
    except KeyboardInterrupt:
        if not finished:
            raise
        raise interrupted_after(finished) from None


def finished_before(interrupt: Interrupted) -> list[Solution]:
    return interrupt._finished


def interrupted_after(solutions: list[Solution]) -> Interrupted:
    interrupt = Interrupted(solutions[-1])
    interrupt._finished = solutions[:-1]
    return interrupt


def make_solution(
    problem: Problem, outcome: Outcome, seconds: float, attacked: int = 0, **ball: Any
) -> Solution:
    """Build the model of an outcome, and record its training. `ball` holds fields of `Training`."""
    model = problem.model(outcome.policy)
    data, scored = problem.data, scored_entries(setting_of(model))
    losses, errors = losses_and_errors(network_of(model), data)
    base_losses, base_errors = losses_and_errors(network_of(model, quantized=False), data)
    training = Training(
        value=outcome.value,
        lower_bound=outcome.lower_bound,
        status=outcome.status,
        train_risk=float(data.weights @ losses),
        base_train_risk=float(data.weights @ base_losses),
        train_mse=float(data.weights @ errors),
        base_train_mse=float(data.weights @ base_errors),
        mean_mse=error_of_mean(data, scored),
        **ball,
    )
    own = max(outcome.own_lower_bound, outcome.lower_bound) if training.radius else outcome.value
    return Solution(
        **vars(replace(outcome, own_lower_bound=own)),
        radius=training.radius,
        attacked=attacked,
        seconds=seconds,
        model=with_provenance(model, training=training),
        problem=problem,
    )
