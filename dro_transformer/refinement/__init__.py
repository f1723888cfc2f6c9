"""Actions proposed from data, and the tournaments between them."""

from dro_transformer.refinement.least_squares import Samples
from dro_transformer.refinement.matching import best_matching
from dro_transformer.refinement.proposals import Proposer
from dro_transformer.refinement.robust_tournament import ATTACK_WORK, RobustLadder
from dro_transformer.refinement.space import WeightSpace
from dro_transformer.refinement.tournament import Ladder, OutOfTime
