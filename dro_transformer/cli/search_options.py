"""The options that say how hard, and where, `train` and `compare` search."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from dro_transformer._support import (
    LEAST_MEMORY,
    InputError,
    Options,
    ProgressCallback,
    format_bytes,
)
from dro_transformer.cli.console import print_json
from dro_transformer.cli.flags import in_flags, panel
from dro_transformer.cli.stopping import for_the_whole_command
from dro_transformer.control import Problem
from dro_transformer.search import estimate as estimate_search
from dro_transformer.studies import stamp

_search = panel("Search")

TimeLimit = Annotated[
    float | None,
    _search(
        "Seconds for the whole command; inf runs to the end.", show_default="a few minutes of work"
    ),
]
Threads = Annotated[int | None, _search("Threads.", show_default="one per core")]


@dataclass(frozen=True)
class SearchOptions:
    """The options of `solve`, and the effort of `refine`."""

    effort: Annotated[
        float | None,
        _search(
            "Work spent on proposing actions from the data; 0 keeps the sampled ones.",
            show_default="1 on a file, 0 on a task, or with --lattice or --checkpoint",
        ),
    ] = None
    time_limit: TimeLimit = None
    gap: Annotated[float, _search("Stop once the bounds are this close.")] = 0.0
    threads: Threads = None
    memory_limit: Annotated[str, _search("For states and caches.", metavar="SIZE")] = "1GiB"
    checkpoint: Annotated[
        Path | None, _search("Save to this file, and resume from it.", metavar="FILE")
    ] = None
    scheduler: Annotated[str | None, _search("Of a Dask cluster.", metavar="ADDRESS")] = None
    device: Annotated[str | None, _search("Search with torch, such as on cuda.")] = None
    dry_run: Annotated[bool, _search("Print the size and an estimated time.", "--dry-run")] = False

    def effort_for(self, has_actions: bool) -> float:
        default = 0.0 if has_actions or self.checkpoint else 1.0
        return default if self.effort is None else self.effort

    def options(self, progress: ProgressCallback | None = None) -> Options:
        names = ("time_limit", "gap", "threads", "checkpoint", "device")
        options = Options(
            **{name: getattr(self, name) for name in names},
            client=self.scheduler,
            memory_limit=_parse_size(self.memory_limit),
            progress=progress,
        )
        return for_the_whole_command(options)

    def print_estimate(self, problem: Problem, description: str, json: bool) -> None:
        estimate = estimate_search(problem, threads=self.threads)
        if json:
            print_json(stamp("estimate") | asdict(estimate))
            return
        print(description, in_flags(str(estimate)), sep="\n")
        print("That is one search at radius 0. A robust radius and --effort each take several.")


def _parse_size(text: str) -> int:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) ?(?:([kmgt])(i?))?b?", text.lower()):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** (" kmgt".index(prefix or " "))
        if (size := int(float(number) * unit)) >= LEAST_MEMORY:
            return size
    raise InputError(
        f"--memory-limit {text} is not allowed. Give a size such as 500MB or 2GiB, of at least "
        f"{format_bytes(LEAST_MEMORY)}."
    )
