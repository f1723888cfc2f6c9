"""Brackets on a worst case that is too large to find exactly: relaxations, and local search."""
