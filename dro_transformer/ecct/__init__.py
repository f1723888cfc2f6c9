"""Transformer channel decoders: codes, training, error rates and generalization bounds.

Only training and decoding with a Transformer need the ``torch`` extra.

- Codes: `codes` and `gf2`; `families` builds them by name, `loading` and `text_formats` read them.
- Decoders: `architecture` and `recipe` describe one, `training` makes it, and `decoder` holds it.
  `networks` and `descent` are the torch side, and `kernels` the compiled step.
- Evaluation: `baselines` with `baseline_kernels`, and `error_rates` with the certificate.
- The paper's bounds: `lipschitz` and `theorems`.
"""

from dro_transformer._pickling import register as _register
from dro_transformer.ecct.architecture import Architecture
from dro_transformer.ecct.baselines import BeliefPropagation, HardDecision, OrderedStatistics
from dro_transformer.ecct.codes import Code, attention_mask, noise_level, transmit
from dro_transformer.ecct.decoder import Decoder
from dro_transformer.ecct.error_rates import (
    Certificate,
    ErrorRate,
    certify,
    error_rate,
    training_bound,
)
from dro_transformer.ecct.lipschitz import (
    NORMS,
    BoundSettings,
    LipschitzConstant,
    lipschitz_constants,
)
from dro_transformer.ecct.loading import load_code, read_parity_check
from dro_transformer.ecct.recipe import Recipe, Training
from dro_transformer.ecct.theorems import (
    Bound,
    dudley_integral,
    gap_from_rademacher,
    generalization_bound,
    log_covering_number,
    samples_needed,
)
from dro_transformer.ecct.training import train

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
_register(*map(globals().get, __all__))
