"""The search over a last layer that is a whole lattice or product, as sums of two tables."""
