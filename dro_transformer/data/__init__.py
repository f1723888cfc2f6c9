"""Datasets, their generators, readers and writers, scaling and windows."""
