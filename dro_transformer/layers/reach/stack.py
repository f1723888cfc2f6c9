"""Old names."""

from dro_transformer.layers.reach import Effort, stack_of  # noqa: F401
