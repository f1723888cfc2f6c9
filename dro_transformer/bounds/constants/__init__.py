"""The constants and theorems of the papers."""

from dro_transformer.bounds.constants.lipschitz import LipschitzConstants, lipschitz_constants
from dro_transformer.bounds.constants.paper import PaperBound, paper_bound
from dro_transformer.bounds.constants.quantization import QuantizationError, quantization_errors
