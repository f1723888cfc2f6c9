from dataclasses import replace

import numpy as np
import pytest

from dro_transformer import ecct

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("torch")

from dro_transformer.ecct import descent, networks  # noqa: E402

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


@pytest.mark.parametrize(
    "shape",
    [
        {"layers": 2, "width": 32},
        {"layers": 1, "width": 21, "heads": 3, "expansion": 1, "activation": "tanh"},
        {"kind": "analysed", "layers": 2, "width": 5, "activation": "sigmoid"},
        {"kind": "analysed", "layers": 1, "width": 18, "expansion": 3},
    ],
)
def test_compiled_gradients_are_those_of_autograd(shape):
    decoder, rng = random_decoder(**shape), np.random.default_rng(1)
    inputs, upstream = rng.normal(size=(19, 23)), rng.normal(size=(19, 15))
    results = []
    for attention, dtype in ("sparse", torch.float32), ("dense", torch.float64):
        network = decoder.to_torch(attention).to(dtype)
        x = torch.tensor(inputs, dtype=dtype, requires_grad=True)
        logits, leaves = network(x), [x, *network.parameters()]
        results.append([logits, *torch.autograd.grad(logits, leaves, x.new_tensor(upstream))])
    for found, expected in zip(*results, strict=True):  # the keys' bias has the gradient 0
        assert (found - expected).abs().max() <= 2e-4 * max(expected.abs().max(), 1)


def test_the_gradient_follows_the_dropout_of_its_pass():
    attend, rng = networks.CompiledOperations(CODE.mask).attend, np.random.default_rng(0)
    qkv, direction = torch.tensor(rng.normal(size=(2, 2, 23, 18, 16))).float()

    def loss(qkv):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return attend(qkv, 2, 0.4).double().square().sum()

    gradient = torch.autograd.grad(loss(qkv.requires_grad_()), qkv)[0]
    slope = (loss(qkv + 1e-3 * direction) - loss(qkv - 1e-3 * direction)).item() / 2e-3
    assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-3)


def test_dropout_has_the_right_mean_and_variance():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        plain = networks.TorchOperations(CODE.mask, "sparse").attend(
            torch.ones(8000, 23, 3), 1, 0.1
        )
        compiled = networks.CompiledOperations(CODE.mask).attend(torch.ones(500, 23, 3, 16), 1, 0.1)
    for mixed in plain, compiled:
        mixed = mixed.transpose(0, 1).flatten(1).numpy()
        assert mixed.mean(1) == pytest.approx(1, abs=0.01)  # 6 standard errors
        assert mixed.var(1) == pytest.approx(0.1 / 0.9 / MASK.sum(axis=1), rel=0.1)


@pytest.mark.parametrize("attention", ["sparse", "fused", "dense"])
def test_lemma_3_no_gradient_outside_the_mask(attention):
    # With the identity as keys, entry j of query i is the score of the pair (i, j).
    scores, values = torch.tensor(np.random.default_rng(0).normal(size=(2, 23, 23))).float()
    qkv = torch.cat([scores.requires_grad_(), torch.eye(23), values], 1)[None]
    networks.TorchOperations(CODE.mask, attention).attend(qkv, 1, 0.0).square().sum().backward()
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
