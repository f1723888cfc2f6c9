"""Statistical bounds on a model's error on new data, and the papers' constants and theorems."""

from dro_transformer.certificates.assumptions import is_training_set
from dro_transformer.certificates.certificate import Certificate, Route
from dro_transformer.certificates.certifying import certify
from dro_transformer.certificates.constants import (
    LipschitzConstants,
    QuantizationError,
    lipschitz_constants,
    quantization_errors,
)
from dro_transformer.certificates.paper import PaperBound, paper_bound
