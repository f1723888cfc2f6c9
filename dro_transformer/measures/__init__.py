"""Measures with positions and their laws, Wasserstein distances, the ground cost and the loss."""

from dro_transformer.measures.loss import GroundCost, Loss, Metric, SquaredLoss
from dro_transformer.measures.measure import (
    Law,
    Measure,
    MeasureLaw,
    positional_encodings,
    reznik_counts,
    rounded_targets,
    transport_cost,
    wasserstein,
)
