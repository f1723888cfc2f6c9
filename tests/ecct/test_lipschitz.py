"""The constants against autograd, and the cases in which the printed results fail."""

import itertools
import math

import numpy as np
import pytest
from scipy import special

from dro_transformer import ecct


def weights_from(draw, code, layers, d=1, u=1):
    shapes = {"W_emb": (code.tokens, d), "W_o1": (d, 1), "W_o2": (code.tokens, code.bits)}
    layer = {"QK": (d, d), "V": (d, d), "F1": (d, u * d), "F2": (u * d, d)}
    shapes |= {f"W_{n}/{t + 1}": shape for t in range(layers) for n, shape in layer.items()}
    return {name: draw(name.partition("/")[0], shape) for name, shape in shapes.items()}


def constant(**values):
    return lambda role, shape: np.full(shape, values.get(role, 1.0))


@pytest.fixture
def slopes(torch):
    """Return each weight's largest gradient norm of logit 0 over some inputs of size at most 1."""

    def measure(decoder, inputs):
        network = decoder.to_torch("dense").double()
        names, weights = zip(*network.weights.items(), strict=True)
        found = [
            [float(g.norm()) for g in torch.autograd.grad(network(x[None])[0, 0], weights)]
            for x in torch.tensor(np.array(inputs), dtype=torch.float64)
        ]
        return dict(zip(names, np.max(found, axis=0), strict=True))

    return measure


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh", "sigmoid"])
@pytest.mark.parametrize("masked", [True, False])
def test_constants_bound_autograd(slopes, decoder_with, layers, activation, masked):
    code, rng = ecct.load_code("BCH(15,7)"), np.random.default_rng(layers)
    for d, mean, spread in itertools.product((1, 2), (0.0, 0.3, 2.0), (0.05, 1.0)):
        weights = weights_from(
            lambda _, shape, at=(mean, spread): rng.normal(*at, shape), code, layers, d, 2
        )
        shape = {"layers": layers, "width": d, "activation": activation, "masked": masked}
        decoder = decoder_with(code, weights, expansion=2, **shape)
        found = slopes(decoder, [np.ones(code.tokens), *rng.choice([-1, 1], (2, code.tokens))])
        for name, bound in ecct.lipschitz_constants(**decoder.bound_settings()).items():
            assert found[name] <= bound.repaired * (1 + 1e-9)  # some are attained
            assert np.linalg.norm(weights[name][:, :1]) <= bound.radius * (1 + 1e-6)
            if layers == 1 and activation != "sigmoid":
                assert found[name] <= bound.printed


def test_one_layer_constants_are_loose_by_root_l(slopes, decoder_with, hamming):
    weights = weights_from(constant(W_QK=0), hamming, 1)
    decoder = decoder_with(hamming, weights, layers=1, width=1, expansion=1)
    found, bounds = slopes(decoder, [np.ones(10)]), decoder.bound_settings()
    for name, bound in ecct.lipschitz_constants(**bounds).items():
        if name != "W_QK/1":
            assert found[name] == pytest.approx(bound.repaired)
            assert found[name] == pytest.approx(bound.printed / math.sqrt(10))


def test_the_mask_changes_only_the_printed_query_key_constant():
    masked, dense = (ecct.lipschitz_constants(L=77, P=P, d=2)["W_QK/1"] for P in (29, 77))
    found = [masked.printed, dense.printed, masked.repaired, dense.repaired]
    assert np.round(found).tolist() == [3639, 5929, 77, 77]


def test_a_sigmoid_breaks_equation_60(slopes, decoder_with, hamming):
    weights = weights_from(constant(W_QK=0, W_V=0.1, W_F1=0.1), hamming, 1)
    decoder = decoder_with(hamming, weights, layers=1, width=1, expansion=1, activation="sigmoid")
    bound = ecct.lipschitz_constants(**decoder.bound_settings())["W_F2/1"]
    found = slopes(decoder, [np.ones(10)])["W_F2/1"]
    assert (found, bound.printed, bound.repaired) == pytest.approx((5.025, 0.079, 5.025), abs=1e-3)


