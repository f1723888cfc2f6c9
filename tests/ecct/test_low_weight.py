import itertools

import numpy as np
import pytest

from dro_transformer import ecct
from dro_transformer._support.errors import LimitError


def span(rows):
    words = {0}
    for row in rows:
        words |= {word ^ int("".join(map(str, row)), 2) for word in words}
    return words


@pytest.mark.parametrize("seed", range(6))
def test_a_basis_is_as_light_as_any(seed):
    given = np.random.default_rng(seed).integers(2, size=(7, 14))
    given[-1] = given[0] ^ given[1] if seed % 2 else 0
    rows = ecct.Code(given).low_weight().parity_check.toarray()
    dual = span(given)
    assert span(rows) == dual
    assert len(set(map(bytes, rows))) == len(rows) <= 14
    # At every weight, the rows that light span all that the dual's words that light do.
    for weight in range(1, 15):
        light = [list(f"{word:014b}") for word in dual if word.bit_count() <= weight]
        assert span(rows[rows.sum(axis=1) <= weight]) == span(light)


@pytest.mark.parametrize(("name", "weight"), [("BCH(31,16)", 8), ("BCH(63,45)", 16)])
def test_a_cyclic_code_gets_one_whole_orbit(name, weight):
    code = ecct.load_code(name)
    light = code.row_reduced().low_weight()
    rows = light.parity_check.toarray()
    assert set(rows.sum(axis=1)) == {weight}
    assert set(map(bytes, rows)) == {bytes(np.roll(rows[0], i)) for i in range(code.bits)}
    assert light.rank == code.rank
    assert not (rows @ code.generator.T % 2).any()


def test_a_cyclic_code_whose_lightest_orbit_is_not_enough():
    pairs = [np.roll([1, 0, 0, 1, 0, 0], i) for i in range(3)]
    given = np.array([*pairs, [1, 1, 1, 0, 0, 0]])
    rows = ecct.Code(given).low_weight().parity_check.toarray()
    assert span(rows) == span(given)
    assert set(map(bytes, rows)) == set(map(bytes, np.roll(rows, 1, axis=1)))
    assert [weight for weight, _ in itertools.groupby(rows.sum(axis=1))] == [2, 3]


def test_sparse_checks_are_found_again_and_the_search_repeats():
    code = ecct.load_code("LDPC(49,24)")
    found, again = (code.row_reduced().low_weight().parity_check.toarray() for _ in range(2))
    assert set(map(bytes, found)) == set(map(bytes, code.parity_check.toarray()))
    assert np.array_equal(found, again)


def test_a_long_code_is_refused():
    with pytest.raises(LimitError, match="4,096"):
        ecct.Code(np.ones((1, 5000))).low_weight()
