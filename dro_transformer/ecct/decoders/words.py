"""The random streams of a training run.

Each step has its own stream, so a resumed run goes on as if it had never stopped. None of them is
the stream that the same seed gives in `error_rate`, so test words are always fresh.
"""

from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from dro_transformer._support import Array, require_memory
from dro_transformer.ecct.codes.channel import transmit
from dro_transformer.ecct.codes.code import Code
from dro_transformer.ecct.decoders.recipe import Training

_TRAINING_KEY = 0xECC7
_BYTES_PER_BIT = 32  # at the peak of drawing words


class Purpose(IntEnum):
    WEIGHTS = 0
    WORDS = 1
    ORDER = 2
    DROPOUT = 3


def stream(seed: int, purpose: Purpose, index: int = 0) -> np.random.Generator:
    """Return the generator for one purpose and one step or epoch."""
    key = _TRAINING_KEY, purpose.value, index
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def draw_words(code: Code, training: Training, index: int = 0) -> Array:
    """Return noisy zero codewords: the fixed set if the recipe has one, or the batch of a step."""
    recipe = training.recipe
    count = recipe.samples or recipe.batch_size
    remedy = f"Lower {'samples' if recipe.samples else 'batch_size'}."
    require_memory(count * code.bits * _BYTES_PER_BIT, f"Drawing {count:,} words", remedy)
    rng = stream(training.seed, Purpose.WORDS, index)
    return transmit(code, np.zeros((count, code.bits), np.uint8), recipe.ebn0, rng=rng)[0]


def batches(code: Code, training: Training) -> Iterator[Array]:
    """Yield the received words of each step, from the one that `training` has reached."""
    recipe, step = training.recipe, training.steps
    while recipe.samples is None:
        yield draw_words(code, training, step)
        step += 1
    words = draw_words(code, training)
    starts = range(0, len(words), recipe.batch_size)
    epoch, done = divmod(step, len(starts))
    while True:
        order = stream(training.seed, Purpose.ORDER, epoch).permutation(len(words))
        yield from (words[order[start : start + recipe.batch_size]] for start in starts[done:])
        epoch, done = epoch + 1, 0
