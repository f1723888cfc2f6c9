"""The training problem, its solution, and its explicit MDP with Bellman's recursion."""

from dro_transformer.control.problem import (
    Arguments,
    Interrupted,
    Outcome,
    Policy,
    Problem,
    Solution,
    empirical_law,
    finished_before,
    interrupted_after,
    keeping,
    make_solution,
    samples_of,
)
from dro_transformer.control.recursion import BellmanSolution, bellman
