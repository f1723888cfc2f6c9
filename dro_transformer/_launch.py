"""The first moments of the command, before the imports that take time."""

import os
import signal
import sys
import time

STARTED = time.time()


def _is_the_command() -> bool:
    """Tell whether this process is the command line, and not a program that imports the package."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module to run
        return sys.orig_argv[-len(sys.argv)] == __package__
    return any(os.path.basename(name).startswith("dro-transformer") for name in sys.argv[:1])


# There is nothing to save yet, and an import that is interrupted may raise anything.
if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
