import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from dro_transformer import ecct
from dro_transformer._support.errors import InputError, LimitError
from dro_transformer.ecct import networks
from dro_transformer.ecct.recipe import draw_words

pytestmark = pytest.mark.usefixtures("torch")

DATA = Path(__file__).parents[1] / "release" / "files"
SMALL = ecct.Architecture(layers=1, width=8, heads=2)


def same_weights(one, other):
    return all(np.array_equal(one.weights[name], w) for name, w in other.weights.items())


def stop_at(fraction):
    def progress(report):
        if report.fraction >= fraction:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize(
    "shape", [SMALL, ecct.Architecture(kind="analysed", layers=3, width=8, expansion=2)]
)
def test_a_short_run_beats_hard_decision(hamming, shape):
    decoder = ecct.train(hamming, shape, ecct.Recipe(steps=150, ebn0=(2, 4)))
    learned, hard = (
        ecct.error_rate(each, 4, words=10_000, rng=0)
        for each in (decoder, ecct.HardDecision(hamming))
    )
    assert learned.ber_interval[1] < hard.ber_interval[0]


def test_like_tokens_keep_like_weights_unless_the_method_is_plain(hamming):
    code = hamming.low_weight()
    guided = ecct.train(code, SMALL, ecct.Recipe(steps=3)).weights
    assert np.ptp(guided["W_emb"].reshape(2, 7, 8), axis=1) == pytest.approx(0, abs=1e-6)
    assert np.array_equal(guided["W_o2"] != 0, np.vstack([np.eye(7), code.parity_check.toarray()]))
    plain = ecct.train(code, SMALL, ecct.Recipe(steps=3, method="plain"))
    assert plain.weights["W_o2"].all()
    assert plain.training.recipe.learning_rate == 0.005


@pytest.mark.parametrize(
    ("shape", "samples", "attention"),
    [(SMALL, None, "sparse"), (SMALL, 20, "fused"), (ecct.Architecture(kind="tied"), 20, "sparse")],
)
def test_a_resumed_run_ends_as_an_unbroken_one(torch, hamming, tmp_path, shape, samples, attention):
    run = hamming, shape, ecct.Recipe(steps=10, batch_size=8, dropout=0.2, samples=samples)
    options = {"checkpoint": tmp_path / "run.npz", "attention": attention}
    state = torch.get_rng_state()
    unbroken = ecct.train(*run, attention=attention)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(KeyboardInterrupt) as stopped:
        ecct.train(*run, progress=stop_at(0.4), **options)
    assert stopped.value.decoder.training.steps == 4
    with pytest.raises(InputError, match="seed=0, not 1"):
        ecct.train(*run, rng=1, resume=True, **options)
    for _ in range(2):  # the second finds the run finished
        assert same_weights(ecct.train(*run, resume=True, **options), unbroken)
    assert (
        ecct.Decoder.load(options["checkpoint"]).training.bit_errors == unbroken.training.bit_errors
    )
    if shape.kind != "tied":  # whose coarse grid can take two short runs to one point
        assert not same_weights(ecct.train(*run, rng=1), unbroken)
    stopped.value.decoder.save(options["checkpoint"])
    with pytest.raises(InputError, match="optimizer"):
        ecct.train(*run, resume=True, **options)


def test_passes_of_any_size_give_the_same_decoder(hamming, monkeypatch):
    run = hamming, ecct.Architecture(kind="analysed", width=4), ecct.Recipe(steps=4, batch_size=11)
    whole = ecct.train(*run)
    monkeypatch.setattr(networks, "_CPU_PASS_WORDS", 4)
    assert ecct.train(*run).weights["W_o2"] == pytest.approx(whole.weights["W_o2"], abs=1e-5)


def test_a_budget_ends_the_run(hamming):
    training = ecct.train(hamming, SMALL, ecct.Recipe(cpu_seconds=0.02)).training
    assert (training.fraction, training.recipe.steps) == (1, None)


