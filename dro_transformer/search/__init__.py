"""The exact search over policies, its checkpoints and its workers."""

from dro_transformer.search.checkpoint import Checkpoint
from dro_transformer.search.dry_run import estimate
from dro_transformer.search.exact import search
from dro_transformer.search.listing import policies_below
from dro_transformer.search.run import DEFAULT_MEMORY, LEAST_MEMORY, WORK_LIMIT, Run
