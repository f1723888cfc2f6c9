"""The layer on sets of tokens that share one budget for moving. Importing this loads numba."""

from dro_transformer.layers.reach.flow import reach
from dro_transformer.layers.reach.pricing import (
    MOST_PLACES,
    SHIFTS,
    Moves,
    Offers,
    first_guess,
    greatest_mean,
)
from dro_transformer.layers.reach.stack import Effort, Forms, Stack, stack_of
