"""The exact search over policies, its checkpoints and its workers."""

from dro_transformer.search.checkpoint import Checkpoint, restored, stored
from dro_transformer.search.dry_run import Estimate, estimate
from dro_transformer.search.exact import search
from dro_transformer.search.jobs import results_in_time
from dro_transformer.search.listing import policies_below
from dro_transformer.search.run import WORK_LIMIT, Run
