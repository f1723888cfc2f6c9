"""The terminal: what commands print with, and the signals that stop them."""

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from textwrap import TextWrapper
from typing import Annotated, Any

import typer
from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from dro_transformer._support import Progress, ProgressCallback, to_json
from dro_transformer.data import printable as printable_line

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", help="Also print risks in the box, and certificates.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace results that exist.")]

INTERRUPTED = 130  # the exit status after Ctrl-C

_WRAPPER = TextWrapper(100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
_SECONDS_BETWEEN_LINES = 10.0
_HUGE = 10_000  # columns and lines


def printable(text: str) -> str:
    """Spell out the control characters in a user's names, which a terminal would obey."""
    return "\n".join(map(printable_line, text.split("\n")))


def print_json(result: dict[str, Any]) -> None:
    print(to_json(result))


def print_text(*paragraphs: str) -> None:
    for text in paragraphs:
        print(_WRAPPER.fill(printable(text)))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], title: str = "") -> None:
    """Print a table at its natural width, since a narrower one would cut digits off."""
    table = Table(*map(printable, columns), box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    if title:
        print_text(title)
    # Without a height as well, rich takes a dumb terminal to be 80 columns wide.
    Console(width=_HUGE, height=_HUGE, markup=False, emoji=False, highlight=False).print(table)


def note(*lines: str) -> None:
    """Write to standard error. If that fails, there is nowhere left to say so."""
    with suppress(OSError):
        print(*map(printable, lines), sep="\n", file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, and writes a line now and then elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal:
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
    """Write a stage, how much of it is done, and its bounds."""
    text = progress.stage
    if progress.fraction is not None:
        text += f" {progress.fraction:.0%}"
    if progress.lower is not None and progress.upper is not None:
        text += f", bounds [{progress.lower:.4g}, {progress.upper:.4g}]"
    return text


_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@dataclass
class _Command:
    """The state of the running command, which the handlers of signals share."""

    started: float = 0.0
    heard: int = 0  # the first signal
    saving: bool = False


_command = _Command()


@contextmanager
def running(started: float) -> Iterator[None]:
    """Take SIGTERM and SIGHUP as Ctrl-C. After any of them, exit with 128 plus its number."""
    _command.started, _command.heard = started, 0
    usual_hook = sys.unraisablehook

    def raise_again(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception in a callback from C, as the compiler makes many.
        if isinstance(lost.exc_value, KeyboardInterrupt):
            number, _command.heard = _command.heard or signal.SIGINT, 0
            threading.Timer(0.05, _thread.interrupt_main, [number]).start()
        else:
            usual_hook(lost)

    with ExitStack() as undo:
        sys.unraisablehook = raise_again
        undo.callback(setattr, sys, "unraisablehook", usual_hook)
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                undo.callback(signal.signal, number, signal.signal(number, _hear))
        try:
            yield
        except BaseException:  # an import that is interrupted may raise anything
            if not _command.heard:
                raise
            sys.exit(128 + _command.heard)


def _hear(number: int, _: object) -> None:
    """Interrupt the work, but not its saving. Only Ctrl-C insists if it is repeated."""
    first, _command.heard = not _command.heard, _command.heard or number
    if not _command.saving if first else number == signal.SIGINT:
        raise KeyboardInterrupt


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back the first signal until the ``with`` block is done."""
    heard, _command.saving = _command.heard, True
    try:
        yield
    finally:
        _command.saving = False
    if _command.heard != heard:
        raise KeyboardInterrupt


def seconds_taken() -> float:
    """Return the time since the command started, its imports included."""
    return time.time() - _command.started
