"""Setting samples aside for testing."""

from numpy.random import Generator

from dro_transformer._support import InputError, probability
from dro_transformer.data.dataset import Dataset


def split(data: Dataset, share: float, rng: Generator, gap: int = 0) -> tuple[Dataset, Dataset]:
    """Return the samples that are kept, and the `share` of them that is set aside.

    The split is random, but windows of a series are split by time: the latest are set aside, and
    the `gap` windows before them, whose targets overlap theirs, go to neither part.
    """
    count = len(data)
    aside = max(1, round(probability(share, "holdout") * count))
    if (kept := count - aside - (gap if data.windows else 0)) < 1:
        raise InputError(
            f"Setting {share:.0%} of the {count:,} samples aside leaves none to train on. Give "
            "more data, or a smaller --holdout."
        )
    if data.windows:
        return data[:kept], data[-aside:]
    chosen = rng.permutation(count) < aside
    return data[~chosen], data[chosen]
