"""Solving, comparing, task presets, refinement and the estimator."""
