"""The `dro-transformer` command."""

import gc
import io
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from dro_transformer._launch import STARTED
from dro_transformer._version import __version__
from dro_transformer.cli import ecct as _ecct
from dro_transformer.cli.certify import certify
from dro_transformer.cli.compare import compare
from dro_transformer.cli.console import note, running
from dro_transformer.cli.evaluate import evaluate
from dro_transformer.cli.flags import add_command
from dro_transformer.cli.predict import predict
from dro_transformer.cli.train import train

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
add_command(app, compare, "data window targets known shift task time_limit out")
add_command(app, train, "data window targets known shift task holdout out")
add_command(app, predict, "data coverage out")
add_command(app, evaluate, "data task shift radius out")
add_command(app, certify, "data task holdout radius delta")
app.add_typer(_ecct.app, name="ecct")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dro-transformer {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Exact search and Wasserstein-robust training for small Transformers, with certificates.

    Start with: dro-transformer compare
    """


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input exits with status 2 and one message."""
    started = STARTED if arguments is None else time.time()
    if arguments is None:
        arguments = sys.argv[1:]
        gc.freeze()  # what was imported lives as long as the command, so no collection need scan it
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output is UTF-8 on Windows too. A terminal may lack some characters of a name.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace", line_buffering=True)
    with running(started):
        try:
            app(arguments, prog_name="dro-transformer", obj=arguments)
        except OSError as error:  # such as standard output on a full disk
            note(f"error: {error.filename or 'The output'} failed: {error.strerror or error}.")
            with suppress(OSError):
                sys.stdout.close()  # or Python would try again to write it, on leaving
            sys.exit(2)
