"""The training problem, its solution, and its explicit MDP with Bellman's recursion."""

from dro_transformer.control.problem import Arguments, Policy, Problem, empirical_law, samples_of
from dro_transformer.control.recursion import BellmanSolution, bellman
from dro_transformer.control.solution import (
    Interrupted,
    Outcome,
    Solution,
    finished_before,
    interrupted_after,
    keeping,
    make_solution,
)