def test_norms_and_gap_of_a_fixed_set(hamming):
    shape = ecct.Architecture(kind="analysed", width=4)
    decoder = ecct.train(
        hamming, shape, ecct.Recipe(steps=2, batch_size=4, samples=50, ebn0=(5, 1))
    )
    words, w, s = draw_words(hamming, decoder.training), decoder.weights, decoder.bound_settings()
    syndromes = (words < 0) @ hamming.parity_check.toarray().T % 2
    embedded = np.hstack([np.abs(words), syndromes])[:, :, None] * w["W_emb"]
    assert s["b_x"] == pytest.approx(np.linalg.norm(embedded, axis=2).max())
    largest = max(np.linalg.eigvalsh(w[n] @ w[n].T).max() for n in ("W_F1/1", "W_F1/2"))
    assert s["B_F1"] ** 2 == pytest.approx(largest, rel=1e-5)
    assert (s["m"], s["T"], s["rho"]) == (50, 2, pytest.approx((8 / 7 * 10**0.1) ** -0.5))
    assert ecct.generalization_bound(3, **s).status == "vacuous"
    certificate = ecct.certify(decoder, words=2000, rng=0)
    assert certificate.training_ber == pytest.approx(decoder.decode(words).mean())
    truth = ecct.error_rate(decoder, (5, 1), words=20_000, rng=1).ber
    low, high = certificate.gap_interval
    assert low < truth - certificate.training_ber < high < 0.5
    assert truth < certificate.ber_bound


def test_the_theorems_refuse_a_practical_decoder(hamming):
    decoder = ecct.train(hamming, SMALL, ecct.Recipe(steps=1))
    with pytest.raises(InputError, match="only the analysed decoder"):
        decoder.bound_settings()
    assert ecct.certify(decoder, words=10, rng=0).gap_interval is None


def test_format_1_loads_and_resumes(tmp_path):
    decoder = ecct.Decoder.load(DATA / "decoder.npz")
    saved = json.loads((DATA / "decoder.json").read_text())
    assert decoder.logits(saved["received"]) == pytest.approx(np.array(saved["logits"]), abs=1e-5)
    (copy := tmp_path / "copy.npz").write_bytes((DATA / "decoder.npz").read_bytes())
    recipe = replace(decoder.training.recipe, method=None, learning_rate=None)
    ended = ecct.train(decoder.code, decoder.architecture, recipe, checkpoint=copy, resume=True)
    assert (ended.training.fraction, ended.training.recipe.method) == (1, "plain")
    assert ended.logits(saved["received"]) == pytest.approx(np.array(saved["resumed"]), abs=1e-4)


@pytest.mark.parametrize("name", ["W_o2", "ones", "largest_input"])
@pytest.mark.parametrize("damage", [lambda a: a[:1], lambda a: a * np.nan])
def test_a_damaged_file_is_named(tmp_path, name, damage):
    with np.load(DATA / "decoder.npz") as arrays:
        np.savez(tmp_path / "bad.npz", **{**arrays, name: damage(arrays[name])})
    with pytest.raises(InputError, match=r"bad\.npz is a damaged decoder"):
        ecct.Decoder.load(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("shape", "recipe", "options", "fault"),
    [
        ({"width": 12}, {}, {}, "multiple of heads"),
        ({"kind": "analysed", "heads": 2}, {}, {}, "has one"),
        ({"kind": "tied", "expansion": 2}, {}, {}, "leave expansion out"),
        ({"kind": "tied"}, {"method": "plain"}, {}, "Leave method out"),
        ({}, {"method": "best"}, {}, "method='best'"),
        ({"width": 10**6}, {}, {}, "limit"),
        ({"masked": False}, {}, {"attention": "sparse"}, "needs a masked"),
        ({}, {"dropout": 1}, {}, "dropout=1"),
        ({}, {"samples": 10**10}, {}, "Lower samples"),
        ({}, {"ebn0": ()}, {}, "ebn0"),
        ({}, {"learning_rate": 1e30}, {}, "diverged"),
        ({}, {}, {"device": "abacus"}, "device='abacus'"),
        ({}, {}, {"rng": -1}, "seed=-1"),
        ({}, {}, {"resume": True}, "Give checkpoint"),
    ],
)
def test_bad_requests(hamming, shape, recipe, options, fault):
    with pytest.raises(InputError, match=fault):
        ecct.train(hamming, ecct.Architecture(**shape), ecct.Recipe(steps=5, **recipe), **options)


def test_a_long_code_trains_sparsely_where_dense_is_refused():
    code, recipe = ecct.load_code("WiMAX(2304,1152)"), ecct.Recipe(steps=1, batch_size=1)
    assert ecct.train(code, recipe=recipe).training.steps == 1
    with pytest.raises(LimitError, match="sparse attention"):
        ecct.train(code, recipe=recipe, attention="dense")
