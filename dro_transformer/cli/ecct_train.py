"""`ecct train`: train a decoder for a code."""

import math
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from dro_transformer import ecct
from dro_transformer._support import InputError
from dro_transformer.cli import ecct_options as shared
from dro_transformer.cli.console import INTERRUPTED, Json, Overwrite, note, progress_bar
from dro_transformer.cli.flags import panel
from dro_transformer.cli.output import check_files, claimed

_RECIPE = ecct.Recipe()
_shape, _recipe = panel("Decoder"), panel("Training")


def train(
    code: Annotated[str, Option(metavar="NAME_OR_FILE", help=shared.CODE_HELP)],
    block_size: shared.BlockSize = None,
    matrix: shared.MatrixChoice = "given",
    out: Annotated[Path, Option(help="The decoder's file and checkpoint.")] = Path("decoder.npz"),
    kind: Annotated[
        str, _shape("practical, analysed (the theorems'), or tied (bounded by its training set).")
    ] = "practical",
    layers: Annotated[int | None, _shape("T: 2, or 1 if tied.")] = None,
    width: Annotated[int | None, _shape("d: 32, or 2 if tied.")] = None,
    expansion: Annotated[
        int | None, _shape("u, hidden units per unit of d: 4, or 1 if tied.")
    ] = None,
    heads: Annotated[int | None, _shape("8 if practical, or else 1.")] = None,
    activation: Annotated[str | None, _shape("gelu, relu, tanh or sigmoid.")] = None,
    dense: shared.Dense = False,
    steps: Annotated[int | None, _recipe("Updates: 2000, unless there is a budget.")] = None,
    cpu_seconds: Annotated[float, _recipe("A budget of process CPU time.")] = math.inf,
    samples: Annotated[
        int | None, _recipe("A fixed set of so many words, not fresh noise.")
    ] = None,
    ebn0: Annotated[list[float] | None, _recipe("dB. Repeatable.", show_default="2 to 7")] = None,
    batch_size: Annotated[int, _recipe("Words per update.")] = _RECIPE.batch_size,
    method: Annotated[str | None, _recipe("guided, or plain: Adam from a Xavier start.")] = None,
    learning_rate: Annotated[float | None, _recipe("The peak: 0.01, or 0.1 if tied.")] = None,
    warmup: Annotated[float, _recipe("The share of the run before the peak.")] = _RECIPE.warmup,
    clip_norm: Annotated[float, _recipe("The longest gradient.")] = _RECIPE.clip_norm,
    dropout: Annotated[float, _recipe("On the attention probabilities.")] = _RECIPE.dropout,
    attention: Annotated[str, _recipe("auto, sparse, fused or dense: speed only.")] = "auto",
    device: shared.Device = "cpu",
    seed: shared.Seed = 0,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint --out.")] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train a Transformer decoder on the AWGN channel. Needs the torch extra."""
    if out.exists() and not (resume or overwrite):
        raise InputError(f"{out} exists. Choose another --out, or add --resume or --overwrite.")
    check_files([out], overwrite=True)
    new = not (resume or out.exists())
    subject = shared.with_matrix(ecct.load_code(code, block_size=block_size), matrix)
    shape: dict[str, Any] = {"kind": kind, "layers": layers, "width": width, "heads": heads}
    shape |= {"expansion": expansion, "activation": activation, "masked": not dense}
    architecture = ecct.Architecture(**shape)
    recipe = ecct.Recipe(
        steps=steps,
        cpu_seconds=cpu_seconds,
        samples=samples,
        ebn0=ebn0 or _RECIPE.ebn0,
        batch_size=batch_size,
        method=method,  # type: ignore[arg-type]
        learning_rate=learning_rate,
        warmup=warmup,
        clip_norm=clip_norm,
        dropout=dropout,
    )
    try:
        with claimed(out) if new else nullcontext(), progress_bar() as progress:
            decoder = ecct.train(
                subject,
                architecture,
                recipe,
                rng=seed,
                attention=attention,
                device=device,
                checkpoint=out,
                resume=resume,
                progress=progress,
            )
    except KeyboardInterrupt as interrupt:
        if hasattr(interrupt, "decoder"):
            note(f"Stopped, and saved {out}. Repeat the command with --resume to go on.")
        raise Exit(INTERRUPTED) from None
    _report(decoder, out, json)


def _report(decoder: ecct.Decoder, out: Path, json: bool) -> None:
    training = decoder.training
    parameters = sum(weight.size for weight in decoder.weights.values())
    if json:
        result = {"file": str(out), "code": shared.code_summary(decoder.code)}
        record = {"architecture": asdict(decoder.architecture), "training": asdict(training)}
        shared.print_result("train", result | record | {"parameters": parameters})
        return
    source = "fixed" if training.recipe.samples else "fresh"
    print(f"Trained the {decoder.name} for {decoder.code.name}: {parameters:,} parameters.")
    print(
        f"{training.steps:,} steps on {training.words:,} {source} words took "
        f"{training.cpu_seconds:,.0f} CPU seconds."
    )
    print(f"Next: dro-transformer ecct evaluate --decoder {out}")
