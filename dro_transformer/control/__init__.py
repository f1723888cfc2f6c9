"""The training problem, its explicit MDP and the exact search."""
