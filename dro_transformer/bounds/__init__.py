"""Lipschitz constants, the papers' bounds and certificates."""
