"""What every command prints with: results to standard output, all else to standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from textwrap import TextWrapper
from typing import Annotated, Any

import typer
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from dro_transformer._support import Progress, ProgressCallback, to_json

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results that exist.")]

INTERRUPTED = 130  # the exit status after Ctrl-C

_WRAPPER = TextWrapper(100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
_SECONDS_BETWEEN_LINES = 10.0
_UNBOUNDED_WIDTH = 10_000


def print_json(result: dict[str, Any]) -> None:
    print(to_json(result))


def print_text(*paragraphs: str) -> None:
    for text in paragraphs:
        print(_WRAPPER.fill(text))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], title: str = "") -> None:
    """Print a table at its natural width, since a narrower one would cut digits off."""
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    if title:
        print(title)
    Console(width=_UNBOUNDED_WIDTH, markup=False, emoji=False, highlight=False).print(table)


def note(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, and writes a line now and then elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        last = time.monotonic()

        def write_line(progress: Progress) -> None:
            nonlocal last
            if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                note(_describe(progress))

        yield write_line
        return
    columns = (
        bars.SpinnerColumn(),
        bars.BarColumn(bar_width=20),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        # The total is never reached, because rich freezes the clock of a finished task.
        task = bar.add_task("starting", total=1.001)
        yield lambda progress: bar.update(
            task, description=_describe(progress), completed=progress.fraction or 0.0
        )


def _describe(progress: Progress) -> str:
    text = progress.stage
    if progress.fraction is not None:
        text += f" {progress.fraction:.0%}"
    if progress.lower is not None and progress.upper is not None:
        text += f", bounds [{progress.lower:.4g}, {progress.upper:.4g}]"
    return text
