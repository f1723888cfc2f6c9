import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

from dro_transformer import ecct
from dro_transformer._support.errors import DROWarning, InputError

# -ln(BER) at 4 dB from an independent simulation: 5 iterations, and up to 50 with an early stop.
SIMULATED = {
    "BCH(31,16)": (4.60, 5.12),
    "BCH(63,45)": (4.08, 4.32),
    "BCH(63,51)": (4.30, 4.57),
    "LDPC(49,24)": (5.30, 6.11),
    "CCSDS(128,64)": (6.47, 8.02),
}


def rate_of(counts, bits, delta=0.05):
    histogram = np.zeros(bits + 1, int)
    histogram[list(counts)] = list(counts.values())
    return ecct.ErrorRate(ebn0=(0.0,), histogram=histogram, delta=delta)


@pytest.mark.parametrize("name", SIMULATED)
@pytest.mark.parametrize("early_stop", [False, True])
def test_belief_propagation_matches_the_table(name, early_stop):
    decoder = ecct.BeliefPropagation(ecct.load_code(name), 50 if early_stop else 5, early_stop)
    rate = ecct.error_rate(decoder, 4, words=1, word_errors=60, rng=0)
    squares = rate.histogram @ np.arange(len(rate.histogram)) ** 2
    standard_error = math.hypot(math.sqrt(squares) / rate.bit_errors, 0.04)  # ours and theirs
    assert -math.log(rate.ber) == pytest.approx(SIMULATED[name][early_stop], abs=3 * standard_error)


@pytest.mark.parametrize("scale", [1, 0.3, 0.01])
def test_belief_propagation_is_exact_on_a_tree(scale):
    matrix = np.array(
        [[1, 1, 1, 0, 0, 0, 0], [0] * 7, [0, 0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 0]]
    )
    words = np.array([w for w in itertools.product((0, 1), repeat=7) if not (matrix @ w % 2).any()])
    code = ecct.Code(matrix)
    received, noise = ecct.transmit(code, np.zeros((500, 7)), (0, 3), rng=0)
    received[:50, 2] = 0  # an erasure
    noise = scale * noise  # trusting the channel too much makes the messages large
    scores = (received @ (1 - 2 * words).T / noise[:, None] ** 2)[:, :, None]
    best = special.logsumexp(scores, 1, words) > special.logsumexp(scores, 1, 1 - words)
    assert np.array_equal(ecct.BeliefPropagation(code, 6, False).decode(received, noise), best)


@pytest.mark.parametrize("noise", [0.5, 0.2, 0.15, 0.11, 0.01, 1e-200])
def test_belief_propagation_corrects_one_flip_however_small_the_noise(noise):
    decoder = ecct.BeliefPropagation(ecct.load_code("CCSDS(128,64)"))
    assert not decoder.decode(1 - 2 * np.eye(128), noise).any()


def test_belief_propagation_does_not_overflow_and_obeys_a_check_on_one_bit():
    decoder = ecct.BeliefPropagation([[1, 1, 0]] * 6 + [[0, 0, 1]], 600, early_stop=False)
    assert not decoder.decode([[1, 0.5, -9], [1e300, 1, -1e300]], 0.1).any()


@pytest.mark.parametrize("seed", range(4))
def test_ordered_statistics_against_all_codewords(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(2, size=(5, 10))
    matrix[-1] = matrix[0] ^ matrix[seed]  # a redundant row, or an empty one
    words = np.array([w for w in itertools.product((0, 1), repeat=10) if not any(matrix @ w % 2)])
    received, k = rng.normal(size=(40, 10)), int(math.log2(len(words)))
    for order in (0, 1, 2, k, 99):
        found = ecct.OrderedStatistics(matrix, order).decode(received)
        for y, word in zip(received, found, strict=True):
            basis = []  # the most reliable bits that take all their values over the code
            for bit in np.argsort(-np.abs(y)):
                if len(set(words[:, [*basis, bit]] @ 2 ** np.arange(len(basis) + 1))) > 2 ** len(
                    basis
                ):
                    basis.append(bit)
            near = words[(words != (y < 0))[:, basis].sum(axis=1) <= order]
            assert order < k or len(near) == len(words)
            assert np.array_equal(word, near[np.argmax((1 - 2 * near) @ y)])


def test_ordered_statistics_with_more_checks_than_a_machine_word():
    code = ecct.load_code("BCH(127,8)")
    words = np.array(list(itertools.product((0, 1), repeat=8))) @ code.generator % 2
    received = np.random.default_rng(0).normal(size=(20, 127))
    best = words[np.argmax(received @ (1 - 2 * words).T, axis=1)]
    assert np.array_equal(ecct.OrderedStatistics(code, 8).decode(received), best)
    assert not ecct.OrderedStatistics(np.eye(3)).decode([[-1, 1, -2]]).any()
    with pytest.raises(InputError, match="order=9"):
        ecct.OrderedStatistics(ecct.load_code("BCH(63,45)"), 9)


@pytest.mark.parametrize("codewords", ["random", "zero"])
def test_hard_decision_has_the_gaussian_tail(codewords):
    decoder = ecct.HardDecision(ecct.load_code("LDPC(49,24)"))  # the rate must come from the rank
    rate = ecct.error_rate(decoder, (1, 4), words=20_001, codewords=codewords, delta=1e-3, rng=0)
    flip = stats.norm.sf(np.sqrt(2 * 24 / 49 * 10 ** np.array([0.1, 0.4])))
    assert rate.words == 20_001
    assert rate.ber_interval[0] < flip.mean() < rate.ber_interval[1] < 1.03 * flip.mean()
    assert rate.wer_interval[0] < 1 - np.mean((1 - flip) ** 49) < rate.wer_interval[1]


@pytest.mark.parametrize("burst", [1, 7, 20])
def test_intervals_cover_when_errors_come_in_bursts(burst):
    # A word has `burst` wrong bits or none, so the exact chance of a miss is a binomial sum.
    counts = np.arange(41)
    low, high = np.transpose([rate_of({0: 40 - k, burst: k}, 20).ber_interval for k in counts])
    for chance in np.linspace(0.001, 0.999, 400):
        ber, law = chance * burst / 20, stats.binom.pmf(counts, 40, chance)
        assert max(law @ (low > ber), law @ (high < ber)) <= 0.025


def test_intervals_are_not_much_wider_than_they_must_be():
    low, high = rate_of({0: 10**6}, 63).ber_interval
    assert low == 0
    assert math.log(40) < high * 10**6 < math.log(80)
    low, high = rate_of({0: 9 * 10**8, 2: 10**8}, 63).ber_interval
    assert high - low < 2 * (2 * 1.96 * 2 / 63 * math.sqrt(0.09 / 10**9))
    assert rate_of({63: 5}, 63).ber_interval[1] == 1


def test_too_few_errors_warn(hamming):
    with pytest.warns(DROWarning, match="Only 0 of the 5"):
        rate = ecct.error_rate(ecct.HardDecision(hamming), 30, words=1, word_errors=5, max_words=70)
    assert rate.words == 70


def test_bad_requests(hamming):
    decoder = ecct.BeliefPropagation(hamming)
    for options in ({"delta": 0}, {"words": 0}, {"codewords": "ones"}, {"ebn0": math.nan}):
        with pytest.raises(InputError, match=next(iter(options))):
            ecct.error_rate(decoder, **{"ebn0": 4} | options)
    with pytest.raises(InputError, match=r"\(words, 7\)"):
        decoder.decode(np.ones(7), 1)
    with pytest.raises(InputError, match="transpose"):
        ecct.noise_level(ecct.Code(hamming.parity_check.T), 4)
