"""Actions proposed from data, and the tournaments between them."""

from dro_transformer.refinement.approach import approach
from dro_transformer.refinement.proposals import Proposer
from dro_transformer.refinement.robust_tournament import ATTACK_WORK, RobustTournament
from dro_transformer.refinement.space import WeightSpace
from dro_transformer.refinement.tournament import OutOfTime, Tournament
