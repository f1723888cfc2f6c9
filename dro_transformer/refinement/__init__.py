"""Actions proposed from data, by least squares and by descent, and the choice among them."""

from dro_transformer.refinement.certified import MixingProposer
from dro_transformer.refinement.descent import descend_to_floor
from dro_transformer.refinement.least_squares import Proposer
from dro_transformer.refinement.selection import ATTACK_WORK, RobustSelection, Selection
from dro_transformer.refinement.space import WeightSpace
