"""The exact search over policies, by branch and bound.

`exact.py` runs a search, from the `jobs.py` that it hands out. A job is a `walk.py` through a part
of the `tree.py`, or a `local_search.py`. The arithmetic is in `backends.py` and `kernels.py`, with
faster bounds for the last layers in `screening.py` and `lattice/`.
"""

from dro_transformer.search.checkpoint import Checkpoint, restored, stored
from dro_transformer.search.exact import Estimate, estimate, search
from dro_transformer.search.walk import policies_below
