import hashlib
import itertools

import numpy as np
import pytest
from scipy import sparse

from dro_transformer import ecct
from dro_transformer._support.errors import InputError, LimitError
from dro_transformer.ecct import gf2

# shape, rank, ones, L, P, allowed pairs; then the sha256 of H
FINGERPRINTS = {
    "Hamming(7,4)": ((3, 7), 3, 12, 10, 10, 64,
        "33f898debb5fbc3f01d18f096a8ec7d212f58e8cfa0c67ec444134e9db86c5e7"),
    "BCH(31,16)": ((15, 31), 15, 120, 46, 34, 826,
        "de3847aaaf08f458966be7b06940ab441d3ec863ce06812cfced17987333ad41"),
    "BCH(63,45)": ((18, 63), 18, 432, 81, 74, 4191,
        "5646cdfb80cd502f5cec03f61994e8018a52baf234b735124e234f998d3ff7ef"),
    "BCH(63,51)": ((12, 63), 12, 336, 75, 70, 4143,
        "1272257eacc5fea074ae5100ea7d85f4149762f23e9685b4abeba56833a478c8"),
    "LDPC(49,24)": ((28, 49), 25, 196, 77, 29, 1645,
        "a450ec8fbb5d728e26f08113935a750f178354f39cbb8dc2f0633b395cf03513"),
    "CCSDS(128,64)": ((64, 128), 64, 512, 192, 41, 4800,
        "42d4b3e8e8492521bc998b9f9136afd837972555856e6479652ee3315acb80b6"),
    "WiMAX(576,288)": ((288, 576), 288, 1824, 864, 41, 14304,
        "1413cbee7285c2e13ce7d1b6c952f8668e7ca767754320e68b906691e9a5f0fd"),
    "WiMAX(1056,528)": ((528, 1056), 528, 3344, 1584, 41, 26224,
        "fcc1eda9182ecf6379a7eaf80f2ec44098f02e3f74b22a91e1738a502da9d29a"),
}  # fmt: skip


def span(rows, width):
    choices = np.array(list(itertools.product((0, 1), repeat=len(rows))), dtype=int)
    return {tuple(word) for word in choices @ np.reshape(rows, (len(rows), width)) % 2}


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_fingerprints(name):
    code = ecct.load_code(name)
    matrix = code.parity_check.toarray()
    digest = hashlib.sha256(matrix.tobytes()).hexdigest()
    found = matrix.shape, code.rank, matrix.sum(), code.tokens, code.sparsity, code.mask.nnz, digest
    assert found == FINGERPRINTS[name]


def test_wimax_at_every_size_and_its_descendants():
    assert all(ecct.load_code(f"WiMAX({24 * z},{12 * z})").rate == 0.5 for z in range(24, 97, 4))
    for j, sparsity in enumerate([41, 40, 39, 37, 36, 36, 35, 34, 34, 33]):
        code = ecct.load_code(f"WiMAX({1056 - 44 * j},{528 - 44 * j})")
        assert (code.rank, code.parity_check.nnz, code.sparsity) == (528, 3344 - 88 * j, sparsity)
    assert [ecct.load_code(name).rank for name in ("WiMAX(616,89)", "WiMAX(572,46)")] == [527, 526]


@pytest.mark.parametrize(("name", "distance"), [("Hamming(15,11)", 3), ("BCH(15,7)", 5),
    ("BCH(31,6)", 15), ("BCH(127,8)", 63), ("BCH(255,9)", 127), ("BCH(511,10)", 255),
    ("BCH(1023,11)", 511)])  # fmt: skip
def test_bch_codes_have_their_textbook_distance(name, distance):
    basis = ecct.load_code(name).generator.astype(np.float32)
    messages = np.array(list(itertools.product((0, 1), repeat=len(basis))), np.float32)[1:]
    assert (messages @ basis % 2).sum(axis=1).min() == distance


