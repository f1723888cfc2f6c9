"""The constants and theorems of the papers."""

from dro_transformer.certificates.constants.lipschitz import LipschitzConstants, lipschitz_constants
from dro_transformer.certificates.constants.paper import PaperBound, paper_bound
from dro_transformer.certificates.constants.quantization import (
    QuantizationError,
    quantization_errors,
)
