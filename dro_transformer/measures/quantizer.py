"""The measure quantizer."""

import numpy as np

from dro_transformer._support import Floats, Ints


def reznik_counts(masses: Floats, resolution: int) -> Ints:
    """Return the nearest masses that are multiples of ``1 / resolution``, as those multiples.

    This is Reznik's rule. Round each ``resolution * mass``, a half going up. Then mend the total by
    one unit each on the atoms whose rounding erred most in the offending direction, the earliest
    first among equals. The result is nearest in every ``l_p`` norm, though not always in ``W_λ``.
    """
    scaled = np.round(resolution * masses, 9)  # so that float noise decides no tie
    counts = np.floor(scaled + 0.5).astype(np.int64)
    excess = int(counts.sum()) - resolution
    errors = np.round(np.sign(excess) * (counts - scaled), 9)
    counts[np.argsort(-errors, kind="stable")[: abs(excess)]] -= np.sign(excess)
    return counts
