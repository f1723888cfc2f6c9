"""Measures with positions, their push-forward, quantizer and Wasserstein distances."""

from dro_transformer.measures.distance import transport_cost, wasserstein
from dro_transformer.measures.law import Law, MeasureLaw
from dro_transformer.measures.loss import Loss
from dro_transformer.measures.measure import Measure, positional_encodings
from dro_transformer.measures.metric import GroundCost, Metric
from dro_transformer.measures.quantizer import reznik_counts
