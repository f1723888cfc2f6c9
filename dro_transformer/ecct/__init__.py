"""Transformer channel decoders: codes, training, error rates and generalization bounds.

Only training and decoding with a Transformer need the ``torch`` extra.
"""

from dro_transformer.ecct._architecture import Architecture
from dro_transformer.ecct._baselines import BeliefPropagation, HardDecision
from dro_transformer.ecct._channel import noise_level, transmit
from dro_transformer.ecct._code import Code, attention_mask
from dro_transformer.ecct._covering import dudley_integral, gap_from_rademacher, log_covering_number
from dro_transformer.ecct._decoder import Decoder
from dro_transformer.ecct._evaluation import Certificate, ErrorRate, certify, error_rate
from dro_transformer.ecct._lipschitz import LipschitzConstant, lipschitz_constants
from dro_transformer.ecct._loading import load_code, read_parity_check
from dro_transformer.ecct._recipe import Recipe, Training
from dro_transformer.ecct._theorems import Bound, generalization_bound, samples_needed
from dro_transformer.ecct._training import train

__all__ = [
    "Architecture",
    "BeliefPropagation",
    "Bound",
    "Certificate",
    "Code",
    "Decoder",
    "ErrorRate",
    "HardDecision",
    "LipschitzConstant",
    "Recipe",
    "Training",
    "attention_mask",
    "certify",
    "dudley_integral",
    "error_rate",
    "gap_from_rademacher",
    "generalization_bound",
    "lipschitz_constants",
    "load_code",
    "log_covering_number",
    "noise_level",
    "read_parity_check",
    "samples_needed",
    "train",
    "transmit",
]
