from dataclasses import replace

import numpy as np
import pytest

from dro_transformer import ecct

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("torch")

from dro_transformer.ecct.decoders import descent  # noqa: E402
from dro_transformer.ecct.decoders.attention import PairAttention  # noqa: E402

CODE = ecct.load_code("BCH(15,7)")
MASK = ecct.attention_mask(CODE).toarray()
RECEIVED = ecct.transmit(CODE, np.zeros((19, 15)), 2, rng=0)[0]
SYNDROMES = (RECEIVED < 0) @ CODE.parity_check.toarray().T % 2
ATTENTIONS = [
    ("sparse", True),
    ("fused", True),
    ("dense", True),
    ("fused", False),
    ("dense", False),
]


def random_decoder(code=CODE, **shape):
    decoder = ecct.train(code, ecct.Architecture(**shape), ecct.Recipe(steps=1, batch_size=1))
    rng = np.random.default_rng(0)
    return replace(
        decoder, weights={k: rng.normal(0, 0.5, w.shape) for k, w in decoder.weights.items()}
    )


def practical_by_torch_layers(decoder, inputs):
    w, d = {k: torch.tensor(v) for k, v in decoder.weights.items()}, decoder.architecture.width
    layers, hidden = decoder.architecture.layers, ~torch.tensor(MASK) & decoder.architecture.masked

    def norm(x, name):
        return torch.layer_norm(x, (d,), w[f"gain_{name}"], w[f"shift_{name}"], 1e-5)

    x = inputs[:, :, None] * w["W_emb"]
    for t in range(1, layers + 1):
        layer = torch.nn.TransformerEncoderLayer(
            d, 8, 4 * d, 0.0, "gelu", batch_first=True, norm_first=True
        )
        state = {
            "self_attn.in_proj_weight": torch.cat([w[f"W_{n}/{t}"].T for n in "QKV"]),
            "self_attn.in_proj_bias": torch.cat([w[f"bias_{n}/{t}"] for n in "QKV"]),
        }
        for theirs, n in {"self_attn.out_proj": "O", "linear1": "F1", "linear2": "F2"}.items():
            state |= {f"{theirs}.weight": w[f"W_{n}/{t}"].T, f"{theirs}.bias": w[f"bias_{n}/{t}"]}
        for theirs, n in {"norm1": "attention", "norm2": "feedforward"}.items():
            state |= {f"{theirs}.weight": w[f"gain_{n}/{t}"], f"{theirs}.bias": w[f"shift_{n}/{t}"]}
        layer.load_state_dict(state)
        x = layer(x, hidden)
        if layers > 1 and t == layers // 2:
            x = norm(x, "middle")
    return (norm(x, "last") @ w["W_o1"] + w["bias_o1"])[:, :, 0] @ w["W_o2"] + w["bias_o2"]


def analysed_by_the_formulas(decoder, inputs):
    w, x = decoder.weights, inputs[:, None] * decoder.weights["W_emb"]
    for t in range(1, decoder.architecture.layers + 1):
        scores = x @ w[f"W_QK/{t}"] @ x.T
        a = np.exp(scores - scores.max()) * (MASK if decoder.architecture.masked else 1)
        x = a / a.sum(axis=1, keepdims=True) @ x @ w[f"W_V/{t}"]
        x = np.maximum(x @ w[f"W_F1/{t}"], 0) @ w[f"W_F2/{t}"]
    return (w["W_o2"].T @ x @ w["W_o1"]).ravel()


# The tolerances allow for float32 sums of some hundred terms.
@pytest.mark.parametrize(("attention", "masked"), ATTENTIONS)
@pytest.mark.parametrize("layers", [1, 3])
def test_practical_decoder(attention, masked, layers):
    decoder = random_decoder(layers=layers, width=16, masked=masked)
    inputs = torch.tensor(np.hstack([np.abs(RECEIVED), 1 - 2.0 * SYNDROMES])).float()
    expected = practical_by_torch_layers(decoder, inputs).detach().numpy()
    assert decoder.to_torch(attention)(inputs).detach().numpy() == pytest.approx(expected, abs=2e-4)
    assert decoder.logits(RECEIVED) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(("attention", "masked"), ATTENTIONS)
