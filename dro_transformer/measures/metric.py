"""Moved."""

from dro_transformer.measures.loss import GroundCost as GroundCost