@pytest.mark.parametrize("seed", range(12))
def test_algebra_and_mask_against_enumeration(seed):
    rng = np.random.default_rng(seed)
    r, n = rng.integers(2, 8), rng.integers(3, 11)
    matrix = (rng.random((r, n)) < 0.35).astype(int)
    matrix[0, 0] = 1
    code = ecct.Code(matrix)
    words = itertools.product((0, 1), repeat=n)
    codewords = {word for word in words if not (matrix @ word % 2).any()}
    assert span(code.generator, n) == codewords
    assert 2**code.dimension == len(codewords)
    reduced = code.row_reduced().parity_check.toarray()
    assert span(reduced, n) == span(matrix, n)
    assert np.array_equal(reduced[:, np.sort(reduced.argmax(axis=1))], np.eye(code.rank))
    allowed = np.eye(n + r, dtype=bool)
    for check, row in enumerate(matrix):
        for i, j in itertools.product([*np.flatnonzero(row), n + check], repeat=2):
            allowed[i, j] = True
    for given in (matrix, matrix.astype(bool), sparse.csc_matrix(matrix), code):
        assert np.array_equal(ecct.attention_mask(given).toarray(), allowed)


def test_row_reduction_changes_the_mask():
    codes = map(ecct.load_code, ("BCH(31,16)", "BCH(63,45)"))
    assert [code.row_reduced().sparsity for code in codes] == [38, 67]


def test_bits_that_share_256_checks_still_see_each_other():
    assert ecct.attention_mask(np.ones((256, 2), np.uint8))[0, 1]


def test_bounds_for_64800_bits():
    r, rng = 32_400, np.random.default_rng(0)
    shuffles = [sparse.eye_array(r, format="csr")[rng.permutation(r)] for _ in range(3)]
    staircase = sparse.eye_array(r) + sparse.eye_array(r, k=-1)
    code = ecct.Code(sparse.hstack([sum(shuffles).astype(bool), staircase]))
    bound = ecct.generalization_bound(4, parity_check=code, ebn0=2, d=32, m=12_800)
    assert (code.rate, bound.settings["L"], bound.settings["P"]) == (0.5, 97_200, 16)
    with pytest.raises(LimitError, match="zero codeword"):
        _ = code.generator


def test_a_long_elimination_stops(monkeypatch):
    monkeypatch.setattr(gf2, "MAX_ELIMINATION_WORK", 10)
    with pytest.raises(LimitError, match="rho"):
        _ = ecct.Code(np.ones((9, 9))).rank


@pytest.mark.parametrize("name", ["bch-63-45", "BCH_N63_K45", " Bch (63, 45) ", "bch63,45"])
def test_names_are_spelled_freely(name):
    assert ecct.load_code(name).name == "BCH(63,45)"


@pytest.mark.parametrize("name", ["", "polar-64-32", "LDPC(49,21)", "WiMAX(1000,500)", "bch-64-45"])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(InputError, match=r"Hamming.*BCH.*LDPC.*CCSDS.*WiMAX"):
        ecct.load_code(name)


def test_an_impossible_bch_code_lists_the_dimensions():
    with pytest.raises(InputError, match="57, 51, 45, 39, 36, 30, 24, 18, 16, 10, 7, 1"):
        ecct.load_code("BCH(63,44)")


@pytest.mark.parametrize(
    ("matrix", "fault"),
    [
        ([[1, 2]], "2 in row 1, column 2"),
        ([[1, np.nan]], "nan"),
        ([[0, 0]], "no ones"),
        ([1, 0], "shape"),
        ([[1, 0], [1]], "unequal"),
        ([["1", "0"]], "type"),
        (sparse.coo_array(([1, 1], ([0, 0], [0, 0])), shape=(1, 2)), "2 in row 1"),
        (sparse.coo_array(([1], ([0], [0])), shape=(10**9, 10**9)), "limit"),
    ],
)
def test_bad_matrices(matrix, fault):
    with pytest.raises(InputError, match=fault):
        ecct.Code(matrix)
