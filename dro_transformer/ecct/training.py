"""Training a decoder, with checkpoints."""

import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from dro_transformer._support import (
    Array,
    InputError,
    PathLike,
    Progress,
    ProgressCallback,
    Seed,
    generator,
    instance_of,
    require_extra,
    whole_number,
)
from dro_transformer.ecct.architecture import Architecture, initial_weights
from dro_transformer.ecct.codes import Code, Matrix, as_code, decoder_input
from dro_transformer.ecct.decoder import Decoder, read_checkpoint, write_checkpoint
from dro_transformer.ecct.recipe import Purpose, Recipe, Training, completed, draw_words, stream

_SECONDS_BETWEEN_CHECKPOINTS = 30.0


def train(
    code: "Code | Matrix",
    architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    *,
    rng: Seed = 0,
    attention: str = "auto",
    device: str = "cpu",
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: ProgressCallback | None = None,
) -> Decoder:
    """Train a Transformer decoder. This needs the ``torch`` extra.

    Parameters
    ----------
    code : Code or parity-check matrix
    architecture : Architecture
    recipe : Recipe
    rng : int or numpy.random.Generator
        Fixes the initial weights, the training words and the dropout.
    attention : {"auto", "sparse", "fused", "dense"}
        How attention is computed: over the allowed pairs only, by torch's fused call, or plainly
        over all pairs. The model is the same. ``"auto"`` takes the fastest for the code.
    device : str
        A torch device. Only ``"cpu"`` has been run.
    checkpoint : path, optional
        Written every 30 seconds and on Ctrl-C, and holds the decoder in the end.
    resume : bool
        Go on from `checkpoint` if it exists, and end as an unbroken run would.
    progress : callable, optional
        Receives a `Progress` after each step.

    Returns
    -------
    Decoder

    Raises
    ------
    KeyboardInterrupt
        With the partly trained decoder as its ``decoder`` attribute.

    Examples
    --------
    >>> decoder = train([[1, 1, 0], [0, 1, 1]], Architecture(layers=1, width=8), Recipe(steps=5))
    >>> decoder.decode([[0.9, 1.1, 0.7]]).shape
    (1, 3)
    """
    code = as_code(code)
    instance_of(architecture, "architecture", Architecture)
    drawn = rng is None or isinstance(rng, np.random.Generator)
    seed = int(generator(rng).integers(2**62)) if drawn else whole_number(rng, "seed", least=0)
    instance_of(recipe, "recipe", Recipe)
    if resume and checkpoint is None:
        raise InputError("resume=True needs a file to go on from. Give checkpoint.")
    moments: dict[str, Array] = {}
    if resume and checkpoint is not None and Path(checkpoint).exists():
        start, moments = read_checkpoint(checkpoint, device)
        recipe = completed(recipe, architecture.kind, start.training.recipe)
        _require_same_run(checkpoint, start, code, architecture, Training(recipe=recipe, seed=seed))
        _require_moments(checkpoint, start, moments)
    else:
        recipe = completed(recipe, architecture.kind)
        start = Decoder(
            code=code,
            architecture=architecture,
            training=Training(recipe=recipe, seed=seed),
            weights=initial_weights(
                code, architecture, recipe.method, stream(seed, Purpose.WEIGHTS)
            ),
            largest_input=np.zeros(code.tokens, np.float32),
            device=device,
        )
    require_extra("torch", "Training a decoder")
    decoder = _run_steps(start, moments, attention, checkpoint, progress)
    if recipe.samples is not None:
        decoder = _with_training_errors(decoder)
    if checkpoint is not None:
        decoder.save(checkpoint)
    return decoder


def _run_steps(
    start: Decoder,
    moments: dict[str, Array],
    attention: str,
    checkpoint: PathLike | None,
    progress: ProgressCallback | None,
) -> Decoder:
    """Take the recipe's remaining steps, with a checkpoint at intervals and on Ctrl-C."""
    from dro_transformer.ecct.descent import Descent

    run = Descent(start, moments, attention)
    due, mean_loss = 0.0, 0.0  # the first checkpoint comes at once, so that a bad path shows early
    try:
        while run.training.fraction < 1:
            loss = run.step()
            mean_loss += (loss - mean_loss) / min(run.training.steps - start.training.steps, 50)
            if checkpoint is not None and time.monotonic() >= due:
                write_checkpoint(checkpoint, *run.snapshot())
                due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
            if progress is not None:
                progress(Progress(f"loss {mean_loss:.4f}, training", run.training.fraction))
    except KeyboardInterrupt as interrupt:
        decoder, moments = run.snapshot()
        if checkpoint is not None:
            write_checkpoint(checkpoint, decoder, moments)
        interrupt.decoder = decoder  # type: ignore[attr-defined]
        raise
    return run.snapshot()[0]


def _require_same_run(
    path: PathLike, found: Decoder, code: Code, architecture: Architecture, training: Training
) -> None:
    """Refuse a checkpoint whose code, architecture, recipe or seed is not the one asked for."""
    saved, asked = (
        {**asdict(shape), **asdict(run.recipe), "seed": run.seed}
        for shape, run in ((found.architecture, found.training), (architecture, training))
    )
    faults = [f"{key}={saved[key]}, not {asked[key]}" for key in saved if saved[key] != asked[key]]
    one, other = found.code.parity_check, code.parity_check
    if one.shape != other.shape or (one != other).nnz:
        faults.append(f"another parity-check matrix, {found.code.name}")
    if faults:
        raise InputError(
            f"{path} is from a run with {'; '.join(faults)}. Use its settings, or another file."
        )


def _require_moments(path: PathLike, found: Decoder, moments: dict[str, Array]) -> None:
    """Refuse an unfinished checkpoint that lacks Adam's two moments of each weight."""
    shapes = sorted(array.shape for array in moments.values())
    if found.training.fraction < 1 and shapes != sorted(
        2 * [weight.shape for weight in found.weights.values()]
    ):
        raise InputError(f"{path} lacks the optimizer's state. Train afresh, into another file.")


def _with_training_errors(decoder: Decoder) -> Decoder:
    """Record the decoder's errors on its fixed training set, and that set's largest inputs."""
    words = draw_words(decoder.code, decoder.training)
    inputs = decoder_input(decoder.code, words, signed=decoder.architecture.kind == "practical")
    training = replace(decoder.training, bit_errors=int(decoder.decode(words).sum()))
    return replace(decoder, training=training, largest_input=np.abs(inputs).max(axis=0))
