"""Moved."""

from dro_transformer.model.file import steered_by as steered_by
