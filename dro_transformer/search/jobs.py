"""Running a batch of independent jobs on a run's threads or on its cluster."""

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

from dro_transformer.search.run import Run
from dro_transformer.search.walk import Stopped
from dro_transformer.search.workers import awaited


def results_in_time(jobs: Sequence[Callable[[], Any]], run: Run) -> list[Any]:
    """Return the results of the jobs in order: of all, or of those before the time ran out."""
    client, results = run.options.client, []
    with ExitStack() as stack, suppress(Stopped):
        if client is None:
            pool = ThreadPoolExecutor(run.options.thread_count, thread_name_prefix="dro-attack")
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            futures = [pool.submit(job) for job in jobs]
        else:  # Dask drops a task with the last reference to its future
            futures = client.map(operator.call, jobs, pure=False)
        for future in futures:
            results.append(awaited(future, run))
            if run.seconds_left <= 0:
                break
    return results
