import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, special, stats

from dro_transformer import ecct
from dro_transformer.ecct.architecture import TiedClass
from dro_transformer.ecct.error_rates import training_bound

pytestmark = pytest.mark.usefixtures("torch")

DATA = Path(__file__).parent / "data"
TIED = ecct.Architecture(kind="tied")


@pytest.fixture(scope="module")
def decoder(hamming):
    return ecct.train(hamming.low_weight(), TIED, ecct.Recipe(steps=200, ebn0=3))


def test_eight_numbers_on_the_grid_name_it(decoder):
    w, matrix = decoder.weights, decoder.code.parity_check.toarray()
    own, checks = w["W_o2"][0, 0], w["W_o2"][7:].sum() / matrix.sum()
    assert np.array_equal(w["W_o2"], np.vstack([own * np.eye(7), checks * matrix]))
    assert w["W_emb"].tolist() == 7 * [[1, 0]] + 7 * [[0, 1]]
    assert all(np.array_equal(w[f"W_{name}/1"], np.eye(2)) for name in ("V", "F1", "F2"))
    assert {own, checks, *w["W_QK/1"].flat, *w["W_o1"].flat} <= set(np.arange(-32, 32) / 4)


def test_the_bound_beats_hard_decision_and_chernoff_and_needs_no_holdout(decoder):
    certificate = ecct.certify(decoder, words=10_000, rng=0)
    bound, seen = certificate.training_bound, certificate.training_ber
    assert certificate.description_bits == 48
    assert certificate.holdout.ber < bound < stats.norm.sf(math.sqrt(8 / 7 * 10**0.3))
    price = (48 * math.log(2) + math.log(20)) / 10_000
    chernoff = optimize.brentq(
        lambda p: special.rel_entr([seen, 1 - seen], [p, 1 - p]).sum() - price, seen, 0.5
    )
    # A law with this much more mass on wholly wrong words would go unseen as often as allowed.
    assert 1 - (1 - seen) * math.exp(-price) < bound < chernoff
    assert ecct.certify(decoder, words=1, rng=1).training_bound == bound


def test_only_members_of_the_class_get_a_bound(decoder):
    small = replace(decoder.training, recipe=ecct.Recipe(samples=50))

    def bound(**changes):
        changed = replace(decoder, training=small, weights={**decoder.weights, **changes})
        return ecct.certify(changed, words=1).training_bound

    for name, weight in decoder.weights.items():
        assert bound(**{name: weight + 0.1}) is None
    assert bound(W_o1=[[8], [0]]) is None
    assert bound(W_o2=decoder.weights["W_o2"] + np.eye(14, 7, 1) / 4) is None
    assert bound(W_o1=-decoder.weights["W_o1"]) > 0.9  # from its own errors, not the record's


def test_a_deeper_class_pays_for_every_number_that_can_change(hamming):
    shape = replace(TIED, layers=2, width=3)
    decoder = ecct.train(hamming, shape, ecct.Recipe(steps=3, samples=10))

    def is_member(name, place):
        weight = decoder.weights[name].copy()
        weight[place] += 0.25
        changed = replace(decoder, weights={**decoder.weights, name: weight})
        return TiedClass(hamming, shape).contains(changed.weights)

    places = ((name, i) for name, w in decoder.weights.items() for i in np.ndindex(w.shape))
    free = sum(itertools.starmap(is_member, places)) + 2  # the two of W_o2 have many entries each
    assert ecct.certify(decoder, words=1).description_bits == 6 * free == 6 * 24


def test_the_bound_covers_the_luckiest_decoder_over_repeated_draws(decoder):
    # The best of several decoders on few words is too good to be true, which the bound allows for.
    rivals = [
        replace(decoder, weights={**decoder.weights, "W_o1": decoder.weights["W_o1"] + [[0], [i]]})
        for i in (0, 0.5, 1)
    ]
    truths = [ecct.error_rate(each, 3, words=5000, rng=0).ber for each in rivals]
    misses, margins, recipe = 0, [], ecct.Recipe(samples=256, ebn0=3)
    for seed in range(20):
        training = ecct.Training(recipe=recipe, seed=seed)
        found = [training_bound(replace(each, training=training), 0.05)[0] for each in rivals]
        misses += any(np.less(found, truths))
        margins.append(min(found) - truths[np.argmin(found)])
    assert misses <= 1
    assert max(margins) < 0.2


def test_format_2_loads_with_its_bound():
    decoder = ecct.Decoder.load(DATA / "tied_v2.npz")
    assert (decoder.architecture, decoder.training.recipe.method) == (TIED, "guided")
    assert ecct.certify(decoder, words=1).training_bound == pytest.approx(0.16000815)
