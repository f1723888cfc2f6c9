"""What ends a command early: a signal, or its time limit."""

import _thread
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from dro_transformer._support import Options

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@dataclass
class _Command:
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
    return time.time() - _command.started


def for_the_whole_command(options: Options) -> Options:
    """Return the options with a time limit that counts from the command's start."""
    if options.time_limit is None or options.time_limit == math.inf:
        return options
    return replace(options, deadline=_command.started + options.time_limit)
