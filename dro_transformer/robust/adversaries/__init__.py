"""The supports of a ball, and the attack on each."""

from dro_transformer.robust.adversaries.attack import Attack
from dro_transformer.robust.adversaries.support import Support
