"""Moved."""

from dro_transformer.measures.measure import Law as Law