def test_analysed_decoder(attention, masked):
    decoder = random_decoder(kind="analysed", layers=2, width=5, masked=masked)
    inputs = np.hstack([np.abs(RECEIVED), SYNDROMES])
    expected = np.array([analysed_by_the_formulas(decoder, word) for word in inputs])
    found = decoder.to_torch(attention).double()(torch.tensor(inputs))
    assert found.detach().numpy() == pytest.approx(expected, abs=1e-10)
    assert decoder.logits(RECEIVED) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(("name", "count"), [("BCH(31,16)", 28_498), ("CCSDS(128,64)", 56_417)])
def test_published_parameter_counts(name, count):
    assert sum(w.size for w in random_decoder(ecct.load_code(name)).weights.values()) == count


@pytest.mark.parametrize(("features", "words", "scale"), [(1, 1, 1), (4, 16, 1), (7, 21, 6)])
@pytest.mark.parametrize("dropout", [0, 0.4])
def test_kernels_match_their_twin(features, words, scale, dropout):
    rng, attention = np.random.default_rng(0), PairAttention(CODE.mask)
    qkv = torch.tensor(rng.normal(0, scale, (3, 2, features, 23, words))).float().requires_grad_()
    keep = (rng.random((2, CODE.mask.nnz, words)) >= dropout).astype(np.uint8)
    outputs = (
        attention.compiled(qkv, keep if dropout else None),
        attention.gathered(qkv.double(), torch.tensor(keep)).float(),
    )
    upstream = torch.tensor(rng.normal(size=outputs[0].shape)).float()
    gradients = [torch.autograd.grad(output, qkv, upstream)[0] for output in outputs]
    for found, expected in (outputs, gradients):
        assert (found - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_has_the_right_mean_and_variance(dtype):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        mixed = PairAttention(CODE.mask)(torch.ones(3, 1, 1, 23, 8000, dtype=dtype), 0.1)[0, 0]
    assert mixed.mean(1).numpy() == pytest.approx(1, abs=0.01)  # 6 standard errors
    assert mixed.var(1).numpy() == pytest.approx(0.1 / 0.9 / MASK.sum(axis=1), rel=0.1)


@pytest.mark.parametrize("attention", ["sparse", "fused", "dense"])
def test_lemma_3_no_gradient_outside_the_mask(attention):
    # With the identity as keys, entry j of query i is the score of the pair (i, j).
    attend = random_decoder(kind="analysed").to_torch(attention).attention
    scores, values = torch.tensor(np.random.default_rng(0).normal(size=(2, 23, 23))).float()
    scores.requires_grad_()
    qkv = torch.stack([scores.T, torch.eye(23), values])[:, None, :, :, None]
    attend(qkv, 0.0).square().sum().backward()
    assert np.array_equal(scores.grad != 0, MASK)


@pytest.mark.parametrize("kind", ["practical", "analysed"])
def test_lemma_2_errors_do_not_depend_on_the_codeword(kind):
    decoder = random_decoder(kind=kind, width=8)
    codewords = np.random.default_rng(1).integers(2, size=(19, 7)) @ CODE.generator % 2
    received = (1 - 2 * codewords) * RECEIVED
    errors, flips = decoder.decode(received) ^ codewords, (received < 0) ^ codewords
    assert errors.any()
    assert np.array_equal(errors, (decoder.logits(received) < 0) ^ flips)
    assert np.array_equal(errors, decoder.decode(RECEIVED))


@pytest.mark.parametrize("attention", ["sparse", "fused", "dense"])
def test_torchs_default_type_changes_nothing(attention):
    run = CODE, ecct.Architecture(layers=1, width=8), ecct.Recipe(steps=2, batch_size=4)
    expected = ecct.train(*run, attention=attention).logits(RECEIVED)
    torch.set_default_dtype(torch.float64)
    try:
        assert np.array_equal(ecct.train(*run, attention=attention).logits(RECEIVED), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_dropout_is_seeded_on_its_own_device_only(monkeypatch):
    touched = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_rng_state", touched.append)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda _, device: touched.append(device))
    monkeypatch.setattr(torch, "Generator", lambda _: torch.default_generator)
    with descent._seeded(device := torch.device("cuda:2"), 0):
        assert touched == 2 * [device]
    assert touched == 3 * [device]
