"""Reaching a Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from dro_transformer._support.errors import InputError, require_extra

CLUSTER_LOST = (
    "The Dask cluster lost its scheduler or all its workers. Start it again; a search with a "
    "checkpoint resumes where it was."
)

_CONNECT_SECONDS = 5
_BROKEN = (OSError, CancelledError)


@contextmanager
def connect(target: Any) -> Iterator[Any]:
    """Yield a client that has workers, given one or a scheduler's address."""
    require_extra("cluster", "A search on a cluster")
    from distributed import Client

    if isinstance(target, str):
        try:
            client = Client(target, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {target!r} ({error}). Check the address, or start "
                "one with `dask scheduler`."
            ) from None
        with client, connect(client):
            yield client
        return
    if not isinstance(target, Client):
        raise TypeError(f"client must be a Dask Client or an address, but it is {target!r}.")
    if target.status != "running":
        raise InputError(f"The Dask client is {target.status}. Give one that is running.")
    try:
        _wait_for_workers(target)
        yield target
    except InputError:
        raise
    except Exception as error:  # Dask has no one type for a connection that broke
        if target.status == "running" and not isinstance(error, _BROKEN):
            raise
        raise InputError(CLUSTER_LOST) from error


def _wait_for_workers(client: Any) -> None:
    try:
        client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
    except TimeoutError:
        raise InputError(
            "The Dask cluster has no workers. Start some with `dask worker`."
        ) from None
