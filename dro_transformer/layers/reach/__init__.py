"""Old names."""

from dro_transformer.layers.compiled import MOST_PLACES, SHIFTS, Effort, Moves
from dro_transformer.layers.compiled import AffineForms as Forms
from dro_transformer.layers.compiled import ExactLayers as Stack
from dro_transformer.layers.compiled import WeightedValues as Offers
from dro_transformer.layers.compiled import bound_weighted_mean as greatest_mean
from dro_transformer.layers.compiled import initial_multipliers as first_guess
from dro_transformer.layers.compiled import pack_model as stack_of
from dro_transformer.layers.compiled import propagate_bounds as reach
