"""Transformer channel decoders: codes, training, error rates and generalization bounds.

Only training and decoding with a Transformer need the ``torch`` extra.
"""

from dro_transformer.ecct.bounds.certificate import Certificate, certify
from dro_transformer.ecct.bounds.covering import (
    dudley_integral,
    gap_from_rademacher,
    log_covering_number,
)
from dro_transformer.ecct.bounds.lipschitz import LipschitzConstant, lipschitz_constants
from dro_transformer.ecct.bounds.settings import BoundSettings
from dro_transformer.ecct.bounds.theorems import Bound, generalization_bound, samples_needed
from dro_transformer.ecct.codes.channel import noise_level, transmit
from dro_transformer.ecct.codes.code import Code, attention_mask
from dro_transformer.ecct.decoders.architecture import Architecture
from dro_transformer.ecct.decoders.baselines import (
    BeliefPropagation,
    HardDecision,
    OrderedStatistics,
)
from dro_transformer.ecct.decoders.decoder import Decoder
from dro_transformer.ecct.decoders.error_rates import ErrorRate, error_rate
from dro_transformer.ecct.decoders.recipe import Recipe, Training
from dro_transformer.ecct.decoders.training import train
from dro_transformer.ecct.formats.loading import load_code, read_parity_check

__all__ = [
    "Architecture",
    "BeliefPropagation",
    "Bound",
    "BoundSettings",
    "Certificate",
    "Code",
    "Decoder",
    "ErrorRate",
    "HardDecision",
    "LipschitzConstant",
    "OrderedStatistics",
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
