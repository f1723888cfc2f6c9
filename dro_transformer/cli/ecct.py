"""The `ecct` group of commands."""

import typer

from dro_transformer.cli.ecct_bound import bound
from dro_transformer.cli.ecct_evaluate import evaluate
from dro_transformer.cli.ecct_train import train

app = typer.Typer(
    help="Transformer channel decoders: generalization bounds, training and error rates.",
    no_args_is_help=True,
)
for command in (bound, train, evaluate):
    app.command()(command)
