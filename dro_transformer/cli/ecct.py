"""The `ecct` group of commands."""

import typer

from dro_transformer.cli.ecct_bound import bound
from dro_transformer.cli.ecct_evaluate import evaluate
from dro_transformer.cli.ecct_train import train
from dro_transformer.cli.flags import add_command

app = typer.Typer(
    help="Transformer channel decoders: generalization bounds, training and error rates.",
    no_args_is_help=True,
)
add_command(app, bound, "code matrix decoder layers width samples ebn0 out")
add_command(app, train, "code matrix kind steps cpu_seconds resume out")
add_command(app, evaluate, "decoder code matrix ebn0 words out")
