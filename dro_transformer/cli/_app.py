"""The `dro-transformer` command, and how errors and warnings reach the terminal."""

import sys
import warnings

import typer

from dro_transformer._errors import InputError, MissingExtraError
from dro_transformer.cli._console import note

app = typer.Typer(
    help="Globally optimal and Wasserstein-robust training of small Transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input exits with status 2 and one message."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(f"warning: {message}")  # type: ignore[assignment]
        try:
            app(arguments, prog_name="dro-transformer")
        except (InputError, MissingExtraError) as error:
            note(f"error: {error}")
            sys.exit(2)
