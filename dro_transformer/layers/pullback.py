"""Old name."""

from dro_transformer.layers.jacobian import linearize  # noqa: F401
