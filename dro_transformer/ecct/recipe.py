"""How a decoder is trained: its recipe, the record of its progress, and its training words.

Each step has its own random stream, so a resumed run goes on as if it had never stopped. None of
them is the stream that the same seed gives in `error_rate`, so test words are always fresh.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

import numpy as np

from dro_transformer._support import (
    Array,
    InputError,
    one_of,
    real_number,
    require_memory,
    whole_number,
)
from dro_transformer.ecct.codes import Code, Decibels, decibels, transmit

_DEFAULT_STEPS = 2000
_TIED_SAMPLES = 10_000
_FINAL_RATE = 0.01  # as a share of the peak
_TRAINING_KEY = 0xECC7
_BYTES_PER_BIT = 32  # at the peak of drawing words


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to train a decoder: on the cross-entropy of the flips, around the zero codeword.

    What is left out follows the kind of decoder, or the checkpoint that is resumed, and suits
    minutes on a CPU. Choukroun and Wolf's recipe, which takes days there, is ``Recipe(steps=10**6,
    method="plain", batch_size=128, learning_rate=1e-4, warmup=0, clip_norm=math.inf, dropout=0.1,
    ebn0=range(2, 8))``, except that their cosine moves only at every thousandth step.

    Attributes
    ----------
    steps : int, optional
        The number of updates. By default 2,000, or as many as `cpu_seconds` allows.
    cpu_seconds : float
        A budget of process CPU time. The schedule follows whichever of the steps and the budget is
        further spent, so a run that the budget ends is not exactly repeatable.
    batch_size : int
        Words per update.
    method : {"guided", "plain"}, optional
        ``"plain"`` is Adam from a Xavier start. ``"guided"``, the default, starts close to hard
        decision. For the practical decoder it also shares gradients among tokens of one type and
        degree, keeps W_o2 to the pattern [I; H], and takes orthogonalized steps (Muon) on the
        layers' matrices. A tied decoder's numbers are rounded one by one, from half to nine tenths
        of the run, so that the rest can make up for it.
    learning_rate : float, optional
        The peak rate. It falls on a cosine to a hundredth of that. By default 0.01, 0.1 for the
        tied decoder, and 0.005 with the plain method.
    warmup : float
        The share of the run over which the rate rises to its peak.
    clip_norm : float
        Gradients longer than this are scaled down to it.
    dropout : float
        Dropout on the attention probabilities.
    ebn0 : float or sequence of float
        Each word draws its Eb/N0, in dB, uniformly from these: 2 to 7 by default.
    samples : int, optional
        The size m of a fixed training set. By default every step draws fresh noise, but the tied
        decoder, whose bound needs a fixed set, gets 10,000 words.

    Examples
    --------
    >>> Recipe(samples=10_000, ebn0=4).steps
    2000
    """

    steps: int | None = None
    cpu_seconds: float = math.inf
    batch_size: int = 64
    method: Literal["guided", "plain"] | None = None
    learning_rate: float | None = None
    warmup: float = 0.03
    clip_norm: float = 1.0
    dropout: float = 0.0
    ebn0: Decibels = (2.0, 3.0, 4.0, 5.0, 6.0, 7.0)
    samples: int | None = None

    def __post_init__(self) -> None:
        fields = vars(self)
        if self.steps is None and self.cpu_seconds == math.inf:
            fields["steps"] = _DEFAULT_STEPS
        for name in ("steps", "batch_size", "samples"):
            if fields[name] is not None or name == "batch_size":
                fields[name] = whole_number(fields[name], name, most=10**15)
        for name in ("cpu_seconds", "clip_norm"):
            fields[name] = real_number(fields[name], name, positive=True, infinite=True)
        for name in ("warmup", "dropout"):
            fields[name] = real_number(fields[name], name)
            if fields[name] >= 1:
                raise InputError(f"{name}={fields[name]} is not allowed. Give a share below 1.")
        if self.learning_rate is not None:
            fields["learning_rate"] = real_number(
                self.learning_rate, "learning_rate", positive=True
            )
        if self.method is not None:
            one_of(self.method, "method", ("guided", "plain"))
        fields["ebn0"] = decibels(self.ebn0)


@dataclass(frozen=True, kw_only=True)
class Training:
    """What a decoder was trained on, and for how long.

    Attributes
    ----------
    recipe : Recipe
    seed : int
        Fixes the initial weights, the training words and the dropout.
    steps : int
        The updates made so far.
    cpu_seconds : float
        The process CPU time that they took.
    bit_errors : int or None
        The decoder's errors on its fixed training set. None after fresh noise, and in a checkpoint.
    """

    recipe: Recipe
    seed: int
    steps: int = 0
    cpu_seconds: float = 0.0
    bit_errors: int | None = None

    def __post_init__(self) -> None:
        for name in ("seed", "steps", *(["bit_errors"] if self.bit_errors is not None else [])):
            whole_number(getattr(self, name), name, least=0)
        real_number(self.cpu_seconds, "cpu_seconds")

    @property
    def fraction(self) -> float:
        """How much of the recipe is done, from 0 to 1."""
        by_steps = self.steps / (self.recipe.steps or math.inf)
        return min(1.0, max(by_steps, self.cpu_seconds / self.recipe.cpu_seconds))

    @property
    def words(self) -> int:
        """The paper's m: the size of the fixed set, or the number of fresh words seen."""
        return self.recipe.samples or self.steps * self.recipe.batch_size


def completed(recipe: Recipe, kind: str, resumed: Recipe | None = None) -> Recipe:
    """Fill in what a recipe leaves open, from the run that it resumes or else by the kind."""
    method = recipe.method or (resumed.method if resumed else "guided")
    if (kind, method) == ("tied", "plain"):
        raise InputError("method='plain' cannot train the tied decoder. Leave method out.")
    usual = 0.005 if method == "plain" else 0.1 if kind == "tied" else 0.01
    rate = recipe.learning_rate or (resumed.learning_rate if resumed else usual)
    samples = recipe.samples or (_TIED_SAMPLES if kind == "tied" else None)
    return replace(recipe, method=method, learning_rate=rate, samples=samples)


def learning_rate(training: Training) -> float:
    """Return the rate of the next update."""
    recipe, done = training.recipe, training.fraction
    assert recipe.learning_rate is not None
    share = (1 + math.cos(math.pi * done)) / 2
    if done < recipe.warmup:
        share *= done / recipe.warmup
    return recipe.learning_rate * (_FINAL_RATE + (1 - _FINAL_RATE) * share)


class Purpose(IntEnum):
    """What a random stream of a training run is used for."""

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
