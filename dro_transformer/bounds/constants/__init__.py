"""The constants and theorems of the papers."""

from dro_transformer.bounds.constants.lipschitz import lipschitz_constants
from dro_transformer.bounds.constants.paper import paper_bound
from dro_transformer.bounds.constants.quantization import quantization_errors
