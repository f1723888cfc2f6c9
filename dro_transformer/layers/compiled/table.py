"""Old name."""

from dro_transformer.layers.compiled.intervals import tabulate  # noqa: F401
