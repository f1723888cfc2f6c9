"""Actions proposed from data, and the selections between them."""

from dro_transformer.refinement.descent import approach
from dro_transformer.refinement.least_squares import Proposer
from dro_transformer.refinement.selection import ATTACK_WORK, OutOfTime, RobustSelection, Selection
from dro_transformer.refinement.space import WeightSpace
