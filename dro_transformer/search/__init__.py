"""The exact search over policies, its checkpoints and its workers."""

from dro_transformer._support import WORK_LIMIT, Run
from dro_transformer.search.checkpoint import Checkpoint, restored, stored
from dro_transformer.search.dry_run import Estimate, estimate
from dro_transformer.search.exact import search
from dro_transformer.search.listing import policies_below


def results_in_time(jobs, run):  # type: ignore
    return run.map(jobs, cluster=True)
