"""The arithmetic of the search: in NumPy, compiled, and in torch."""
