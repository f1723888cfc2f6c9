"""The supports of a ball, and the attack on each."""

from dro_transformer.robust.envelopes import Attack
from dro_transformer.robust.support import Support