def test_a_gain_above_one_breaks_the_deep_constants(slopes, decoder_with, hamming):
    weights = weights_from(constant(W_QK=0, W_V=3, W_F1=3, W_F2=3), hamming, 3)
    decoder = decoder_with(hamming, weights, layers=3, width=1, expansion=1)
    bounds = ecct.lipschitz_constants(**decoder.bound_settings())
    found = slopes(decoder, [np.ones(10)])
    for name in ("W_V/2", "W_F1/2", "W_F2/2"):
        assert (found[name], bounds[name].printed) == pytest.approx((65_610, 24_300))
        assert found[name] <= bounds[name].repaired


@pytest.mark.parametrize("layers", [2, 3])
def test_a_gain_above_one_breaks_the_query_key_constant(slopes, decoder_with, hamming, layers):
    weights = weights_from(constant(W_QK=0, W_V=5, W_F1=5, W_F2=5, W_o2=5), hamming, layers)
    decoder = decoder_with(hamming, weights, layers=layers, width=1, expansion=1)
    settings = decoder.bound_settings() | {"B_QK": 1}
    inputs = np.random.default_rng(0).choice([-1, 1], (200, 10))
    found, bound = slopes(decoder, inputs)["W_QK/2"], ecct.lipschitz_constants(**settings)["W_QK/2"]
    assert bound.printed < found <= bound.repaired
    if layers == 2:
        assert found > math.exp(ecct.generalization_bound(3, **settings).log_lambda)


def test_attention_is_not_symmetric_but_its_norm_is_within_root_p(hamming):
    mask = ecct.attention_mask(hamming).toarray()
    attention = mask / mask.sum(axis=1, keepdims=True)
    assert np.abs(attention - attention.T).max() == pytest.approx(0.1)
    assert np.linalg.norm(attention, 2) <= math.sqrt(hamming.sparsity)


def test_theorem_1_fails_for_a_decoder_that_memorizes(torch, decoder_with, hamming):
    # Everything but W_F2 is drawn before the data. W_F2 is then fitted to the training flips.
    rng, m, d, u = np.random.default_rng(0), 200, 10, 300
    fixed = {"W_emb": np.eye(d), "W_V/1": np.eye(d), "W_o2": np.eye(10, 7), "W_o1": np.eye(d, 1)}
    fixed |= {"W_QK/1": rng.normal(0, 0.1, (d, d)), "W_F1/1": rng.normal(size=(d, u * d))}
    received, _ = ecct.transmit(hamming, np.zeros((m, 7)), -10, rng=rng)
    syndromes = (received < 0) @ hamming.parity_check.toarray().T % 2
    x = np.hstack([np.abs(received), syndromes])[:, :, None] * np.eye(d)
    mixed = special.softmax(x @ fixed["W_QK/1"] @ x.mT, axis=-1) @ x
    features = np.maximum(mixed[:, :7].reshape(-1, d) @ fixed["W_F1/1"], 0)
    fit = features.T @ np.linalg.solve(features @ features.T, np.sign(received).ravel())

    # Shrinking W_o1 changes no decision, but brings the log argument down to 1.
    norms = {"B_QK": 1, "B_F1": 100, "B_F2": 1e6, "w": 1e6, "b_x": 30}
    settings = {"L": 10, "d": d, "u": u, "m": m, **norms}
    b_o1 = math.exp((1e-10 - ecct.generalization_bound(1, **settings).log_argument) / 2)
    bound = ecct.generalization_bound(1, b_o1=b_o1, **settings)
    weights = fixed | {"W_F2/1": np.outer(fit, np.eye(d)[0]), "W_o1": b_o1 / 2 * np.eye(d, 1)}
    decoder = decoder_with(hamming, weights, layers=1, width=d, expansion=u, masked=False)
    measured = decoder.bound_settings() | {"b_x": np.abs(x).max()}
    assert all(measured[name] <= size for name, size in (norms | {"b_o1": b_o1}).items())
    true_at_least = ecct.error_rate(decoder, -10, words=3000, rng=rng).ber_interval[0]
    assert true_at_least - decoder.decode(received).mean() > bound.value
    assert bound.status == "unproved"
