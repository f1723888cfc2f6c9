"""What training returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from dro_transformer._support import format_count
from dro_transformer.control.problem import Policy, Problem
from dro_transformer.model import (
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
