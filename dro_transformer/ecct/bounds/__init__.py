"""Bounds on a decoder's true error rate: the paper's theorems, and certificates."""

from dro_transformer.ecct.bounds.certificate import training_bound
from dro_transformer.ecct.bounds.settings import NORMS
