"""Hashes of samples, by which a model tells whether a hold-out set is new to it."""

import hashlib

import numpy as np

from dro_transformer._support import Fingerprints, Floats, Ints, Singles

# A stretch of a series is so many steps, and so varied, that no other period repeats it by chance.
STRETCH = 32
_VARIED = 8
_BLOCK = 4096  # samples
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def sample_prints(x: Floats, y: Floats) -> tuple[Fingerprints, Fingerprints]:
    """Return two hashes of each sample: of its values rounded to float32, and of all digits."""
    if len(x) > _BLOCK:  # which keeps the temporary arrays in the processor's cache
        cuts = range(_BLOCK, len(x), _BLOCK)
        parts = map(sample_prints, np.split(x, cuts), np.split(y, cuts))
        rounded, exact = map(np.concatenate, zip(*parts, strict=True))
        return rounded, exact
    values = np.concatenate([x, y], axis=2)
    rows = _singles(values)
    digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    words = (values.reshape(len(values), -1).astype("<f8", order="C") + 0.0).view("<u8")
    places = _mixed(np.arange(1, words.shape[1] + 1, dtype=np.uint64))
    return np.frombuffer(digests, dtype="<u8"), _mixed(_mixed(_mixed(words) + places)).sum(axis=1)


def needs_all_digits(x: Floats, y: Floats) -> bool:
    """Return whether float32 blurs these samples, as it does values far from 0 for their spread."""
    values = np.concatenate([x, y], axis=2)
    spread, blur = np.ptp(values, axis=(0, 1)), abs(_singles(values) - values).max(axis=(0, 1))
    return bool(np.any((blur > 1e-5 * spread) & ((spread > 0) | ~spread.any())))


def stretch_prints(windows: Floats, starts: Ints | None) -> Fingerprints:
    """Return hashes of the stretches of a series, which do not depend on how it was cut.

    A stretch that the series itself repeats, as a schedule does, may well come again: it has none.
    """
    steps = _singles(_series(windows, starts)).view("<u4").astype(np.uint64)
    if len(steps) < STRETCH:
        return np.empty(0, np.uint64)
    prints = np.zeros(len(steps), np.uint64)
    for column in steps.T:
        prints = _mixed(prints + column)
    fresh = np.ones(len(prints), bool)  # whether a step differs from those just before it
    for lag in range(1, _VARIED):
        fresh[lag:] &= prints[lag:] != prints[:-lag]
    counts = np.append(0, np.cumsum(fresh))
    return lone(run_prints(prints, STRETCH)[counts[STRETCH:] - counts[:-STRETCH] >= _VARIED])


def lone(prints: Fingerprints) -> Fingerprints:
    """Return the hashes that occur only once."""
    values, counts = np.unique(prints, return_counts=True)
    return np.asarray(values[counts == 1])


def run_prints(prints: Fingerprints, length: int) -> Fingerprints:
    """Return a hash of each run of `length` hashes, by doubling."""
    covered = 1
    while covered < length:
        step = min(covered, length - covered)
        prints = _mixed(prints[:-step]) + prints[step:]
        covered += step
    return prints


def _series(windows: Floats, starts: Ints | None) -> Floats:
    """Join windows, taking each step once if they overlap."""
    _, length, dim = windows.shape
    if starts is not None:
        _, first = np.unique(starts[:, None] + np.arange(length), return_index=True)
        return windows.reshape(-1, dim)[first]
    stride = next(
        (s for s in range(1, length) if np.array_equal(windows[1:, :-s], windows[:-1, s:])), length
    )
    return np.concatenate([windows[0], windows[1:, -stride:].reshape(-1, dim)])


def _singles(values: Floats) -> Singles:
    """Round to float32, so that a sample is still known after a trip through such a file."""
    with np.errstate(over="ignore"):
        return np.asarray(values.astype("<f4") + np.float32(0))  # no -0.0


def _mixed(prints: Fingerprints) -> Fingerprints:
    spread = prints * _MIXER
    return np.asarray(spread ^ (spread >> np.uint64(29)))
