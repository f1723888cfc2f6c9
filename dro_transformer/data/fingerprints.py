"""Hashes of samples, by which a model tells whether a hold-out set is new to it."""

import hashlib

import numpy as np

from dro_transformer._support import Fingerprints, Floats, Ints, Singles

# A stretch of a series is so many steps, and so varied, that no other period repeats it by chance.
STRETCH = 32
_VARIED = 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def sample_prints(x: Floats, y: Floats) -> Fingerprints:
    """Return a hash of each sample."""
    rows = _singles(np.concatenate([x, y], axis=2))
    digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return np.frombuffer(digests, dtype="<u8")


def stretch_prints(windows: Floats, starts: Ints | None) -> Fingerprints:
    """Return hashes of the stretches of a series, which do not depend on how it was cut."""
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
    return np.unique(run_prints(prints, STRETCH)[counts[STRETCH:] - counts[:-STRETCH] >= _VARIED])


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
