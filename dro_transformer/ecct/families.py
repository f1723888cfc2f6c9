"""The standard codes that are built by name."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from dro_transformer._support import InputError
from dro_transformer.ecct.codes import Code, quasi_cyclic

KNOWN_CODES = (
    "Hamming(7,4) to Hamming(1023,1013); BCH(n,k) for n = 7, 15, ..., 1023, such as BCH(31,16), "
    "BCH(63,45) and BCH(63,51); LDPC(49,24); CCSDS(128,64); WiMAX(n,n/2) for n = 576, 672, ..., "
    "2304, and its descendants WiMAX(n-s,n/2-s) for s a multiple of n/24, such as WiMAX(1012,484)"
)

# The primitive polynomial of GF(n + 1), for each length n. Bit i is the coefficient of x^i.
_PRIMITIVE = {7: 0o13, 15: 0o23, 31: 0o45, 63: 0o103, 127: 0o211, 255: 0o435, 511: 0o1021,
              1023: 0o2011}  # fmt: skip

_CCSDS = """
    0+7   2     14    6     .    0   13   0
    6     0+15  0     1     0    .   0    7
    4     1     0+15  14    11   0   .    3
    0     1     9     0+13  14   1   0    .
"""
_WIMAX = """
     . 94 73  .  .  .  .  . 55 83  .  .  7  0  .  .  .  .  .  .  .  .  .  .
     . 27  .  .  . 22 79  9  .  .  . 12  .  0  0  .  .  .  .  .  .  .  .  .
     .  .  . 24 22 81  . 33  .  .  .  0  .  .  0  0  .  .  .  .  .  .  .  .
    61  . 47  .  .  .  .  . 65 25  .  .  .  .  .  0  0  .  .  .  .  .  .  .
     .  . 39  .  .  . 84  .  . 41 72  .  .  .  .  .  0  0  .  .  .  .  .  .
     .  .  .  . 46 40  . 82  .  .  . 79  0  .  .  .  .  0  0  .  .  .  .  .
     .  . 95 53  .  .  .  .  . 14 18  .  .  .  .  .  .  .  0  0  .  .  .  .
     . 11 73  .  .  .  2  .  . 47  .  .  .  .  .  .  .  .  .  0  0  .  .  .
    12  .  .  . 83 24  . 43  .  .  . 51  .  .  .  .  .  .  .  .  0  0  .  .
     .  .  .  .  . 94  . 59  .  . 70 72  .  .  .  .  .  .  .  .  .  0  0  .
     .  .  7 65  .  .  .  . 39 49  .  .  .  .  .  .  .  .  .  .  .  .  0  0
    43  .  .  .  . 66  . 41  .  .  . 26  7  .  .  .  .  .  .  .  .  .  .  0
"""


def named_code(name: str) -> Code:
    """Build the code called `name`. Case and punctuation are free: ``bch-63-45`` will do."""
    match = re.fullmatch(r"\s*([a-z]+?)[\W_]*n?(\d{1,9})[\W_]+k?(\d{1,9})[)\]\s]*", name.lower())
    for family, build in _FAMILIES.items():
        if match and match[1] == family.lower():
            n, k = int(match[2]), int(match[3])
            if (matrix := build(n, k)) is not None:
                code = Code(matrix, f"{family}({n},{k})")
                if (code.bits, code.dimension) == (n, k):
                    return code
    raise InputError(f"{name!r} is neither a file nor a known code. Known codes: {KNOWN_CODES}.")


def _bch(n: int, k: int) -> sparse.csr_array | None:
    """Build the cyclic parity-check matrix of a narrow-sense BCH code."""
    if n not in _PRIMITIVE:
        return None
    # The generator has the roots β, β², ... and their conjugates. h(x) has all the other powers.
    exponents, roots_of_h = set(range(n)), {}
    for i in range(1, n):
        exponents = exponents - {(i << doublings) % n for doublings in range(n.bit_length())}
        roots_of_h[len(exponents)] = exponents
    if k not in roots_of_h:
        sizes = ", ".join(map(str, roots_of_h))
        raise InputError(f"There is no BCH({n},{k}) code. For n = {n}, choose k from {sizes}.")
    power = np.ones(n, np.int64)
    for i in range(1, n):
        doubled = 2 * power[i - 1]
        power[i] = doubled ^ _PRIMITIVE[n] if doubled > n else doubled
    logarithm = np.zeros(n + 1, np.int64)
    logarithm[power] = np.arange(n)
    h = np.ones(1, np.int64)  # coefficients in GF(n + 1), highest first
    for root in roots_of_h[k]:
        h = np.append(h, 0) ^ np.append(0, np.where(h, power[(logarithm[h] + root) % n], 0))
    return sparse.csr_array([np.pad(h, (i, n - k - 1 - i)) for i in range(n - k)])


def _hamming(n: int, k: int) -> sparse.csr_array | None:
    """Build a Hamming code, as the BCH code that corrects one error."""
    return _bch(n, k) if n - k == n.bit_length() else None


def _array_ldpc(_n: int, _k: int) -> sparse.csr_array:
    """Build LDPC(49,24), the 4 x 7 array code whose block (i, j) has the shift -ij mod 7."""
    return quasi_cyclic(((i, j, -i * j % 7) for i in range(4) for j in range(7)), (4, 7), 7)


def _ccsds(_n: int, _k: int) -> sparse.csr_array:
    """Build CCSDS(128,64), the telecommand code, from blocks of size 16."""
    return quasi_cyclic(_shifts(_CCSDS), (4, 8), 16)


def _wimax(n: int, k: int) -> sparse.csr_array | None:
    """Build IEEE 802.16e at rate 1/2, or a descendant that lacks the last block columns.

    The paper does not define its descendants exactly. These keep every row, and go by their true
    dimension, as in WiMAX(616,89).
    """
    z = math.ceil((n - k) / 12)  # the two shortest descendants have redundant rows
    if z not in range(24, 97, 4) or n <= 12 * z:
        return None
    shifts = ((i, j, shift * z // 96) for i, j, shift in _shifts(_WIMAX))
    return quasi_cyclic(shifts, (12, 24), z)[:, :n] if n % z == 0 else None


def _shifts(table: str) -> Iterator[tuple[int, int, int]]:
    """Yield (block row, block column, shift) for each shift in a table of text."""
    for i, line in enumerate(table.strip().splitlines()):
        for j, entry in enumerate(line.split()):
            if entry != ".":
                yield from ((i, j, int(shift)) for shift in entry.split("+"))


_FAMILIES: dict[str, Callable[[int, int], sparse.csr_array | None]] = {
    "Hamming": _hamming,
    "BCH": _bch,
    "LDPC": _array_ldpc,
    "CCSDS": _ccsds,
    "WiMAX": _wimax,
}
