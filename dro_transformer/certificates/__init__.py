"""Certificates, and the routes to them."""

from dro_transformer.certificates.assembly import certify
from dro_transformer.certificates.assumptions import is_training_set
from dro_transformer.certificates.certificate import Certificate, Route
from dro_transformer.certificates.constants import (
    LipschitzConstants,
    PaperBound,
    QuantizationError,
    lipschitz_constants,
    paper_bound,
    quantization_errors,
)
from dro_transformer.certificates.hypotheses import training_ball
from dro_transformer.certificates.targets import describe_range
