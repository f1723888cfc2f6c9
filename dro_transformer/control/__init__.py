"""The training problem, its explicit MDP and the exact search."""

from dro_transformer.control.problem import Law, Policy, Problem
from dro_transformer.control.recursion import BellmanSolution, bellman
from dro_transformer.control.solution import (
    Interrupted,
    Outcome,
    Solution,
    interrupted_after,
    keeping,
    make_solution,
)
