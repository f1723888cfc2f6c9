"""The command line, one file per command."""

from dro_transformer.cli.app import main
